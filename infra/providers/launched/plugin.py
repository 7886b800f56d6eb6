"""The plugin of `regrow launch`. The command makes the provider, before there is a job."""

from regrow.infra.providers.base import ProviderPlugin
from regrow.infra.providers.launched import election

PLUGIN = ProviderPlugin(open=None, has_nodes=election.has_candidates)
