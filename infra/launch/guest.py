"""What every launcher does: it runs an agent whenever the job has a seat for its node."""

import contextlib
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection

from regrow.core.errors import BadInput
from regrow.core.fold import fold
from regrow.core.launch_flags import Launch
from regrow.core.model import Model
from regrow.core.spec import JobSpec
from regrow.infra import journal, network, processes
from regrow.infra.agent.settings import RANK_VARIABLES, WORKER_DEFAULTS, Launcher, Settings
from regrow.infra.launch import line, protocol, secret
from regrow.infra.launch.console import Console
from regrow.infra.launch.meeting import Meeting, NoAnswer
from regrow.infra.providers.parent import AgentForkClient

_POLL_SECONDS = 0.05
_SEARCH_SECONDS = 0.2
_PING_SECONDS = 1.0
_LAST_SAVE_SECONDS = 900.0
_LEFT = protocol.Farewell(code=1, reason="this node has left the job")


class _Pulse:
    """A machine that vanishes closes no link, and neither does a cut that will heal."""

    def __init__(self, link: ClientConnection, timeout: float) -> None:
        self._link, self._timeout = link, timeout
        self._asked, self._answer = time.monotonic(), threading.Event()
        self._answer.set()

    def beats(self) -> bool:
        now = time.monotonic()
        if self._answer.is_set() and now > self._asked + _PING_SECONDS:
            with contextlib.suppress(WebSocketException):  # its last orders are still to be read
                self._asked, self._answer = now, self._link.ping()
        return self._answer.is_set() or now < self._asked + self._timeout


