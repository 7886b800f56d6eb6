"""The provider of `regrow launch`. Its machines are the launchers that come to the endpoint."""

import contextlib
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from websockets.exceptions import WebSocketException
from websockets.sync.server import Server, ServerConnection

from regrow.core import events as ev
from regrow.core.model import Model
from regrow.core.state import JobState
from regrow.core.survey import Survey
from regrow.core.units import count
from regrow.infra.agent.settings import Dial
from regrow.infra.home import JobFolder, home
from regrow.infra.launch import line, protocol
from regrow.infra.launch.meeting import Meeting, dismiss
from regrow.infra.providers.base import Grievances, Launch

_ANSWER_SECONDS = 10.0
_PARTING_SECONDS = 10.0


@dataclass(eq=False)
class _Guest:
    link: ServerConnection
    arrival: protocol.Arrival
    number: int = 0  # among the arrivals
    node: str | None = None  # until its agent has ended
    given_up: bool = False  # by the job, which may be sooner
    answer_by: float | None = None

    def tell(self, message: Model) -> None:
        with contextlib.suppress(WebSocketException):
            self.link.send(message.model_dump_json())

    @property
    def counts(self) -> bool:
        """One whose machine has vanished is linked for long after."""
        silent = self.answer_by is not None and time.monotonic() > self.answer_by
        return not (silent or self.given_up)


class _Run(NamedTuple):
    folder: JobFolder
    state: JobState  # as this launcher became its leader
    taken_over: bool


