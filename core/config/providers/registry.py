"""Lists all providers, and has the sections of `local` and `launch`, which request no machines."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from regrow.core.common.fields import LocalPath
from regrow.core.config.providers.aws import Ec2Spec, HyperPodSpec
from regrow.core.config.providers.base import ProviderSection, ProviderTraits
from regrow.core.config.providers.kubernetes import KubernetesSpec
from regrow.core.config.providers.slurm import SlurmSpec


class LocalSpec(ProviderSection):
    """Each node is a process group on this machine."""

    traits = ProviderTraits(local=True, keeps_disks=True)
    plugin_module = "regrow.infra.providers.local.provider"
    file_keys = ("capacity_file",)

    kind: Literal["local"] = "local"
    capacity_file: LocalPath | None = None


class LaunchSpec(ProviderSection):
    """The nodes are the machines on which `regrow launch` runs. No job file can name it."""

    traits = ProviderTraits(started_by_user=True, keeps_disks=True)
    plugin_module = "regrow.infra.providers.launched.plugin"

    kind: Literal["launch"] = "launch"
    one_machine: bool


def _with_kind(value: object) -> object:
    return {"kind": value} if isinstance(value, str) else value


# A new provider is registered here, and nowhere else.
_Registered = LocalSpec | Ec2Spec | HyperPodSpec | SlurmSpec | KubernetesSpec | LaunchSpec

ProviderSpec = Annotated[_Registered, Field(discriminator="kind"), BeforeValidator(_with_kind)]

SECTIONS: dict[str, type[ProviderSection]] = {
    section.model_fields["kind"].default: section for section in get_args(_Registered)
}
"""Every provider's section, by kind."""

PROVIDERS = {kind: one for kind, one in SECTIONS.items() if not one.traits.started_by_user}
"""The sections that a job file can name."""
