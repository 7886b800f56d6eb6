"""What every launcher does: it runs an agent whenever the rendezvous server asks it to."""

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

from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model
from regrow.core.compat.launch_flags import LaunchOptions
from regrow.core.config.spec import JobSpec
from regrow.core.job.fold import fold
from regrow.infra.agent.common.settings import (
    RANK_VARIABLES,
    WORKER_DEFAULTS,
    AgentSettings,
    LauncherSettings,
)
from regrow.infra.providers.fork_client import AgentForkClient
from regrow.infra.providers.launched import election, protocol, secret
from regrow.infra.providers.launched.console import LauncherConsole
from regrow.infra.providers.launched.endpoint import ConnectFailed, RendezvousEndpoint
from regrow.infra.state import journal
from regrow.infra.system import network, processes

_POLL_SECONDS = 0.05
_SEARCH_SECONDS = 0.2
_PING_SECONDS = 1.0
_LAST_SAVE_SECONDS = 900.0
_LEFT = protocol.ExitRequest(code=1, reason="this node has left the job")


class _Keepalive:
    """Pings the server, as neither a vanished machine nor a partition closes the link."""

    def __init__(self, link: ClientConnection, timeout: float) -> None:
        self._link, self._timeout = link, timeout
        self._asked, self._answer = time.monotonic(), threading.Event()
        self._answer.set()

    def is_answering(self) -> bool:
        now = time.monotonic()
        if self._answer.is_set() and now > self._asked + _PING_SECONDS:
            with contextlib.suppress(WebSocketException):  # its last messages are still to be read
                self._asked, self._answer = now, self._link.ping()
        return self._answer.is_set() or now < self._asked + self._timeout


