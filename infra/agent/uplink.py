"""The agent's link to the controller. Sending never blocks, whatever state the link is in."""

import asyncio
import contextlib
import os
import socket
import time
import uuid
from collections import deque
from collections.abc import Callable

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from regrow.core import events as ev
from regrow.core import messages as msg
from regrow.core.logbook import Logbook
from regrow.core.text import Redactor
from regrow.infra import network
from regrow.infra.agent import post
from regrow.infra.agent.output import Outlet
from regrow.infra.agent.settings import Dial, Settings

_REDIAL_SECONDS = 0.5
_OPEN_SECONDS = 10.0
_POST_SECONDS = 1.0
# Beyond this backlog, output waits in the spool and progress reports are skipped.
_MAX_BACKLOG = 500
_TEXT_FIELDS = ("error", "traceback", "reason", "evidence")


def dial(to: Dial) -> connect:
    return connect(
        to.url,
        ssl=network.pinned_to(to.certificate),
        additional_headers={"Authorization": f"Bearer {to.token}"},
        proxy=None,
        open_timeout=_OPEN_SECONDS,
        compression=None,
        ping_interval=None,
        max_size=msg.MAX_MESSAGE_BYTES,
    )


def _is_soon_outdated(message: msg.NodeMessage) -> bool:
    return isinstance(message, msg.Progress | msg.Vitals | msg.StepsSeen)


class Uplink:
    def __init__(self, settings: Settings, on_call: Callable[[msg.Call], None]) -> None:
        self.redact = Redactor()
        self.outlet = Outlet(self._send_output, lambda: self.connected)
        self.heartbeat_seconds = 0.5
        self.orphan_seconds = 60.0  # until a controller has said otherwise
        self.connected = False
        self.beacon: msg.Address | None = None
        self.vault: msg.Vault | None = None
        self.trouble = ""  # why the last attempt to dial failed
        self._life = uuid.uuid4().hex
        self._settings = settings
        self._dial, self._term = settings.dial, 0
        self._connection: ClientConnection | None = None
        self._attempt: asyncio.Timeout | None = None
        self._logbook = Logbook(settings.node)
        self._on_call = on_call
        self._backlog: deque[str] = deque()
        self._pending = asyncio.Event()

    def send(self, message: msg.NodeMessage) -> None:
        if isinstance(message, msg.Output):
            self.outlet.add([(rank, self.redact(line)) for rank, line in message.lines])
            return
        if isinstance(message, ev.Event):
            texts = {k: self.redact(v) for k, v in message if k in _TEXT_FIELDS}
            message = message.model_copy(update=texts)
        message = self._logbook.note(message, time.monotonic())
        if self._is_keeping_up or (self.connected and not _is_soon_outdated(message)):
            self._queue(message)

    @property
    def _is_keeping_up(self) -> bool:
        return self.connected and len(self._backlog) < _MAX_BACKLOG

    def _send_output(self, output: msg.Output) -> bool:
        if sent := self._is_keeping_up:
            self._queue(output)
        return sent

    def _queue(self, message: msg.NodeMessage) -> None:
        self._backlog.append(message.model_dump_json())
        self._pending.set()

    async def follow_post(self) -> None:
        """A successor may have another address, and a controller that hangs drops no link."""
        while self._dial.post:
            await asyncio.sleep(_POST_SECONDS)
            found = await asyncio.to_thread(post.read, self._dial)
            if found and found.term > self._term:
                # A link that has yet to be welcomed at that address is to the successor itself.
                is_old = self.connected or found.url != self._dial.url
                self._dial = self._dial.model_copy(update={"url": found.url})
                self._term = found.term
                if self._connection and is_old:
                    self._connection.transport.abort()
                if self._attempt and is_old and not self.connected:
                    self._attempt.reschedule(0)  # its old machine may never answer

    async def keep_linked(self) -> None:
        """Returns when there has been no controller for `orphan_seconds`."""
        alone_since = time.monotonic()
        while time.monotonic() < alone_since + self.orphan_seconds:
            try:
                async with asyncio.timeout(None) as self._attempt, dial(self._dial) as connection:
                    await self._converse(connection)
            except (OSError, WebSocketException) as error:
                self.trouble = str(error) or type(error).__name__
            finally:
                self._attempt = None
            if self.connected:
                self.connected, alone_since = False, time.monotonic()
                self._backlog.clear()
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _converse(self, connection: ClientConnection) -> None:
        node, epoch = self._settings.node, self._settings.dial.epoch
        hello = msg.Hello(
            node=node,
            host=socket.gethostname(),
            pid=os.getpid(),
            epoch=epoch,
            term=self._term,
            life=self._life,
            reports=self._logbook.count,
            beacon=self.beacon,
            vault=self.vault,
        )
        self._connection = connection
        await connection.send(hello.model_dump_json())
        sender = asyncio.create_task(self._drain(connection))
        try:
            async for text in connection:
                call = msg.Call.model_validate_json(text)
                if (call.epoch, call.term) < (epoch, self._term):
                    return
                self.connected, self._term = True, call.term
                if isinstance(call.order, msg.Welcome) and call.order.heard is not None:
                    for missed in self._logbook.since(call.order.heard, time.monotonic()):
                        self._queue(missed)
                self._on_call(call)
        finally:
            sender.cancel()

    async def _drain(self, connection: ClientConnection) -> None:
        with contextlib.suppress(WebSocketException):
            while True:
                while self._backlog:
                    await connection.send(self._backlog.popleft())
                self._pending.clear()
                try:
                    async with asyncio.timeout(self.heartbeat_seconds):
                        await self._pending.wait()
                except TimeoutError:
                    self.send(msg.Heartbeat())
