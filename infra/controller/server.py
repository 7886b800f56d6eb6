"""The TLS WebSocket server that agents connect to. It carries messages and decides nothing."""

import asyncio
import contextlib
import gc
import hmac
import itertools
import logging
import resource
import socket
import threading
import time
from asyncio import sslproto
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urlsplit

from pydantic import ValidationError
from websockets.asyncio.server import Server, ServerConnection, broadcast, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from regrow.core.protocol import messages as msg
from regrow.infra.state.identity import LeaderRecord, new_identity

# A tick visits every node, so with many nodes it comes less often.
_TICK_SECONDS, _SLOW_TICK_SECONDS, _MANY_LINKS = 0.1, 0.25, 256
# A tick this late means that the controller was held up, and says nothing about the nodes.
_OWN_PAUSE_SECONDS = 0.2
_HELLO_SECONDS = 30.0
_MAX_OPEN_FILES = 2**14
_TLS_BUFFER_BYTES = 2**15
_OBJECTS_PER_LINK = 100
# An agent takes up to this long to find a new controller, which does not count as silence.
_RECONNECT_SECONDS = 2.0

_LOG = logging.getLogger(__name__)
# Silenced, or a port scan or a wrong certificate would print a traceback on the user's terminal,
# and debug output would show the token and the secrets.
_WEBSOCKET_LOG = logging.getLogger("regrow.links")
_WEBSOCKET_LOG.addHandler(logging.NullHandler())
_WEBSOCKET_LOG.propagate = False  # Prefect's logging set-up would undo `disabled`


class NodeGone(Exception):
    """The node's connection closed before its reply came."""


class AgentListener(Protocol):
    """What the server calls, in its own thread. `MessageHandler` implements it."""

    def on_hello(self, hello: msg.Hello) -> msg.Welcome | None: ...

    def on_message(self, node: str, message: msg.NodeMessage) -> None: ...

    def on_dropped(self, node: str, why: str) -> None:
        """A node's connection has closed."""

    def on_superseded(self) -> None:
        """An agent knows of a newer controller."""

    def on_tick(self, silences: Mapping[str, float], unheard: Mapping[str, float]) -> None:
        """Take the seconds since each node's last sign of life, and since its own last message."""


@dataclass
class _Link:
    connection: ServerConnection | None  # None until a previous controller's node reconnects
    last_heard: float
    last_step_seen: float = 0.0
    outbox: deque[str] = field(default_factory=deque)
    sender: asyncio.Task[None] | None = None
    waiting: dict[int, Future[msg.Reply]] = field(default_factory=dict)


