"""The plugin of `regrow launch`. The command makes the provider, before there is a job."""

from regrow.infra.launch import line
from regrow.infra.providers.base import ProviderPlugin

PLUGIN = ProviderPlugin(open=None, has_nodes=line.has_candidates)
