"""The agent's connection to the controller."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from regrow.core.common.text import Redactor
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.protocol.report_log import ReportLog
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.link import leader_record
from regrow.infra.agent.link.output import OutputSender
from regrow.infra.system import network

_RECONNECT_SECONDS = 0.5
_OPEN_SECONDS = 10.0
_LEADER_POLL_SECONDS = 1.0
# Beyond this backlog, output waits in the spool and progress reports are skipped.
_MAX_BACKLOG = 500
_TEXT_FIELDS = ("error", "traceback", "reason", "evidence")
_LOG = logging.getLogger(__name__)


def open_connection(to: ControllerEndpoint) -> connect:
    """Open a WebSocket to the controller, trusting only its certificate."""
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
    return isinstance(message, msg.StepProgress | msg.Vitals | msg.StepsSeen)


class ControllerClient:
    """Receives commands, sends reports and heartbeats, and reconnects, also to a new controller."""

    def __init__(self, settings: AgentSettings, on_call: Callable[[msg.Call], None]) -> None:
        self.redact = Redactor()
        self.output = OutputSender(self._send_output, lambda: self.connected)
        self.heartbeat_seconds = 0.5
        self.orphan_seconds = 60.0  # until a controller has said otherwise
        self.connected = False
        self.reachability_address: msg.Address | None = None
        self.snapshot_address: msg.SnapshotAddress | None = None
        self.last_error = ""  # why the last attempt to connect failed
        self._agent_id = uuid.uuid4().hex
        self._settings = settings
        self._controller, self._term = settings.controller, 0
        self._connection: ClientConnection | None = None
        self._attempt: asyncio.Timeout | None = None
        self._sent_reports = ReportLog(settings.node)
        self._on_call = on_call
        self._backlog: deque[str] = deque()
        self._pending = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def send(self, message: msg.NodeMessage) -> None:
        """Redact and queue a message. This never blocks, whatever the state of the connection."""
        if isinstance(message, msg.Output):
            self.output.add([(rank, self.redact(line)) for rank, line in message.lines])
            return
        if isinstance(message, ev.Event):
            texts = {k: self.redact(v) for k, v in message if k in _TEXT_FIELDS}
            message = message.model_copy(update=texts)
        message = self._sent_reports.add(message, time.monotonic())
        if self._is_keeping_up or (self.connected and not _is_soon_outdated(message)):
            self._queue(message)

    def write_log(self, text: str, level: int) -> None:
        """Send one of the agent's log records to the controller. Any thread may call this."""
        if level >= logging.WARNING or not self.connected:
            print(text, file=sys.stderr)  # to the node's own log
        if self.connected and not self._loop.is_closed():
            output = msg.Output(lines=[(None, line) for line in text.splitlines()])
            self._loop.call_soon_threadsafe(self.send, output)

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

    async def follow_leader(self) -> None:
        """Watch the leader record, and switch to a controller that has taken the job over.

        It may have another address, and a controller that hangs does not close its connections.
        """
        while self._controller.post:
            await asyncio.sleep(_LEADER_POLL_SECONDS)
            leader = await asyncio.to_thread(leader_record.read, self._controller)
            if leader and leader.term > self._term:
                # A connection to that address that awaits its welcome is already to the new one.
                is_old = self.connected or leader.url != self._controller.url
                self._controller = self._controller.model_copy(update={"url": leader.url})
                self._term = leader.term
                _LOG.info("The controller of term %d is at %s", leader.term, leader.url)
                if self._connection and is_old:
                    self._connection.transport.abort()
                if self._attempt and is_old and not self.connected:
                    self._attempt.reschedule(0)  # its old machine may never answer

    async def stay_connected(self) -> None:
        """Connect and reconnect, until there has been no controller for `orphan_seconds`."""
        disconnected_since = time.monotonic()
        while time.monotonic() < disconnected_since + self.orphan_seconds:
            try:
                async with (
                    asyncio.timeout(None) as self._attempt,
                    open_connection(self._controller) as connection,
                ):
                    await self._serve_connection(connection)
            except (OSError, WebSocketException) as error:
                self.last_error = str(error) or type(error).__name__
                _LOG.debug("No connection to %s: %s", self._controller.url, self.last_error)
            finally:
                self._attempt = None
            if self.connected:
                self.connected, disconnected_since = False, time.monotonic()
                self._backlog.clear()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _serve_connection(self, connection: ClientConnection) -> None:
        node, epoch = self._settings.node, self._settings.controller.epoch
        hello = msg.Hello(
            node=node,
            host=socket.gethostname(),
            pid=os.getpid(),
            run_epoch=epoch,
            term=self._term,
            incarnation=self._agent_id,
            reports=self._sent_reports.count,
            reachability_address=self.reachability_address,
            snapshot_address=self.snapshot_address,
        )
        self._connection = connection
        await connection.send(hello.model_dump_json())
        sender = asyncio.create_task(self._send_backlog(connection))
        try:
            async for text in connection:
                call = msg.Call.model_validate_json(text)
                if (call.run_epoch, call.term) < (epoch, self._term):
                    return
                self.connected, self._term = True, call.term
                if isinstance(call.command, msg.Welcome) and call.command.last_report is not None:
                    for missed in self._sent_reports.since(
                        call.command.last_report, time.monotonic()
                    ):
                        self._queue(missed)
                self._on_call(call)
        finally:
            sender.cancel()

    async def _send_backlog(self, connection: ClientConnection) -> None:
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
