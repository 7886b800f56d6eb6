"""The server that agents dial. It carries messages and decides nothing."""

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

from regrow.core import messages as msg
from regrow.infra.identity import Post, new_identity

# A tick looks at every node, so with many it comes less often.
_TICK_SECONDS, _SLOW_TICK_SECONDS, _MANY_LINKS = 0.1, 0.25, 256
# A tick this late means that the controller was held up, and says nothing about the nodes.
_OWN_PAUSE_SECONDS = 0.2
_HELLO_SECONDS = 30.0
_MOST_FILES = 2**14
_TLS_BUFFER_BYTES = 2**15
_OBJECTS_PER_LINK = 100
# An agent takes up to this long to notice a successor, which is no silence of its own.
_REDIAL_SECONDS = 2.0

# A port scan or a wrong certificate would otherwise print a traceback on the user's terminal.
_LOG = logging.getLogger("regrow.links")
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class NodeGone(Exception):
    """The link closed before the reply came."""


class Listener(Protocol):
    """Called in the coordinator's thread."""

    def on_hello(self, hello: msg.Hello) -> msg.Welcome | None: ...

    def on_message(self, node: str, message: msg.NodeMessage) -> None: ...

    def on_dropped(self, node: str, why: str) -> None: ...

    def on_superseded(self) -> None:
        """An agent knows of a later controller."""

    def on_tick(self, silences: Mapping[str, float], unheard: Mapping[str, float]) -> None:
        """Seconds since each node's last sign of life, and since its own last word."""


@dataclass
class _Link:
    connection: ServerConnection | None  # None while a predecessor's node is expected
    last_heard: float
    last_vouched: float = 0.0
    outbox: deque[str] = field(default_factory=deque)
    sender: asyncio.Task[None] | None = None
    waiting: dict[int, Future[msg.Reply]] = field(default_factory=dict)


