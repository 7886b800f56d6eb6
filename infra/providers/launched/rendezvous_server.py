"""The provider of `regrow launch`. Its machines are the launchers that connect to the endpoint."""

import contextlib
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from websockets.exceptions import WebSocketException
from websockets.sync.server import Server, ServerConnection

from regrow.core.common.model import Model
from regrow.core.common.units import count
from regrow.core.health.provider_status import ProviderStatus
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.providers.base import LaunchEvent, RemovalReasons
from regrow.infra.providers.launched import election, protocol
from regrow.infra.providers.launched.endpoint import RendezvousEndpoint, request_exit
from regrow.infra.state.home import JobFolder, home

_ANSWER_SECONDS = 10.0
_CLOSE_SECONDS = 10.0


@dataclass(eq=False)
class _ParticipantLink:
    link: ServerConnection
    request: protocol.JoinRequest
    number: int = 0  # in the order of joining
    node: str | None = None  # until its agent has ended
    released: bool = False  # by the job, which may be sooner
    answer_by: float | None = None

    def send(self, message: Model) -> None:
        with contextlib.suppress(WebSocketException):
            self.link.send(message.model_dump_json())

    @property
    def is_present(self) -> bool:
        """A vanished machine's connection stays open for long, so an overdue answer counts too."""
        silent = self.answer_by is not None and time.monotonic() > self.answer_by
        return not (silent or self.released)


class _Run(NamedTuple):
    folder: JobFolder
    state: JobState  # as this launcher became its leader
    taken_over: bool