class Lobby:
    poll_seconds = 0.1

    def __init__(self, meeting: Meeting, terms: Mapping[str, str], patience: float) -> None:
        self.controller_host = meeting.address
        self._grievances: Grievances = lambda _: None
        self._run: _Run | None = None
        self._server: Server | None = None
        self._patience = patience
        self._meeting = meeting
        self._plan = meeting.plan
        self._terms = terms
        self._guests: list[_Guest] = []
        self._arrivals = 0
        self._acquired: dict[str, str] = {}
        self._held: set[str] = set()  # acquired or inherited, and not released
        self._inherited: set[str] = set()  # nodes whose launchers have yet to come
        self._inherited_until = 0.0
        self._last_call: float | None = None
        self._farewell: protocol.Farewell | None = None
        self._closed = False
        self._changed = threading.Condition()

    @property
    def is_open(self) -> bool:
        return self._server is not None

    def open(self, listener: socket.socket) -> None:
        self._server = self._meeting.listen(listener, self._converse, self._patience)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def shut(self) -> None:
        """With no farewell, so that the launchers look for the next lobby."""
        if server := self._server:
            threading.Thread(target=server.shutdown, daemon=True).start()
        for guest in list(self._guests):
            guest.link.close_socket()

    def serve(
        self, folder: JobFolder, state: JobState, grievances: Grievances, *, taken_over: bool
    ) -> "Lobby":
        """As the provider of this job."""
        with self._changed:
            self._run, self._grievances = _Run(folder, state, taken_over), grievances
            if not taken_over:
                self._announce(None)
        return self

    def adopt(self, machines: Mapping[str, str | None], dial: Dial) -> None:
        with self._changed:
            self._acquired = {node: machine for node, machine in machines.items() if machine}
            self._held, self._inherited = set(machines), set(machines)
            self._inherited_until = time.monotonic() + _ANSWER_SECONDS
            listener, door = self._meeting.bind_own()
            self.open(listener)
            self._announce(door)

    def _announce(self, door: protocol.Door | None) -> None:
        assert self._run
        assert self._run.state.started
        state, run_id = self._run.state, self._run.state.started.run_id
        notice = line.Notice(
            rendezvous=line.name_of(self._plan),
            run_id=run_id,
            epoch=state.epoch,
            term=state.term,
            door=door,
        )
        if self._plan.endpoint.port:
            line.put_up(self._run.folder, notice)
        for guest in self._guests:
            self._give_turn(guest)

    def _give_turn(self, guest: _Guest) -> None:
        if self._run and (state := self._run.state).started:
            turn = protocol.Turn(
                home=str(home()),
                job=self._run.folder.name,
                run_id=state.started.run_id,
                epoch=state.epoch,
                term=state.term,
                order=(guest.arrival.node_rank or 0, state.term, guest.number),
            )
            guest.tell(turn)

    @property
    def _is_successor(self) -> bool:
        return bool(self._run and self._run.taken_over)

    @property
    def present(self) -> int:
        return sum(guest.counts for guest in list(self._guests))

    def _converse(self, link: ServerConnection) -> None:
        greeting = link.recv(protocol.GREETING_SECONDS)
        guest = _Guest(link, protocol.Arrival.model_validate_json(greeting))
        with self._changed:
            self._arrivals += 1
            self._changed.notify_all()
            if refusal := self._farewell or self._refusal(guest.arrival):
                guest.tell(refusal)
                return
            guest.number = self._arrivals
            self._guests.append(guest)
            self._give_turn(guest)
            if guest.arrival.node:
                self._take_back(guest, guest.arrival.node)
        try:
            for text in link:
                with self._changed:
                    guest.answer_by = None
                    if isinstance(protocol.FROM_GUEST.validate_json(text), protocol.Vacant):
                        guest.node, guest.given_up = None, False
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._guests.remove(guest)
                self._changed.notify_all()

    def _take_back(self, guest: _Guest, node: str) -> None:
        """Its agent goes on, unless the job has let that node go, or has another by its name."""
        taken, guest.node = any(other.node == node for other in self._guests), node
        self._inherited.discard(node)
        if node in self._held and not taken:
            self._acquired[node] = guest.arrival.machine
        else:
            self._turn_away(guest)
            self._unseat(guest)

    def _refusal(self, arrival: protocol.Arrival) -> protocol.Farewell | None:
        where = self._plan.endpoint
        problems = [
            f"This node has {name} {arrival.terms.get(name)}, and the one at {where} has {value}. "
            "Give every node the same."
            for name, value in self._terms.items()
            if arrival.terms.get(name) != value
        ]
        taken = {guest.arrival.node_rank for guest in self._guests} - {None}
        if arrival.node_rank in taken and not self._acquired:
            problems.append(f"Another node has --node-rank {arrival.node_rank}. Give each its own.")
        if arrival.is_host and self._has_host and not self._is_successor:
            problems.append(
                f"Another node is the host at {where}. Give another port, or give each node a "
                "--node-rank of its own."
            )
        return protocol.Farewell(code=2, reason=problems[0]) if problems else None

    @property
    def _has_host(self) -> bool:
        return any(guest.arrival.is_host for guest in self._guests)

    def acquire(self, nodes: Sequence[str], dial: Dial) -> list[Launch]:
        assert self._run
        news: list[Launch] = []
        with self._changed:
            for node in [node for node in nodes if not (node in self._acquired or self._closed)]:
                if guest := self._next_guest():
                    guest.node, guest.answer_by = node, time.monotonic() + _ANSWER_SECONDS
                    machine = self._acquired[node] = guest.arrival.machine
                    self._held.add(node)
                    folder = str(self._run.folder.nodes) if self._meeting.one_machine else None
                    guest.tell(protocol.Seat(node=node, dial=dial, folder=folder))
                    # A machine's history is about one node, and here they all share a machine.
                    known = "" if folder else machine
                    news.append(ev.NodeLaunched(node=node, machine=known, detail=self._who(guest)))
                else:
                    news.append(ev.NodeDelayed(node=node, reason=self._shortage()))
        return news

    def _who(self, guest: _Guest) -> str:
        rank = guest.arrival.node_rank
        return "by `regrow launch`" + ("" if rank is None else f" --node-rank {rank}")

    def _next_guest(self) -> _Guest | None:
        """The first nodes get their ranks in the order in which they are seated."""
        if not (self._acquired or self._can_begin()):
            return None
        free = [guest for guest in self._guests if not guest.node]
        return min(free, key=lambda g: (not g.arrival.is_host, g.arrival.node_rank), default=None)

    def _can_begin(self) -> bool:
        plan, now = self._plan, time.monotonic()
        if not (self._has_host or self._is_successor) or self.present < plan.least:
            return False
        ranked = sum((guest.arrival.node_rank or 0) < plan.most for guest in self._guests)
        self._last_call = self._last_call or now + plan.last_call_seconds
        return ranked >= plan.most or now > self._last_call

    def _shortage(self) -> str:
        plan = self._plan
        if not plan.endpoint.port:
            return "its launcher is not ready"
        some = f"{self.present} of {count(plan.most, 'node')}"
        return f"`regrow launch` runs on {some}, and others can join at {plan.endpoint}"

    def running(self) -> set[str]:
        with self._changed:
            seated = {guest.node for guest in self._guests if guest.node and guest.counts}
            return seated | (self._inherited if time.monotonic() < self._inherited_until else set())

    def why_gone(self, node: str) -> str:
        return f"see the output of `regrow launch` on {self._acquired.get(node)}"

    def survey(self) -> Survey:
        return Survey()

    def reboot(self, node: str) -> bool:
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        """There may be no other machine, so one that is not shown to be bad is checked again."""
        with self._changed:
            for guest in [guest for guest in self._guests if guest.node in nodes]:
                self._turn_away(guest)
        self.release(nodes)

    def _turn_away(self, guest: _Guest) -> None:
        if (grievance := self._grievances(str(guest.node))) and grievance.proven:
            guest.given_up = True
            dismiss(guest.link, 1, f"this node is out of the job, as it {grievance.reason}")

    def release(self, nodes: Sequence[str]) -> None:
        with self._changed:
            self._held -= set(nodes)
            self._inherited -= set(nodes)
            for guest in [guest for guest in self._guests if guest.node in nodes]:
                self._unseat(guest)

    def _unseat(self, guest: _Guest) -> None:
        if not guest.given_up:
            guest.given_up = True
            guest.tell(protocol.Unseat())

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.release(list(self._held))
            self._changed.wait_for(
                lambda: not any(guest.node for guest in self._guests), _PARTING_SECONDS
            )

    def dismiss_all(self, farewell: protocol.Farewell) -> None:
        """Nodes that are still on their way get a moment to hear it, or they would wait long."""
        expected = self._plan.most if self._plan.endpoint.port and not self._acquired else 0
        with self._changed:
            self._farewell = farewell
            for guest in self._guests:
                guest.tell(self._farewell)
            self._changed.wait_for(
                lambda: not self._guests and self._arrivals >= expected, _PARTING_SECONDS
            )
