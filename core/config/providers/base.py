"""The base of every `provider` section, and the traits by which other code tells them apart."""

import re
from typing import ClassVar, Literal, NamedTuple

from pydantic import AfterValidator

from regrow.core.common.fields import Section, Text
from regrow.core.common.units import Seconds

# A provider's node program may set this to the URL to which its agent uploads `run.output_dir`.
OUTPUT_URL_VARIABLE = "REGROW_POD_OUTPUT"


def like(pattern: str, example: str) -> AfterValidator:
    """Return a validator that requires `pattern`, and shows `example` if a value fails it."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must look like {example}")
        return text

    return AfterValidator(check)


class ProviderTraits(NamedTuple):
    """The facts about a provider on which code outside its package may depend."""

    code: Literal["shared", "uploaded", "in_image"] = "shared"
    """How nodes get the job's files: from a shared disk, as an archive, or with their image."""

    local: bool = False
    """Regrow starts the nodes on this machine, so another one costs nothing."""

    started_by_user: bool = False
    """The user starts a launcher on each node. Only those launchers can run the controller."""

    billed: bool = False
    """A machine costs money until it is released."""

    keeps_disks: bool = False
    """What a node wrote to its disk is still there after the node has ended."""

    shares_home: bool = False
    """Remote nodes see REGROW_HOME, and so can find a controller that has a new address."""

    private_mounts: bool = False
    """Nodes mount volumes that the controller may not see, such as the checkpoint folder."""

    joins_before_launch: bool = False
    """A delayed node may start and connect before the provider has reported its machine."""

    reboots_silent_nodes: bool = False
    """A node that stops answering is rebooted first, because replacing it is slow."""

    spot_notices: bool = False
    """Agents poll EC2's instance metadata for interruption notices."""


class ProviderSection(Section):
    """A job file's `provider` section. Each provider has a subclass, which also describes it."""

    kind: str

    traits: ClassVar[ProviderTraits] = ProviderTraits()

    plugin_module: ClassVar[str]
    """The module that defines the provider's `PLUGIN`. Only jobs that use it import it."""

    pool_node_module: ClassVar[str | None] = None
    """The module whose `prepare_pooled_job` a shared cluster's node calls for each job."""

    file_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that name a file on the controller's machine."""

    @property
    def scope(self) -> tuple[object, ...]:
        """Where a job's machines are looked for. Runs with equal scopes find the same ones."""
        return (self.kind,)

    @property
    def storage_url(self) -> str | None:
        """The default root of what a job stores, if the nodes cannot use REGROW_HOME for that."""
        return None

    @property
    def aws_login(self) -> tuple[str | None, str | None]:
        """The AWS profile and region that the section names, which also apply to S3."""
        return None, None


class RemoteSpec(ProviderSection):
    """The section of a provider from which the controller requests other machines."""

    controller_host: Text | None = None
    status_interval: Seconds = 20.0
