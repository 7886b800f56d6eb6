"""What the ec2 and hyperpod providers have in common."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from regrow.core import events as ev
from regrow.core.errors import BadInput
from regrow.core.spec import JobSpec
from regrow.core.survey import Survey
from regrow.core.text import one_line
from regrow.infra.agent.settings import Dial
from regrow.infra.aws.account import ERRORS, code_of, describe, will_pass
from regrow.infra.aws.staging import Staging, ticket_id
from regrow.infra.home import JobFolder
from regrow.infra.providers.base import TAKEN_OVER, Launch, LaunchRefused, ProviderError

# Unless `recovery.stop_timeout` says otherwise, nodes with no controller get this long to save.
ORPHAN_SAVE_SECONDS = 900.0
_LONGEST_POLL_SECONDS = 5.0
_OLD_BOOTSTRAP = (
    "its machine was set up by an earlier release of Regrow. Put the script that `regrow "
    "lifecycle` prints now into the cluster's lifecycle scripts, and run it on each machine"
)
_CLOSE_SECONDS = 60.0
_BUSY_SECONDS = 3600.0  # a cluster may have to finish starting before it can be deleted


class NotNow(Exception):
    """Says why there is no machine yet."""


@contextmanager
def as_provider_error() -> Iterator[None]:
    try:
        yield
    except (*ERRORS, BadInput) as error:
        raise ProviderError(describe(error)) from error


class CloudProvider(ABC):
    """Making one starts nothing and calls nothing."""

    def __init__(self, spec: JobSpec, folder: JobFolder) -> None:
        assert spec.aws
        self.controller_host = spec.aws.controller_host or ""
        self.poll_seconds = min(spec.aws.status_interval, _LONGEST_POLL_SECONDS)
        self.staging = Staging(spec)
        self._spec = spec
        self._folder = folder
        self._machines: dict[str, str] = {}  # of the nodes that are not released
        self._tickets: dict[str, str] = {}  # of every node that has had a machine
        self._gone: dict[str, str] = {}
        self._inherited: dict[str, str] = {}  # the tickets of adopted nodes, until AWS answers
        self._untold: set[str] = set()  # launched by a predecessor that did not record it
        self._closed = False
        self._lock = threading.RLock()

    def acquire(self, nodes: Sequence[str], dial: Dial) -> Iterator[Launch]:
        try:
            self._take_stock()
            for node in [node for node in nodes if node in self._untold]:
                self._untold.remove(node)
                if machine := self._machines.get(node):
                    yield ev.NodeLaunched(node=node, machine=machine, detail=TAKEN_OVER)
            yield from self._launch([node for node in nodes if node not in self._tickets], dial)
            return
        except NotNow as delay:
            reason = str(delay)
        except ERRORS as error:
            if not will_pass(error):
                raise LaunchRefused(f"could not be started: {describe(error)}") from error
            reason = f"AWS is not answering: {describe(error)}"
        except BadInput as error:  # the user's folder has changed since it was checked
            raise LaunchRefused(f"could not be started: {error}") from error
        for node in nodes:
            if node not in self._tickets:
                yield ev.NodeDelayed(node=node, reason=reason)

    def adopt(self, machines: Mapping[str, str | None], dial: Dial) -> None:
        self._inherited = {node: ticket_id(node, dial) for node in machines}
        for node, machine in machines.items():
            if machine:
                self._machines[node], self._tickets[node] = machine, self._inherited[node]
        with contextlib.suppress(*ERRORS):
            self.staging.speak_up(dial)

    def _take_stock(self) -> None:
        """Comes before all else that concerns a node, until it has succeeded once."""
        if not self._inherited:
            return
        with self._lock:
            found = self._recognize(self._inherited) if self._inherited else {}
            for node in found.keys() - self._tickets.keys():
                self._machines[node], self._tickets[node] = found[node], self._inherited[node]
                self._untold.add(node)
            self._inherited = {}

    def running(self) -> set[str]:
        with contextlib.suppress(*ERRORS):  # no answer is no news
            self._take_stock()
            self._refresh()
        return {*self._inherited, *self._machines} - self._gone.keys()

    def why_gone(self, node: str) -> str:
        log = self._folder.nodes / f"{node}.log"
        if node not in self._tickets or not self.staging.fetch_log(self._tickets[node], log):
            return (
                f"it {self._gone.get(node, 'is gone')}, and left no log in S3. Its Python may lack "
                "pip, or its subnet a way out; its console output says more"
            )
        *before, last = log.read_text(errors="replace").strip().splitlines() or [""]
        said = f" after {before[-1]!r}" if before and last.startswith("regrow: `") else ""
        if "Error while finding module specification" in last:
            return f"{_OLD_BOOTSTRAP}; see {log}"
        return f"{one_line(last.removeprefix('regrow: ') + said, 400)}; see {log}"

    def close(self) -> None:
        self._closed, began = True, time.monotonic()
        with self._lock, as_provider_error():
            self.staging.fall_silent()
            while True:
                try:
                    self._sweep(save=False, for_good=True)
                    break
                except ERRORS as error:
                    busy = code_of(error) == "ConflictException"
                    patience = _BUSY_SECONDS if busy else _CLOSE_SECONDS
                    if not will_pass(error) or time.monotonic() > began + patience:
                        raise
                time.sleep(self.poll_seconds)
            self._machines.clear()
        self._folder.unreleased.unlink(missing_ok=True)

    def end_strays(self, *, save: bool, for_good: bool) -> int:
        """End the nodes of this job's earlier runs, and return how many there were."""
        with as_provider_error():
            if elsewhere := self.staging.live_controller():
                raise ProviderError(f"it {elsewhere}")
            ended = self._sweep(save=save, for_good=for_good)
        if for_good:
            self._folder.unreleased.unlink(missing_ok=True)
        return ended

    def kill(self, machine: str) -> str:
        with as_provider_error():
            return self._kill(machine)

    @abstractmethod
    def survey(self) -> Survey: ...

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
        """For a fire drill. Returns what was done."""

    @abstractmethod
    def _sweep(self, *, save: bool, for_good: bool) -> int:
        """Unless it is for good, what the next run can use is kept."""

    @abstractmethod
    def _launch(self, nodes: Sequence[str], dial: Dial) -> Iterator[Launch]:
        """Raises `NotNow` for the nodes that are left."""

    @abstractmethod
    def _recognize(self, tickets: Mapping[str, str]) -> dict[str, str]:
        """The machine of each adopted node that has one, going by its ticket."""

    @abstractmethod
    def _refresh(self) -> object:
        """Bring `_gone` up to date."""
