"""What Regrow needs from whoever has the machines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from regrow.core import events as ev
from regrow.core.pool import Grievance
from regrow.core.spec import JobSpec
from regrow.core.survey import Survey
from regrow.infra.agent.settings import Dial
from regrow.infra.home import JobFolder

Launch = ev.NodeLaunched | ev.NodeDelayed
Grievances = Callable[[str], Grievance | None]  # what the job has against a node
TAKEN_OVER = "started before the controller was"  # a launch that a predecessor did not record


class ProviderError(Exception):
    """A request has failed. The message says why, in words for the user."""


class LaunchRefused(ProviderError):
    """The same request would be refused again."""


class Provider(Protocol):
    """Every method is safe to repeat, and to call from any thread."""

    controller_host: str
    """The address at which its nodes reach the controller."""

    poll_seconds: float
    """How often `running` may be called."""

    def acquire(self, nodes: Sequence[str], dial: Dial) -> Iterable[Launch]:
        """Start a machine whose agent dials in under each name, unless that was done before."""

    def running(self) -> set[str]:
        """The acquired nodes that are not known to be gone."""

    def why_gone(self, node: str) -> str:
        """For a node that did not join: what is known, and where a user can read more."""

    def survey(self) -> Survey: ...

    def reboot(self, node: str) -> bool:
        """Whether the node will dial in again. If not, it is replaced."""

    def replace(self, nodes: Sequence[str]) -> None:
        """Release these nodes, and see that their machines are not handed out again."""

    def release(self, nodes: Sequence[str]) -> None:
        """End all that the job runs on these nodes, and give their machines back."""

    def close(self) -> None:
        """Release every node, and acquire no more."""


@runtime_checkable
class Heir(Protocol):
    """A provider that a shared cluster's pool can have."""

    def adopt(self, machines: Mapping[str, str | None], dial: Dial) -> None:
        """Go on as the provider of an earlier process that had the same `dial`.

        These are the nodes that it had asked for and not released, each with its machine if
        that was recorded. Those that run are this provider's from now on, and are not disturbed.
        It raises nothing: until the provider has answered, all of them count as running.
        """


@runtime_checkable
class Fencer(Protocol):
    """A provider that can reach a node's processes while its agent does not answer."""

    def end_workers(self, node: str) -> None:
        """Kill them, and leave the agent. It returns at once, as a recovery is under way."""


class RemoteProvider(Provider, Heir, Protocol):
    """Its machines outlive a controller. Making one starts nothing and calls nothing."""

    def end_strays(self, *, save: bool, for_good: bool) -> int:
        """End the nodes of this job's earlier runs, and return how many there were.

        Unless it is for good, a run is about to start, and what that can use is kept.
        """

    def kill(self, machine: str) -> str:
        """For a fire drill. Returns what was done."""


class Preflight(Protocol):
    """The `preflight` module of a remote provider's package."""

    def complete(self, spec: JobSpec) -> JobSpec:
        """With the defaults that have to be looked up."""

    def check(self, spec: JobSpec) -> JobSpec:
        """Refuses what cannot work. Returns the job with the address that its nodes will dial."""

    def provider(
        self, spec: JobSpec, folder: JobFolder, grievances: Grievances
    ) -> RemoteProvider: ...
