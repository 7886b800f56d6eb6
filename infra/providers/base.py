"""The interface between Regrow and a provider, which supplies the machines that nodes run on.

A new provider needs:

1. A section of the job file: a subclass of `RemoteSpec` with its keys, its `ProviderTraits` and
   the name of its plugin module. Add the class to the table in `regrow.core.provider_spec`.
2. A package beside this module, with a class that implements `RemoteProvider`.
3. In that package, the plugin module. It defines `PLUGIN`, a `ProviderPlugin`.
4. A program for its machines to run, which calls `regrow.infra.agent.joining.join` with the
   node's name, the controller's address and the job.

No other code may test a provider's kind or import its package. Where behaviour must differ, add a
field to `ProviderTraits` or to `ProviderPlugin`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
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


def _unlink_stale_output(spec: JobSpec, folder: JobFolder, run_id: str) -> None:
    """A run on another provider may have left a link to a volume that is not mounted here."""
    if folder.output.is_symlink() and not folder.output.exists():
        folder.output.unlink()


@dataclass(frozen=True)
class ProviderPlugin:
    """The functions through which Regrow reaches a provider's package. Most have a default."""

    open: Callable[[JobSpec, JobFolder, Grievances, Mapping[str, str]], Provider] | None
    """Makes the provider, given also the user's environment. None if a command makes it."""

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
