"""Finds a job's provider. A provider's package is imported only for the jobs that use it."""

import contextlib
from collections.abc import Mapping
from importlib import import_module
from typing import cast

from pydantic import ValidationError

from regrow.core.config.providers.base import ProviderSection, RemoteSpec
from regrow.core.config.providers.registry import SECTIONS
from regrow.core.config.spec import JobSpec
from regrow.infra.providers import local_agents
from regrow.infra.providers.base import Provider, ProviderPlugin, RemoteProvider, RemovalReasons
from regrow.infra.state.home import JobFolder


def plugin(section: ProviderSection | type[ProviderSection]) -> ProviderPlugin:
    """Import the provider's package, and return its plugin."""
    return cast(ProviderPlugin, import_module(section.plugin_module).PLUGIN)


def open_provider(
    spec: JobSpec,
    folder: JobFolder,
    environment: Mapping[str, str],
    removal_reasons: RemovalReasons,
) -> Provider:
    """Make the provider that the job file names."""
    make = plugin(spec.provider).open
    assert make
    assert not spec.pooled  # its nodes come from the governor
    return make(spec, folder, removal_reasons, environment)


def remote_provider(spec: JobSpec) -> RemoteProvider:
    """Make the job's remote provider, for a process that is not its controller."""
    return cast(RemoteProvider, open_provider(spec, JobFolder(spec.name), {}, lambda _: None))


def with_defaults(spec: JobSpec) -> JobSpec:
    """Return the job with the defaults that its provider has to look up."""
    return plugin(spec.provider).complete(spec)


def preflight(spec: JobSpec) -> JobSpec:
    """Refuse a job that its provider cannot run, and return it with the controller's address."""
    return spec if spec.pooled else plugin(spec.provider).check(spec)


def has_nodes(folder: JobFolder) -> bool:
    """Whether nodes of the job may still be running, whichever provider its last run had."""
    others = (section for section in SECTIONS.values() if not issubclass(section, RemoteSpec))
    return folder.unreleased.exists() or any(plugin(one).has_nodes(folder) for one in others)


def end_orphans(folder: JobFolder, *, save: bool = True, then: JobSpec | None = None) -> int:
    """End the nodes that a killed controller left behind, and return how many there were.

    `then` is a run that is about to start. Its nodes are looked for even if none is known.
    """
    count, left = local_agents.end_orphans(folder, save=save), unreleased(folder)
    if left and not (then and then.provider.scope == left.provider.scope):
        count += remote_provider(left).end_orphans(save=save, final=True)
    folder.leader_record.unlink(missing_ok=True)
    if then and then.remote:
        count += remote_provider(then).end_orphans(save=save, final=False)
    return count


def unreleased(folder: JobFolder) -> JobSpec | None:
    """Return the job as its last run had it, if that may still hold remote machines."""
    with contextlib.suppress(OSError, ValidationError):
        return JobSpec.model_validate_json(folder.unreleased.read_bytes())
    return None