def _allow_many_links() -> None:
    """The usual limit is 1,024 open files, and asyncio gives each TLS link a buffer of 256 KiB."""
    sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _MOST_FILES if hard < 0 else min(hard, _MOST_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _collect_less_often(links: int) -> None:
    """An order to every node would set off collections, each through every rank's vitals."""
    if links > _MANY_LINKS:
        gc.set_threshold(max(gc.get_threshold()[0], links * _OBJECTS_PER_LINK))


class Coordinator:
    def __init__(
        self, listener: Listener, epoch: int, term: int, host: str, post: Post | None
    ) -> None:
        self.identity = post.identity if post else new_identity()
        self._listener = listener
        self._epoch, self._term = epoch, term
        self._links: dict[str, _Link] = {}
        self._calls: deque[tuple[str, msg.Order, Future[msg.Reply]]] = deque()
        self._is_woken = False
        self._ids = itertools.count(time.time_ns())  # a reply to a predecessor must fit no call
        port = urlsplit(post.url).port or 0 if post else 0
        _allow_many_links()
        self._loop = asyncio.new_event_loop()
        try:
            self._server = self._loop.run_until_complete(self._listen(host, port))
        except OSError:  # the predecessor still has the port
            self._server = self._loop.run_until_complete(self._listen(host, 0))
        self.url = f"wss://{host}:{next(iter(self._server.sockets)).getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def start(self, expected: Iterable[str]) -> None:
        """Orders for the `expected` nodes wait for them, and their silence counts."""
        self._links = {node: _Link(None, time.monotonic() + _REDIAL_SECONDS) for node in expected}
        self._thread.start()
        self._ticker = asyncio.run_coroutine_threadsafe(self._tick(), self._loop)

    def call(self, node: str, order: msg.Order) -> Future[msg.Reply]:
        """Orders reach a node in the order of these calls."""
        reply: Future[msg.Reply] = Future()
        self._calls.append((node, order, reply))
        try:
            # Waking the loop hands it the interpreter, which a thousand calls would do in turns.
            if not self._is_woken:
                self._is_woken = True
                self._loop.call_soon_threadsafe(self._post_calls)
        except RuntimeError:  # closed
            self._post_calls()
        return reply

    def _post_calls(self) -> None:
        self._is_woken = False
        with contextlib.suppress(IndexError):
            while True:
                self._post(*self._calls.popleft())

    def drop(self, node: str, last_order: msg.Order | None = None) -> None:
        """The listener is not told. A node that has stalled reads `last_order` as it wakes."""
        if threading.current_thread() is not self._thread:
            with contextlib.suppress(RuntimeError):  # closed
                self._loop.call_soon_threadsafe(self.drop, node, last_order)
        elif link := self._links.pop(node, None):
            if link.connection and last_order:
                broadcast([link.connection], self._numbered(last_order).model_dump_json())
            if link.connection:
                link.connection.transport.abort()
            for reply in link.waiting.values():
                reply.set_exception(NodeGone(node))

    def vouch_for(self, nodes: Iterable[str]) -> None:
        """For the coordinator's thread."""
        now = time.monotonic()
        for node in nodes:
            if link := self._links.get(node):
                link.last_vouched = now

    def close(self) -> None:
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
        self._post_calls()

    async def _listen(self, host: str, port: int) -> Server:
        return await serve(
            self._converse,
            host,
            port,
            ssl=self.identity.context(),
            process_request=self._authenticate,
            compression=None,
            ping_interval=None,
            max_size=msg.MAX_MESSAGE_BYTES,
            logger=_LOG,
            backlog=socket.SOMAXCONN,
        )

    def _authenticate(self, connection: ServerConnection, request: Request) -> Response | None:
        shown = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if hmac.compare_digest(shown, f"Bearer {self.identity.token}".encode()):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, "This is not the job's token.\n")

    async def _converse(self, connection: ServerConnection) -> None:
        hello = msg.Hello.model_validate_json(
            await asyncio.wait_for(connection.recv(), _HELLO_SECONDS)
        )
        if hello.epoch == self._epoch and hello.term > self._term:
            self._listener.on_superseded()
        if hello.epoch != self._epoch or not (welcome := self._listener.on_hello(hello)):
            return
        node, why = hello.node, "dropped its link"
        link = self._links.setdefault(node, _Link(None, 0.0))
        link.connection, link.last_heard = connection, time.monotonic()
        _collect_less_often(len(self._links))
        self._post(node, welcome, Future())
        link.outbox.rotate()  # it goes before the orders that have waited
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
                # First, so that whoever wakes to a failed call finds the node already lost.
                self._listener.on_dropped(node, why)
                self.drop(node)

    def _receive(self, node: str, link: _Link, message: msg.NodeMessage) -> None:
        link.last_heard = time.monotonic()
        if not isinstance(message, msg.Reply):
            self._listener.on_message(node, message)
        elif reply := link.waiting.pop(message.id, None):
            reply.set_result(message)

    def _post(self, node: str, order: msg.Order, reply: Future[msg.Reply]) -> None:
        if not (link := self._links.get(node)):
            reply.set_exception(NodeGone(node))
            return
        call = self._numbered(order)
        if msg.wants_reply(order):
            link.waiting[call.id] = reply
        else:
            reply.set_result(msg.Reply(id=call.id))
        link.outbox.append(call.model_dump_json())
        if link.connection and (not link.sender or link.sender.done()):
            link.sender = asyncio.create_task(self._send(link.connection, link.outbox))

    def _numbered(self, order: msg.Order) -> msg.Call:
        return msg.Call(id=next(self._ids), epoch=self._epoch, term=self._term, order=order)

    async def _send(self, connection: ServerConnection, outbox: deque[str]) -> None:
        with contextlib.suppress(ConnectionClosed):
            while outbox:
                await connection.send(outbox.popleft())

    async def _tick(self) -> None:
        while True:
            before = time.monotonic()
            tick = _SLOW_TICK_SECONDS if len(self._links) > _MANY_LINKS else _TICK_SECONDS
            await asyncio.sleep(tick)
            now = time.monotonic()
            pause = now - before if now - before > tick + _OWN_PAUSE_SECONDS else 0.0
            for link in self._links.values() if pause else ():
                # That of a node which is expected lies ahead.
                link.last_heard = max(link.last_heard, min(link.last_heard + pause, now))
                link.last_vouched = min(link.last_vouched + pause, now)
            unheard = {node: now - link.last_heard for node, link in self._links.items()}
            silences = {
                n: min(unheard[n], now - one.last_vouched) for n, one in self._links.items()
            }
            self._listener.on_tick(silences, unheard)