class RendezvousServer:
    """Admits launchers, and has one start an agent for each node that the controller requests."""

    poll_seconds = 0.1

    def __init__(
        self, rendezvous: RendezvousEndpoint, terms: Mapping[str, str], timeout: float
    ) -> None:
        self.controller_host = rendezvous.address
        self._removal_reasons: RemovalReasons = lambda _: None
        self._run: _Run | None = None
        self._server: Server | None = None
        self._timeout = timeout
        self._rendezvous = rendezvous
        self._plan = rendezvous.plan
        self._terms = terms
        self._participants: list[_ParticipantLink] = []
        self._join_count = 0
        self._acquired: dict[str, str] = {}
        self._held: set[str] = set()  # acquired or adopted, and not released
        self._adopted: set[str] = set()  # nodes whose launchers have yet to reconnect
        self._adopted_until = 0.0
        self._last_call: float | None = None
        self._exit_request: protocol.ExitRequest | None = None
        self._closed = False
        self._changed = threading.Condition()

    @property
    def is_open(self) -> bool:
        return self._server is not None

    def open(self, listener: socket.socket) -> None:
        """Start to accept launchers on this socket."""
        self._server = self._rendezvous.listen(listener, self._serve_participant, self._timeout)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def abort(self) -> None:
        """Close with no exit request, so that the launchers look for the next server."""
        if server := self._server:
            threading.Thread(target=server.shutdown, daemon=True).start()
        for participant in list(self._participants):
            participant.link.close_socket()

    def serve(
        self,
        folder: JobFolder,
        state: JobState,
        removal_reasons: RemovalReasons,
        *,
        taken_over: bool,
    ) -> "RendezvousServer":
        """Become the provider of this job."""
        with self._changed:
            self._run, self._removal_reasons = _Run(folder, state, taken_over), removal_reasons
            if not taken_over:
                self._publish(None)
        return self

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        with self._changed:
            self._acquired = {node: machine for node, machine in machines.items() if machine}
            self._held, self._adopted = set(machines), set(machines)
            self._adopted_until = time.monotonic() + _ANSWER_SECONDS
            listener, location = self._rendezvous.bind_own()
            self.open(listener)
            self._publish(location)

    def _publish(self, location: protocol.ServerAddress | None) -> None:
        assert self._run
        assert self._run.state.started
        state, run_id = self._run.state, self._run.state.started.run_id
        record = election.ServerRecord(
            rendezvous=election.rendezvous_key(self._plan),
            run_id=run_id,
            epoch=state.run_epoch,
            term=state.term,
            location=location,
        )
        if self._plan.endpoint.port:
            election.publish(self._run.folder, record)
        for participant in self._participants:
            self._send_candidacy(participant)

    def _send_candidacy(self, participant: _ParticipantLink) -> None:
        if self._run and (state := self._run.state).started:
            candidacy = protocol.Candidacy(
                home=str(home()),
                job=self._run.folder.name,
                run_id=state.started.run_id,
                epoch=state.run_epoch,
                term=state.term,
                order=(participant.request.node_rank or 0, state.term, participant.number),
            )
            participant.send(candidacy)

    @property
    def _took_over(self) -> bool:
        return bool(self._run and self._run.taken_over)

    @property
    def present(self) -> int:
        """How many launchers are connected and usable."""
        return sum(participant.is_present for participant in list(self._participants))

    def _serve_participant(self, link: ServerConnection) -> None:
        first_message = link.recv(protocol.HANDSHAKE_SECONDS)
        participant = _ParticipantLink(
            link, protocol.JoinRequest.model_validate_json(first_message)
        )
        with self._changed:
            self._join_count += 1
            self._changed.notify_all()
            if refusal := self._exit_request or self._refusal(participant.request):
                participant.send(refusal)
                return
            participant.number = self._join_count
            self._participants.append(participant)
            self._send_candidacy(participant)
            if participant.request.node:
                self._readopt(participant, participant.request.node)
        try:
            for text in link:
                with self._changed:
                    participant.answer_by = None
                    if isinstance(
                        protocol.FROM_PARTICIPANT.validate_json(text), protocol.AgentStopped
                    ):
                        participant.node, participant.released = None, False
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._participants.remove(participant)
                self._changed.notify_all()

    def _readopt(self, participant: _ParticipantLink, node: str) -> None:
        """Keep a returning launcher's agent, unless its node was released or its name is taken."""
        taken, participant.node = any(other.node == node for other in self._participants), node
        self._adopted.discard(node)
        if node in self._held and not taken:
            self._acquired[node] = participant.request.machine
        else:
            self._expel_if_faulty(participant)
            self._stop_agent(participant)

    def _refusal(self, request: protocol.JoinRequest) -> protocol.ExitRequest | None:
        where = self._plan.endpoint
        problems = [
            f"This node has {name} {request.terms.get(name)}, and the one at {where} has {value}. "
            "Give every node the same."
            for name, value in self._terms.items()
            if request.terms.get(name) != value
        ]
        taken = {participant.request.node_rank for participant in self._participants} - {None}
        if request.node_rank in taken and not self._acquired:
            problems.append(f"Another node has --node-rank {request.node_rank}. Give each its own.")
        if request.is_host and self._has_host and not self._took_over:
            problems.append(
                f"Another node is the host at {where}. Give another port, or give each node a "
                "--node-rank of its own."
            )
        return protocol.ExitRequest(code=2, reason=problems[0]) if problems else None

    @property
    def _has_host(self) -> bool:
        return any(participant.request.is_host for participant in self._participants)

    def acquire(self, nodes: Sequence[str], controller: ControllerEndpoint) -> list[LaunchEvent]:
        assert self._run
        events: list[LaunchEvent] = []
        with self._changed:
            for node in [node for node in nodes if not (node in self._acquired or self._closed)]:
                if participant := self._next_free():
                    participant.node, participant.answer_by = (
                        node,
                        time.monotonic() + _ANSWER_SECONDS,
                    )
                    machine = self._acquired[node] = participant.request.machine
                    self._held.add(node)
                    folder = str(self._run.folder.nodes) if self._rendezvous.one_machine else None
                    participant.send(
                        protocol.StartAgent(node=node, controller=controller, folder=folder)
                    )
                    # A machine's history is about one node, and here they all share a machine.
                    known = "" if folder else machine
                    events.append(
                        ev.NodeLaunched(
                            node=node, machine=known, detail=self._describe(participant)
                        )
                    )
                else:
                    events.append(ev.NodeDelayed(node=node, reason=self._shortage()))
        return events

    def _describe(self, participant: _ParticipantLink) -> str:
        rank = participant.request.node_rank
        return "by `regrow launch`" + ("" if rank is None else f" --node-rank {rank}")

    def _next_free(self) -> _ParticipantLink | None:
        """The first nodes get their ranks in the order in which their agents are started."""
        if not (self._acquired or self._can_begin()):
            return None
        free = [participant for participant in self._participants if not participant.node]
        return min(free, key=lambda g: (not g.request.is_host, g.request.node_rank), default=None)

    def _can_begin(self) -> bool:
        plan, now = self._plan, time.monotonic()
        if not (self._has_host or self._took_over) or self.present < plan.min_nodes:
            return False
        ranked = sum(
            (participant.request.node_rank or 0) < plan.max_nodes
            for participant in self._participants
        )
        self._last_call = self._last_call or now + plan.last_call_seconds
        return ranked >= plan.max_nodes or now > self._last_call

    def _shortage(self) -> str:
        plan = self._plan
        if not plan.endpoint.port:
            return "its launcher is not ready"
        some = f"{self.present} of {count(plan.max_nodes, 'node')}"
        return f"`regrow launch` runs on {some}, and others can join at {plan.endpoint}"

    def running(self) -> set[str]:
        with self._changed:
            with_agent = {
                participant.node
                for participant in self._participants
                if participant.node and participant.is_present
            }
            return with_agent | (self._adopted if time.monotonic() < self._adopted_until else set())

    def why_gone(self, node: str) -> str:
        return f"see the output of `regrow launch` on {self._acquired.get(node)}"

    def poll_status(self) -> ProviderStatus:
        return ProviderStatus()

    def reboot(self, node: str) -> bool:
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        """There may be no other machine, so one that is not proven faulty is checked again."""
        with self._changed:
            for participant in [
                participant for participant in self._participants if participant.node in nodes
            ]:
                self._expel_if_faulty(participant)
        self.release(nodes)

    def _expel_if_faulty(self, participant: _ParticipantLink) -> None:
        if (removal := self._removal_reasons(str(participant.node))) and removal.proven:
            participant.released = True
            request_exit(
                participant.link, 1, f"this node is out of the job, as it {removal.reason}"
            )

    def release(self, nodes: Sequence[str]) -> None:
        with self._changed:
            self._held -= set(nodes)
            self._adopted -= set(nodes)
            for participant in [
                participant for participant in self._participants if participant.node in nodes
            ]:
                self._stop_agent(participant)

    def _stop_agent(self, participant: _ParticipantLink) -> None:
        if not participant.released:
            participant.released = True
            participant.send(protocol.StopAgent())

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.release(list(self._held))
            self._changed.wait_for(
                lambda: not any(participant.node for participant in self._participants),
                _CLOSE_SECONDS,
            )

    def exit_all(self, exit_request: protocol.ExitRequest) -> None:
        """Tell all launchers to exit.

        Late ones get a moment to connect, or they would wait long.
        """
        expected = self._plan.max_nodes if self._plan.endpoint.port and not self._acquired else 0
        with self._changed:
            self._exit_request = exit_request
            for participant in self._participants:
                participant.send(self._exit_request)
            self._changed.wait_for(
                lambda: not self._participants and self._join_count >= expected, _CLOSE_SECONDS
            )
