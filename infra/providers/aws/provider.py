"""What the ec2 and hyperpod providers have in common."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.providers.aws.staging import AwsStaging, config_id
from regrow.infra.providers.base import TAKEN_OVER, LaunchEvent, LaunchRefused, ProviderError
from regrow.infra.state.home import JobFolder
from regrow.infra.system.aws_account import ERRORS, code_of, describe, is_transient

# Unless `recovery.stop_timeout` says otherwise, nodes with no controller get this long to save.
ORPHAN_SAVE_SECONDS = 900.0
_MAX_POLL_SECONDS = 5.0
_OLD_BOOTSTRAP = (
    "its machine was set up by an earlier release of Regrow. Put the script that `regrow "
    "lifecycle` prints now into the cluster's lifecycle scripts, and run it on each machine"
)
_CLOSE_SECONDS = 60.0
_BUSY_SECONDS = 3600.0  # a cluster may have to finish starting before it can be deleted


class NoCapacityYet(Exception):
    """There is no machine yet, and the message says why."""


@contextmanager
def as_provider_error() -> Iterator[None]:
    """Turn an AWS error into a `ProviderError`."""
    try:
        yield
    except (*ERRORS, BadInput) as error:
        raise ProviderError(describe(error)) from error


class AwsProvider(ABC):
    """The base of both AWS providers. Making one starts nothing and calls nothing."""

    def __init__(self, spec: JobSpec, folder: JobFolder) -> None:
        assert spec.aws
        self.controller_host = spec.aws.controller_host or ""
        self.poll_seconds = min(spec.aws.status_interval, _MAX_POLL_SECONDS)
        self.staging = AwsStaging(spec)
        self._spec = spec
        self._folder = folder
        self._machines: dict[str, str] = {}  # of the nodes that are not released
        self._config_ids: dict[str, str] = {}  # of every node that has had a machine
        self._gone: dict[str, str] = {}
        self._adopting: dict[str, str] = {}  # the config ids of adopted nodes, until AWS answers
        self._unrecorded: set[str] = (
            set()
        )  # launched by an earlier controller that did not record it
        self._closed = False
        self._lock = threading.RLock()

    def acquire(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterator[LaunchEvent]:
        try:
            self._finish_adoption()
            for node in [node for node in nodes if node in self._unrecorded]:
                self._unrecorded.remove(node)
                if machine := self._machines.get(node):
                    yield ev.NodeLaunched(node=node, machine=machine, detail=TAKEN_OVER)
            yield from self._launch(
                [node for node in nodes if node not in self._config_ids], controller
            )
            return
        except NoCapacityYet as delay:
            reason = str(delay)
        except ERRORS as error:
            if not is_transient(error):
                raise LaunchRefused(f"could not be started: {describe(error)}") from error
            reason = f"AWS is not answering: {describe(error)}"
        except BadInput as error:  # the user's folder has changed since it was checked
            raise LaunchRefused(f"could not be started: {error}") from error
        for node in nodes:
            if node not in self._config_ids:
                yield ev.NodeDelayed(node=node, reason=reason)

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        self._adopting = {node: config_id(node, controller) for node in machines}
        for node, machine in machines.items():
            if machine:
                self._machines[node], self._config_ids[node] = machine, self._adopting[node]
        with contextlib.suppress(*ERRORS):
            self.staging.start_heartbeat(controller)

    def _finish_adoption(self) -> None:
        """Find the adopted nodes' machines. It precedes all else until it has succeeded once."""
        if not self._adopting:
            return
        with self._lock:
            found = self._find_adopted(self._adopting) if self._adopting else {}
            for node in found.keys() - self._config_ids.keys():
                self._machines[node], self._config_ids[node] = found[node], self._adopting[node]
                self._unrecorded.add(node)
            self._adopting = {}

    def running(self) -> set[str]:
        with contextlib.suppress(*ERRORS):  # without an answer, nothing is known to be gone
            self._finish_adoption()
            self._refresh()
        return {*self._adopting, *self._machines} - self._gone.keys()

    def why_gone(self, node: str) -> str:
        log = self._folder.nodes / f"{node}.log"
        if node not in self._config_ids or not self.staging.fetch_log(self._config_ids[node], log):
            return (
                f"it {self._gone.get(node, 'is gone')}, and left no log in S3. Its Python may lack "
                "pip, or its subnet a way out; its console output says more"
            )
        *before, last = log.read_text(errors="replace").strip().splitlines() or [""]
        message = f" after {before[-1]!r}" if before and last.startswith("regrow: `") else ""
        if "Error while finding module specification" in last:
            return f"{_OLD_BOOTSTRAP}; see {log}"
        return f"{one_line(last.removeprefix('regrow: ') + message, 400)}; see {log}"

    def close(self) -> None:
        self._closed, began = True, time.monotonic()
        with self._lock, as_provider_error():
            self.staging.stop_heartbeat()
            while True:
                try:
                    self._end_nodes(save=False, final=True)
                    break
                except ERRORS as error:
                    busy = code_of(error) == "ConflictException"
                    timeout = _BUSY_SECONDS if busy else _CLOSE_SECONDS
                    if not is_transient(error) or time.monotonic() > began + timeout:
                        raise
                time.sleep(self.poll_seconds)
            self._machines.clear()
        self._folder.unreleased.unlink(missing_ok=True)

    def end_orphans(self, *, save: bool, final: bool) -> int:
        with as_provider_error():
            if elsewhere := self.staging.live_controller():
                raise ProviderError(f"it {elsewhere}")
            ended = self._end_nodes(save=save, final=final)
        if final:
            self._folder.unreleased.unlink(missing_ok=True)
        return ended

    def kill(self, machine: str) -> str:
        with as_provider_error():
            return self._kill(machine)

    @abstractmethod
    def poll_status(self) -> ProviderStatus: ...

    @abstractmethod
    def reboot(self, node: str) -> bool: ...

    @abstractmethod
    def replace(self, nodes: Sequence[str]) -> None: ...

    @abstractmethod
    def release(self, nodes: Sequence[str]) -> None: ...

    @abstractmethod
    def check(self) -> list[str]:
        """Refuse what cannot work, before anything is launched. Returns the nodes' subnets."""

    @abstractmethod
    def _kill(self, machine: str) -> str:
        """Kill a machine for a drill, and say what was done."""

    @abstractmethod
    def _end_nodes(self, *, save: bool, final: bool) -> int:
        """End all of the job's nodes. Unless that is final, keep what the next run can use."""

    @abstractmethod
    def _launch(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterator[LaunchEvent]:
        """Launch what is possible, and raise `NoCapacityYet` for the nodes that are left."""

    @abstractmethod
    def _find_adopted(self, configs: Mapping[str, str]) -> dict[str, str]:
        """Return the machine of each adopted node that has one, going by its config's id."""

    @abstractmethod
    def _refresh(self) -> object:
        """Bring `_gone` up to date."""
