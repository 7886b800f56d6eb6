"""The interface between Regrow and a provider, which supplies the machines that nodes run on.

A new provider needs:

1. A section of the job file: a subclass of `RemoteSpec` with its keys, its `ProviderTraits` and
   the name of its plugin module. Add the class to the union `_Registered` in
   `regrow.core.config.providers.registry`.
2. A package beside this module, with a class that implements `RemoteProvider`.
3. In that package, the plugin module. It defines `PLUGIN`, a `ProviderPlugin`.
4. A program for its machines to run, which calls `regrow.infra.agent.startup.join` with the
   node's name, the controller's address and the job.

No other code may test a provider's kind or import its package. Where behaviour must differ, add a
field to `ProviderTraits` or to `ProviderPlugin`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.recovery.node_pool import RemovalReason
from regrow.infra.state.home import JobFolder
from regrow.infra.system import network

LaunchEvent = ev.NodeLaunched | ev.NodeDelayed
RemovalReasons = Callable[[str], RemovalReason | None]  # why the job is removing a node, if it is
TAKEN_OVER = "started before the controller was"  # for a launch that its predecessor did not record


class ProviderError(Exception):
    """A request to a provider has failed. The message says why, in words for the user."""


class LaunchRefused(ProviderError):
    """A launch has failed, and the same request would be refused again."""


class Provider(Protocol):
    """Supplies and takes back a job's machines. Every method is safe to repeat, from any thread."""

    controller_host: str
    """The address at which its nodes reach the controller."""

    poll_seconds: float
    """How often `running` may be called."""

    def acquire(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterable[LaunchEvent]:
        """Start a machine whose agent connects under each name, unless that was done before.

        Gives a `NodeLaunched` once for each node that has got its machine, and a `NodeDelayed` for
        one that has to wait.
        """

    def running(self) -> set[str]:
        """Return the acquired nodes that are not known to be gone."""

    def why_gone(self, node: str) -> str:
        """Say what is known of a node that did not join, and where a user can read more."""

    def poll_status(self) -> ProviderStatus:
        """Return what the provider reports of its machines: health, notices and end of capacity."""

    def reboot(self, node: str) -> bool:
        """Reboot the node's machine.

        Returns whether it will connect again; if not, it is replaced.
        """

    def replace(self, nodes: Sequence[str]) -> None:
        """Release these nodes, and see that their machines are not handed out again."""

    def release(self, nodes: Sequence[str]) -> None:
        """End all that the job runs on these nodes, and give their machines back."""

    def close(self) -> None:
        """Release every node, and acquire no more."""


@runtime_checkable
class Adoptable(Protocol):
    """A provider whose running nodes a new controller can take over."""

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        """Continue as the provider of an earlier controller that had the same address.

        `machines` has the nodes that it had requested and not released, each with its machine if
        that was recorded. Those that run belong to this provider from now on, and are not
        disturbed. It raises nothing: until the provider has answered, all count as running.
        """


@runtime_checkable
class WorkerKiller(Protocol):
    """A provider that can reach a node's processes while its agent does not answer."""

    def end_workers(self, node: str) -> None:
        """Kill the node's workers but not its agent.

        Returns at once, as a recovery is under way.
        """


class RemoteProvider(Provider, Adoptable, Protocol):
    """A provider whose machines outlive a controller. Making one starts and calls nothing."""

    def end_orphans(self, *, save: bool, final: bool) -> int:
        """End the nodes of this job's earlier runs, and return how many there were.

        With `save`, they may save their state first. Without `final`, a run is about to start, and
        what it can use is kept.
        """

    def kill(self, machine: str) -> str:
        """Kill the job's node on that machine for a drill, and say what was done."""


def require_own_address(host: str, clients: str = "nodes") -> None:
    """Refuse a `provider.controller_host` at which this machine cannot listen."""
    if not network.is_own(host):
        raise BadInput(
            f"provider.controller_host: {host} is not an IPv4 address of this machine. Name the "
            f"one that the {clients} can reach, or remove the key."
        )


def _unlink_stale_output(spec: JobSpec, folder: JobFolder, run_id: str) -> None:
    """A run on another provider may have left a link to a volume that is not mounted here."""
    if folder.output.is_symlink() and not folder.output.exists():
        folder.output.unlink()


@dataclass(frozen=True)
class ProviderPlugin:
    """The functions through which Regrow reaches a provider's package. Most have a default."""

    open: Callable[[JobSpec, JobFolder, RemovalReasons, Mapping[str, str]], Provider] | None
    """Makes the provider. The mapping is the user's environment. None under `regrow launch`."""

    check_file: Callable[[str, Path], object] = lambda key, path: None
    """Raises `BadInput` if the file that one of the section's `file_keys` names is not valid."""

    complete: Callable[[JobSpec], JobSpec] = lambda spec: spec
    """Returns the job with the defaults that have to be looked up."""

    check: Callable[[JobSpec], JobSpec] = lambda spec: spec
    """Refuses a job that cannot work there. Returns it with `provider.controller_host` set."""

    check_storage: Callable[[JobSpec], None] = lambda spec: None
    """Refuses a job whose checkpoints would be lost with its nodes."""

    prepare_output: Callable[[JobSpec, JobFolder, str], None] = _unlink_stale_output
    """Points the job's output folder at where the nodes of the run with this id will write."""

    output_store: Callable[[JobSpec, str], str | None] = lambda spec, run_id: None
    """Returns the URL to which the controller tells the nodes to upload `run.output_dir`."""

    upload_code: Callable[[JobSpec], tuple[JobSpec, str | None]] = lambda spec: (spec, None)
    """Returns a submitted job as a shared cluster's nodes need it, and the URL of its code."""

    has_nodes: Callable[[JobFolder], bool] = lambda folder: False
    """Whether nodes that were not requested from a remote provider have outlived a controller."""
