"""Connections, and the controller's end of them. As over TCP, messages arrive in order."""

import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from greenlet import getcurrent

from regrow.core.protocol import messages as msg
from regrow.infra.controller.server import NodeGone
from regrow.infra.state.identity import ControllerIdentity
from simulation.clock import TICK, Condition

_IDENTITY = ControllerIdentity(certificate="", key="", token="")
_RECONNECT_SECONDS = 2.0


class Connection:
    def __init__(self, agent, links):
        self.agent, self.links, self._world = agent, links, agent.world
        self.ends_at, self._arrivals = math.inf, {agent: 0.0, links: 0.0}

    def send(self, to, message):
        clock = self._world.clock
        late = clock.now + clock.random.random() * self.agent.latency
        self._arrivals[to] = arrival = max(self._arrivals[to], late)
        if self.ends_at == math.inf:
            clock.at(arrival, self._arrive, to, message)

    def _arrive(self, to, message):
        if self._world.clock.now < self.ends_at:
            to.receive(self, message)
        else:
            self._world.fired["lost command" if to is self.agent else "lost report"] += 1

    def close(self):
        """Some of what is on its way still arrives."""
        if self.ends_at == math.inf:
            clock = self._world.clock
            self.ends_at = clock.now + clock.random.random() * 0.05
            for end in self._arrivals:
                clock.at(self.ends_at, end.receive, self, None)


@dataclass
class _Link:
    connection: Connection | None
    unheard: float = 0.0
    unvouched: float = math.inf
    outbox: list = field(default_factory=list)
    waiting: dict = field(default_factory=dict)


class SimulatedServer:
    """Stands in for the controller's server and its thread. Heartbeats are only counted."""

    identity = _IDENTITY

    def __init__(self, listener, epoch, term, _host, previous_leader):
        self._process = getcurrent().process
        self._world = world = self._process.world
        self._listener, self._epoch, self._term = listener, epoch, term
        self._links, self._inbox, self._news = {}, deque(), Condition()
        moved = (
            not previous_leader or previous_leader.url in world.listening or self._process.elsewhere
        )
        self.url = f"wss://controller-{next(world.numbers)}" if moved else previous_leader.url
        self._process.links = world.listening[self.url] = self
        self.connections, self._thread = [], None

    def start(self, expected):
        self._links = {node: _Link(None, -_RECONNECT_SECONDS) for node in expected}
        self._thread = self._process.spawn(self._serve)

    @property
    def is_awaiting(self):
        return not all(link.connection for link in self._links.values())

    def call(self, node, command):
        self._process.fault_point("before a command")
        self._soon(self._send_call, node, command, reply := Future())
        return reply

    def drop(self, node, last_command=None):
        if getcurrent() is not self._thread:
            self._soon(self.drop, node, last_command)
        elif link := self._links.pop(node, None):
            if link.connection and last_command:
                call = msg.Call(id=0, run_epoch=self._epoch, term=self._term, command=last_command)
                link.connection.send(link.connection.agent, call)
            if link.connection:
                link.connection.close()
            for reply in link.waiting.values():
                reply.set_exception(NodeGone(node))

    def mark_alive(self, nodes):
        for node in self._links.keys() & nodes:
            self._links[node].unvouched = 0.0

    def close(self):
        if self._world.listening.get(self.url) is self:
            del self._world.listening[self.url]
        for connection in self.connections:
            connection.close()

    def receive(self, connection, message):
        self._soon(
            self._greet if isinstance(message, msg.Hello) else self._hear, connection, message
        )

    def _soon(self, *work):
        self._inbox.append(work)
        self._news.notify_all()

    def _serve(self):
        clock, next_tick = self._world.clock, 0.0
        while self._world.listening.get(self.url) is self:
            while self._inbox:
                work, *args = self._inbox.popleft()
                work(*args)
            if clock.now >= next_tick:
                next_tick = (clock.now // TICK + 1) * TICK
                self._tick()
            if not self._inbox:
                self._news.wait(0)

    def _tick(self):
        for link in self._links.values():
            beats = link.connection and link.connection.agent.beats_on(link.connection)
            link.unheard = 0.0 if beats else link.unheard + TICK
            link.unvouched += TICK
        unheard = {node: link.unheard for node, link in self._links.items()}
        silences = {node: min(one.unheard, one.unvouched) for node, one in self._links.items()}
        self._listener.on_tick(silences, unheard)

    def _greet(self, connection, hello):
        if hello.run_epoch == self._epoch and hello.term > self._term:
            self._listener.on_superseded()
        if hello.run_epoch != self._epoch or not (welcome := self._listener.on_hello(hello)):
            connection.close()
            return
        link = self._links.setdefault(hello.node, _Link(None))
        link.connection, link.unheard = connection, 0.0
        self._send_call(hello.node, welcome, Future())
        for call in link.outbox:
            connection.send(connection.agent, call)
        link.outbox.clear()

    def _hear(self, connection, message):
        link = self._links.get(node := connection.agent.node)
        if not link or link.connection is not connection:
            return
        if message is None:
            self._listener.on_dropped(node, "dropped its link")
            self.drop(node)
        elif not isinstance(message, msg.Reply):
            self._listener.on_message(node, message)
        elif reply := link.waiting.pop(message.id, None):
            reply.set_result(message)

    def _send_call(self, node, command, reply):
        if not (link := self._links.get(node)):
            reply.set_exception(NodeGone(node))
            return
        number = next(self._world.numbers)
        call = msg.Call(id=number, run_epoch=self._epoch, term=self._term, command=command)
        link.waiting[number] = reply
        if link.connection:
            link.connection.send(link.connection.agent, call)
        else:
            link.outbox.append(call)