def _allow_many_links() -> None:
    """Raise the usual limit of 1,024 open files, and shrink asyncio's TLS buffers of 256 KiB."""
    sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _MAX_OPEN_FILES if hard < 0 else min(hard, _MAX_OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _collect_less_often(links: int) -> None:
    """Keep a command to every node from causing garbage collections over every rank's report."""
    if links > _MANY_LINKS:
        gc.set_threshold(max(gc.get_threshold()[0], links * _OBJECTS_PER_LINK))


class ControllerServer:
    """Holds a connection to each agent, and tells its listener when one closes or falls silent."""

    def __init__(
        self, listener: AgentListener, epoch: int, term: int, host: str, leader: LeaderRecord | None
    ) -> None:
        self.identity = leader.identity if leader else new_identity()
        self._listener = listener
        self._epoch, self._term = epoch, term
        self._links: dict[str, _Link] = {}
        self._calls: deque[tuple[str, msg.Command, Future[msg.Reply]]] = deque()
        self._is_woken = False
        self._ids = itertools.count(
            time.time_ns()
        )  # a reply to a previous controller must match no call
        port = urlsplit(leader.url).port or 0 if leader else 0
        _allow_many_links()
        self._loop = asyncio.new_event_loop()
        try:
            self._server = self._loop.run_until_complete(self._listen(host, port))
        except OSError:  # the previous controller still has the port
            self._server = self._loop.run_until_complete(self._listen(host, 0))
        self.url = f"wss://{host}:{next(iter(self._server.sockets)).getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def start(self, expected: Iterable[str]) -> None:
        """Start serving. Commands for the `expected` nodes are queued, and their silence counts."""
        self._links = {
            node: _Link(None, time.monotonic() + _RECONNECT_SECONDS) for node in expected
        }
        self._thread.start()
        self._ticker = asyncio.run_coroutine_threadsafe(self._tick(), self._loop)

    def call(self, node: str, command: msg.Command) -> Future[msg.Reply]:
        """Send a command to a node, and return its future reply.

        Commands arrive in the order sent.
        """
        reply: Future[msg.Reply] = Future()
        self._calls.append((node, command, reply))
        try:
            # Waking the loop hands it the GIL, which a thousand calls would otherwise do one by
            # one.
            if not self._is_woken:
                self._is_woken = True
                self._loop.call_soon_threadsafe(self._enqueue_calls)
        except RuntimeError:  # closed
            self._enqueue_calls()
        return reply

    def _enqueue_calls(self) -> None:
        self._is_woken = False
        with contextlib.suppress(IndexError):
            while True:
                self._enqueue(*self._calls.popleft())

    def drop(self, node: str, last_command: msg.Command | None = None) -> None:
        """Disconnect a node without telling the listener.

        If stalled, it reads `last_command` on waking.
        """
        if threading.current_thread() is not self._thread:
            with contextlib.suppress(RuntimeError):  # closed
                self._loop.call_soon_threadsafe(self.drop, node, last_command)
        elif link := self._links.pop(node, None):
            if link.connection and last_command:
                broadcast([link.connection], self._as_call(last_command).model_dump_json())
            if link.connection:
                link.connection.transport.abort()
            for reply in link.waiting.values():
                reply.set_exception(NodeGone(node))

    def mark_alive(self, nodes: Iterable[str]) -> None:
        """Count this moment as a sign of life from these nodes. Call it in the server's thread."""
        now = time.monotonic()
        for node in nodes:
            if link := self._links.get(node):
                link.last_step_seen = now

    def close(self) -> None:
        """Close every connection, and fail the calls that still wait for a reply."""

        async def shut() -> None:
            for node in list(self._links):
                self.drop(node)
            self._server.close(close_connections=False)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._server.wait_closed(), 1)

        self._ticker.cancel()
        asyncio.run_coroutine_threadsafe(shut(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._enqueue_calls()

    async def _listen(self, host: str, port: int) -> Server:
        return await serve(
            self._serve_agent,
            host,
            port,
            ssl=self.identity.context(),
            process_request=self._authenticate,
            compression=None,
            ping_interval=None,
            max_size=msg.MAX_MESSAGE_BYTES,
            logger=_WEBSOCKET_LOG,
            backlog=socket.SOMAXCONN,
        )

    def _authenticate(self, connection: ServerConnection, request: Request) -> Response | None:
        shown = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if hmac.compare_digest(shown, f"Bearer {self.identity.token}".encode()):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, "This is not the job's token.\n")

    async def _serve_agent(self, connection: ServerConnection) -> None:
        """Serve one agent until its connection closes, the first sign of a killed node."""
        hello = msg.Hello.model_validate_json(
            await asyncio.wait_for(connection.recv(), _HELLO_SECONDS)
        )
        _LOG.debug("%s connects, in epoch %d and term %d", hello.node, hello.run_epoch, hello.term)
        if hello.run_epoch == self._epoch and hello.term > self._term:
            self._listener.on_superseded()
        if hello.run_epoch != self._epoch or not (welcome := self._listener.on_hello(hello)):
            _LOG.debug("%s is refused", hello.node)
            return
        node, why = hello.node, "dropped its link"
        link = self._links.setdefault(node, _Link(None, 0.0))
        link.connection, link.last_heard = connection, time.monotonic()
        _collect_less_often(len(self._links))
        self._enqueue(node, welcome, Future())
        link.outbox.rotate()  # it goes before the commands that were queued
        try:
            async for text in connection:
                if self._links.get(node) is link:
                    self._receive(node, link, msg.FROM_NODE.validate_json(text))
        except ValidationError:
            why = "sent a message that is not understood"
        except ConnectionClosed:
            pass
        finally:
            if link.sender:
                link.sender.cancel()
            if self._links.get(node) is link:
                _LOG.debug("%s %s", node, why)
                # First, so that whoever wakes to a failed call finds the node already lost.
                self._listener.on_dropped(node, why)
                self.drop(node)

    def _receive(self, node: str, link: _Link, message: msg.NodeMessage) -> None:
        link.last_heard = time.monotonic()
        if not isinstance(message, msg.Heartbeat):
            _LOG.debug("received %s from %s", type(message).__name__, node)
        if not isinstance(message, msg.Reply):
            self._listener.on_message(node, message)
        elif reply := link.waiting.pop(message.id, None):
            reply.set_result(message)

    def _enqueue(self, node: str, command: msg.Command, reply: Future[msg.Reply]) -> None:
        if not (link := self._links.get(node)):
            reply.set_exception(NodeGone(node))
            return
        _LOG.debug("sending %s to %s", type(command).__name__, node)
        call = self._as_call(command)
        if msg.wants_reply(command):
            link.waiting[call.id] = reply
        else:
            reply.set_result(msg.Reply(id=call.id))
        link.outbox.append(call.model_dump_json())
        if link.connection and (not link.sender or link.sender.done()):
            link.sender = asyncio.create_task(self._send(link.connection, link.outbox))

    def _as_call(self, command: msg.Command) -> msg.Call:
        return msg.Call(id=next(self._ids), run_epoch=self._epoch, term=self._term, command=command)

    async def _send(self, connection: ServerConnection, outbox: deque[str]) -> None:
        with contextlib.suppress(ConnectionClosed):
            while outbox:
                await connection.send(outbox.popleft())

    async def _tick(self) -> None:
        """Keep telling the listener how long each node has been silent."""
        while True:
            before = time.monotonic()
            tick = _SLOW_TICK_SECONDS if len(self._links) > _MANY_LINKS else _TICK_SECONDS
            await asyncio.sleep(tick)
            now = time.monotonic()
            pause = now - before if now - before > tick + _OWN_PAUSE_SECONDS else 0.0
            for link in self._links.values() if pause else ():
                # For a node that is expected to reconnect, `last_heard` lies in the future.
                link.last_heard = max(link.last_heard, min(link.last_heard + pause, now))
                link.last_step_seen = min(link.last_step_seen + pause, now)
            unheard = {node: now - link.last_heard for node, link in self._links.items()}
            silences = {
                n: min(unheard[n], now - one.last_step_seen) for n, one in self._links.items()
            }
            self._listener.on_tick(silences, unheard)