class Participant:
    """One launcher's side of the rendezvous.

    It follows the server to another node on a takeover.
    """

    def __init__(
        self,
        launch: LaunchOptions,
        spec: JobSpec,
        rendezvous: RendezvousEndpoint,
        console: LauncherConsole,
        environment: Mapping[str, str],
    ) -> None:
        self.leave = threading.Event()
        self.leader_lost = threading.Event()  # the server is gone, or does not answer
        self.candidate: election.Candidate | None = None
        self._why_no_candidate = ""
        self._term, self._node = 0, ""
        self._spec = spec
        self._rendezvous = rendezvous
        self._console = console
        self._agent: psutil.Process | None = None
        self._has_run = False
        self._files: list[Path] = []
        self._scratch = Path(tempfile.mkdtemp(prefix="regrow-launch-"))
        (spec_file := self._scratch / "job.json").write_text(spec.model_dump_json(), "utf-8")
        static = rendezvous.plan.node_rank == 0 and rendezvous.one_machine
        self._launcher = LauncherSettings(
            output=console.output_fd,
            role=launch.logs.role,
            run_id=console.run_id,
            logs=str(console.folder) if console.folder else None,
            virtual_local_rank="virtual_local_rank" in launch.flags,
            store_port=rendezvous.plan.endpoint.port if static else 0,
        )
        variables = _for_workers(spec, rendezvous, environment)
        variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = launch.signals
        self._fork_server = AgentForkClient(
            spec_file, spec.workdir, variables, tied_to=console.output_fd
        )

    def run(self, link: ClientConnection, request: protocol.JoinRequest) -> protocol.ExitRequest:
        """Serve until the job ends or this node is out of it. `request` has been sent already."""
        try:
            while not (exit_request := self._serve(link)):
                self.leader_lost.set()
                if not (found := self._find_next_server(request)):
                    self._withdraw()
                    self._save_without_controller()
                    return self._own_exit_request()
                link = found
            return exit_request
        finally:
            self._withdraw()
            self._end_agent()
            link.close()

    def _serve(self, link: ClientConnection) -> protocol.ExitRequest | None:
        """Handle one server's messages. Returns None once that server no longer leads the job."""
        signalled_agent = False
        with contextlib.suppress(WebSocketException):
            keepalive = _Keepalive(link, self._spec.recovery.heartbeat_timeout)
            while True:
                message, wait = (
                    None,
                    _SEARCH_SECONDS if self.leader_lost.is_set() else _POLL_SECONDS,
                )
                with contextlib.suppress(TimeoutError):
                    message = protocol.FROM_SERVER.validate_json(link.recv(wait))
                if isinstance(message, protocol.Candidacy):
                    self._become_candidate(message)
                    continue
                (self.leader_lost.clear if keepalive.is_answering() else self.leader_lost.set)()
                if (message or self.leader_lost.is_set()) and self._leader_changed():
                    break
                if isinstance(message, protocol.ExitRequest):
                    return message
                if message:
                    self._handle(link, message)
                if self._agent and not processes.is_alive(self._agent):
                    self._stop_agent_and_report(link)
                if self.leave.is_set() and not self._agent:
                    return _LEFT
                if self.leave.is_set() and self._agent and not signalled_agent:
                    signalled_agent = True
                    self._withdraw()
                    processes.send_signal([self._agent], signal.SIGTERM)
        link.close_socket()  # `close` would wait for a machine that has vanished
        return None

    def _become_candidate(self, candidacy: protocol.Candidacy) -> None:
        """A launcher keeps the position in the election that it was given first."""
        self._term = candidacy.term
        if not (self.candidate or self._why_no_candidate) and self._rendezvous.plan.endpoint.port:
            try:
                self.candidate = election.Candidate(
                    candidacy, one_machine=self._rendezvous.one_machine
                )
            except election.HomeNotShared as why:
                self._why_no_candidate = str(why)

    def _withdraw(self) -> None:
        if self.candidate:
            self.candidate.withdraw()

    def _leader_changed(self) -> bool:
        """Whether another launcher leads the job now, or none is left that could."""
        if not self.candidate:
            return False
        if (record := self.candidate.record()) and record.term > self._term:
            return True
        only_slow = not self.leader_lost.is_set() or (record and self.candidate.folder.running)
        return not (only_slow or self.candidate.run_is_live())

    def _find_next_server(self, request: protocol.JoinRequest) -> ClientConnection | None:
        """Connect to the new leader. The agent and its workers keep running meanwhile."""
        timeout = self._spec.recovery.orphan_timeout
        deadline = time.monotonic() + timeout
        while self.candidate and not self.leave.is_set() and self.candidate.run_is_live():
            if record := self.candidate.record():
                with contextlib.suppress(ConnectFailed, BadInput, WebSocketException):
                    link = self._rendezvous.connect_to(record.location, timeout)
                    again = {"is_host": False, "node": self._node if self._agent else None}
                    link.send(request.model_copy(update=again).model_dump_json())
                    self._term = record.term
                    return link
            if time.monotonic() > deadline:
                break
            time.sleep(_SEARCH_SECONDS)
        return None

    def _own_exit_request(self) -> protocol.ExitRequest:
        """Work out how to exit. The job may have ended while there was no server to say so."""
        if self.candidate and (record := self.candidate.record()):
            with contextlib.suppress(BadInput, OSError):
                state = fold(journal.JournalReader(self.candidate.folder.journal).read())
                if state.ended and state.run_epoch == record.epoch:
                    return protocol.exit_request_after(self.candidate.folder.name, state.ended)
        if self.leave.is_set():
            return _LEFT
        why = "no other has taken the job over"
        if self._why_no_candidate:
            why = f"this node cannot go on without it, as it {self._why_no_candidate}"
        which = "that took over" if self._term else f"at {self._rendezvous.plan.endpoint}"
        reason = f"the node {which} is gone, with the flow, and {why}"
        return protocol.ExitRequest(code=1, reason=reason)

    def _handle(self, link: ClientConnection, message: Model) -> None:
        if isinstance(message, protocol.StartAgent):
            link.send(protocol.AgentStarting().model_dump_json())
            try:
                self._agent = psutil.Process(self._start_agent(message))
            except (OSError, psutil.Error) as error:
                self._console.say(f"{message.node} could not be started: {error}")
                self._stop_agent_and_report(link)
        elif self._agent:
            self._stop_agent_and_report(link)

    def _start_agent(self, start: protocol.StartAgent) -> int:
        """With its files in the job's folder, `regrow fault` finds the node like a local one."""
        folder = Path(start.folder) if start.folder else self._scratch
        scratch, kernel_log = folder / start.node, self._spec.health.kernel_log or "/dev/kmsg"
        self._files = [scratch, folder / f"{start.node}.pid"]
        self._has_run, self._node = True, start.node
        scratch.mkdir(exist_ok=True)
        if start.folder:
            (scratch / "kernel.log").touch()
        settings = AgentSettings(
            node=start.node,
            host=self._rendezvous.address,
            controller=start.controller,
            scratch=str(scratch),
            kernel_log=str(scratch / "kernel.log") if start.folder else kernel_log,
            launcher=self._launcher,
        )
        pid = self._fork_server.fork(
            settings, folder / f"{start.node}.log" if start.folder else None
        )
        processes.write_pid_file(self._files[1], pid)
        return pid

    def _stop_agent_and_report(self, link: ClientConnection) -> None:
        self._end_agent()
        if not self.leave.is_set():
            link.send(protocol.AgentStopped().model_dump_json())

    def _save_without_controller(self) -> None:
        if self._agent:
            processes.send_signal([self._agent], signal.SIGTERM)
            processes.wait_gone([self._agent], _LAST_SAVE_SECONDS)

    def _end_agent(self) -> None:
        if self._agent:
            processes.kill_tree(self._agent)
        if self._files:
            shutil.rmtree(self._files[0], ignore_errors=True)
            self._files[1].unlink(missing_ok=True)
        self._agent, self._files = None, []

    def close(self) -> None:
        """Stop the fork server, and delete the scratch folder."""
        if not self._has_run:  # it may still be loading torch
            self._fork_server.process.kill()
        self._fork_server.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def join_request(
    rendezvous: RendezvousEndpoint, terms: dict[str, str], *, is_host: bool
) -> protocol.JoinRequest:
    """Build the first message to the server. `terms` are the settings that all nodes must share."""
    rank, is_host = rendezvous.plan.node_rank, is_host or bool(rendezvous.plan.is_host)
    return protocol.JoinRequest(
        machine=socket.gethostname(), node_rank=rank, is_host=is_host, terms=terms
    )


def _for_workers(
    spec: JobSpec, rendezvous: RendezvousEndpoint, environment: Mapping[str, str]
) -> dict[str, str]:
    defaults = WORKER_DEFAULTS | network.socket_names(rendezvous.address)
    defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    if spec.procs_per_node == 1:  # torchrun leaves a lone worker all of the cores
        del defaults["OMP_NUM_THREADS"]
    if not rendezvous.one_machine:  # the endpoint's network may not be the fast one
        del defaults["NCCL_SOCKET_IFNAME"]
    hidden = (*RANK_VARIABLES, secret.VARIABLE)
    return defaults | {k: v for k, v in environment.items() if k not in hidden} | spec.env