class Guest:
    def __init__(
        self,
        launch: Launch,
        spec: JobSpec,
        meeting: Meeting,
        console: Console,
        environment: Mapping[str, str],
    ) -> None:
        self.leave = threading.Event()
        self.adrift = threading.Event()  # the lobby is gone, or does not answer
        self.place: line.Place | None = None
        self._no_place = ""
        self._term, self._node = 0, ""
        self._spec = spec
        self._meeting = meeting
        self._console = console
        self._agent: psutil.Process | None = None
        self._has_run = False
        self._files: list[Path] = []
        self._scratch = Path(tempfile.mkdtemp(prefix="regrow-launch-"))
        (described := self._scratch / "job.json").write_text(spec.model_dump_json(), "utf-8")
        static = meeting.plan.node_rank == 0 and meeting.one_machine
        self._launcher = Launcher(
            output=console.inlet,
            role=launch.logs.role,
            run_id=console.run_id,
            logs=str(console.folder) if console.folder else None,
            virtual_local_rank="virtual_local_rank" in launch.flags,
            store_port=meeting.plan.endpoint.port if static else 0,
        )
        variables = _for_workers(spec, meeting, environment)
        variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = launch.signals
        self._parent = AgentForkClient(described, spec.workdir, variables, tied_to=console.inlet)

    def stay(self, link: ClientConnection, arrival: protocol.Arrival) -> protocol.Farewell:
        """Until the job is over, or this node is out of it. It has sent its `arrival`."""
        try:
            while not (farewell := self._attend(link)):
                self.adrift.set()
                if not (found := self._search(arrival)):
                    self._step_out()
                    self._save_alone()
                    return self._last_word()
                link = found
            return farewell
        finally:
            self._step_out()
            self._end_agent()
            link.close()

    def _attend(self, link: ClientConnection) -> protocol.Farewell | None:
        """None if this lobby is no longer the job's."""
        told_agent = False
        with contextlib.suppress(WebSocketException):
            pulse = _Pulse(link, self._spec.recovery.heartbeat_timeout)
            while True:
                order, wait = None, _SEARCH_SECONDS if self.adrift.is_set() else _POLL_SECONDS
                with contextlib.suppress(TimeoutError):
                    order = protocol.FROM_HOST.validate_json(link.recv(wait))
                if isinstance(order, protocol.Turn):
                    self._line_up(order)
                    continue
                (self.adrift.clear if pulse.beats() else self.adrift.set)()
                if (order or self.adrift.is_set()) and self._has_moved():
                    break
                if isinstance(order, protocol.Farewell):
                    return order
                if order:
                    self._obey(link, order)
                if self._agent and not processes.is_alive(self._agent):
                    self._vacate(link)
                if self.leave.is_set() and not self._agent:
                    return _LEFT
                if self.leave.is_set() and self._agent and not told_agent:
                    told_agent = True
                    self._step_out()
                    processes.send_signal([self._agent], signal.SIGTERM)
        link.close_socket()  # `close` would wait for a machine that has vanished
        return None

    def _line_up(self, turn: protocol.Turn) -> None:
        """It keeps the turn that it was given first."""
        self._term = turn.term
        if not (self.place or self._no_place) and self._meeting.plan.endpoint.port:
            try:
                self.place = line.Place(turn, one_machine=self._meeting.one_machine)
            except line.NotShared as why:
                self._no_place = str(why)

    def _step_out(self) -> None:
        if self.place:
            self.place.give_up()

    def _has_moved(self) -> bool:
        """Or has nobody left who could take it over."""
        if not self.place:
            return False
        if (notice := self.place.notice()) and notice.term > self._term:
            return True
        merely_slow = not self.adrift.is_set() or (notice and self.place.folder.running)
        return not (merely_slow or self.place.run_goes_on())

    def _search(self, arrival: protocol.Arrival) -> ClientConnection | None:
        """The next lobby. The agent and its workers go on meanwhile."""
        patience = self._spec.recovery.orphan_timeout
        deadline = time.monotonic() + patience
        while self.place and not self.leave.is_set() and self.place.run_goes_on():
            if notice := self.place.notice():
                with contextlib.suppress(NoAnswer, BadInput, WebSocketException):
                    link = self._meeting.enter(notice.door, patience)
                    again = {"is_host": False, "node": self._node if self._agent else None}
                    link.send(arrival.model_copy(update=again).model_dump_json())
                    self._term = notice.term
                    return link
            if time.monotonic() > deadline:
                break
            time.sleep(_SEARCH_SECONDS)
        return None

    def _last_word(self) -> protocol.Farewell:
        """The job may have ended while this launcher had no lobby to hear it from."""
        if self.place and (notice := self.place.notice()):
            with contextlib.suppress(BadInput, OSError):
                state = fold(journal.Reader(self.place.folder.journal).read())
                if state.ended and state.epoch == notice.epoch:
                    return protocol.farewell_after(self.place.folder.name, state.ended)
        if self.leave.is_set():
            return _LEFT
        why = "no other has taken the job over"
        if self._no_place:
            why = f"this node cannot go on without it, as it {self._no_place}"
        which = "that took over" if self._term else f"at {self._meeting.plan.endpoint}"
        reason = f"the node {which} is gone, with the flow, and {why}"
        return protocol.Farewell(code=1, reason=reason)

    def _obey(self, link: ClientConnection, order: Model) -> None:
        if isinstance(order, protocol.Seat):
            link.send(protocol.Seated().model_dump_json())
            try:
                self._agent = psutil.Process(self._start_agent(order))
            except (OSError, psutil.Error) as error:
                self._console.say(f"{order.node} could not be started: {error}")
                self._vacate(link)
        elif self._agent:
            self._vacate(link)

    def _start_agent(self, seat: protocol.Seat) -> int:
        """In the job's own folder, `regrow fault` finds the node as it does a local one."""
        folder = Path(seat.folder) if seat.folder else self._scratch
        scratch, kernel_log = folder / seat.node, self._spec.health.kernel_log or "/dev/kmsg"
        self._files = [scratch, folder / f"{seat.node}.pid"]
        self._has_run, self._node = True, seat.node
        scratch.mkdir(exist_ok=True)
        if seat.folder:
            (scratch / "kernel.log").touch()
        settings = Settings(
            node=seat.node,
            host=self._meeting.address,
            dial=seat.dial,
            scratch=str(scratch),
            kernel_log=str(scratch / "kernel.log") if seat.folder else kernel_log,
            launcher=self._launcher,
        )
        pid = self._parent.fork(settings, folder / f"{seat.node}.log" if seat.folder else None)
        processes.remember(self._files[1], pid)
        return pid

    def _vacate(self, link: ClientConnection) -> None:
        self._end_agent()
        if not self.leave.is_set():
            link.send(protocol.Vacant().model_dump_json())

    def _save_alone(self) -> None:
        if self._agent:
            processes.send_signal([self._agent], signal.SIGTERM)
            processes.wait_gone([self._agent], _LAST_SAVE_SECONDS)

    def _end_agent(self) -> None:
        if self._agent:
            processes.kill_family(self._agent)
        if self._files:
            shutil.rmtree(self._files[0], ignore_errors=True)
            self._files[1].unlink(missing_ok=True)
        self._agent, self._files = None, []

    def close(self) -> None:
        if not self._has_run:  # it may still be loading torch
            self._parent.process.kill()
        self._parent.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def arrival_of(meeting: Meeting, terms: dict[str, str], *, is_host: bool) -> protocol.Arrival:
    rank, is_host = meeting.plan.node_rank, is_host or bool(meeting.plan.is_host)
    return protocol.Arrival(
        machine=socket.gethostname(), node_rank=rank, is_host=is_host, terms=terms
    )


def _for_workers(spec: JobSpec, meeting: Meeting, environment: Mapping[str, str]) -> dict[str, str]:
    defaults = WORKER_DEFAULTS | network.socket_names(meeting.address)
    defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    if spec.procs_per_node == 1:  # torchrun leaves a lone worker all of the cores
        del defaults["OMP_NUM_THREADS"]
    if not meeting.one_machine:  # the endpoint's network may not be the fast one
        del defaults["NCCL_SOCKET_IFNAME"]
    hidden = (*RANK_VARIABLES, secret.VARIABLE)
    return defaults | {k: v for k, v in environment.items() if k not in hidden} | spec.env
