"""Sends the workers' output to the controller, at a rate that leaves it time for other messages."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from regrow.core.protocol import messages as msg
from regrow.infra.agent.link.spool import OutputLine, Spool, size_of
from regrow.infra.system import log_files

_MESSAGE_COST = 8 * 2**10  # in bytes, for the controller's work on a message
_BATCH_BYTES = 2**16
_JOB_BYTES_PER_SECOND = 8 * 2**20  # for all nodes together
_FLUSH_SPEEDUP = 4
_FLUSH_SECONDS = 10.0
_RETRY_SECONDS = 0.05


class OutputSender:
    """Rate-limits lines. Those that cannot be sent yet wait in a spool."""

    def __init__(
        self, send: Callable[[msg.Output], bool], is_connected: Callable[[], bool]
    ) -> None:
        self.nodes = 1  # that share the rate
        self._send = send
        self._is_connected = is_connected
        self._spool = Spool()
        self._batch: list[OutputLine] = []  # taken from the spool, and not yet sent
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._flushing = asyncio.Lock()

    def add(self, lines: list[OutputLine]) -> None:
        """Queue lines. With no connection, they also go to the node's own log."""
        if not self._is_connected():  # there may never be a controller again
            _write_to_own_log(lines)
        self._spool.add(lines)
        if not self._timer:
            self._send_when_due()

    async def flush(self, seconds: float = _FLUSH_SECONDS) -> None:
        """Send the backlog before the node is released. Out of time, send only its last lines."""
        deadline, goal = time.monotonic() + seconds, self._spool.added
        rate = _JOB_BYTES_PER_SECOND * max(_FLUSH_SPEEDUP / self.nodes, 1)
        while self._is_connected() and (self._batch or self._spool.gone < goal):
            if time.monotonic() > deadline:
                self._batch += self._spool.take_last(_BATCH_BYTES)
                self._send_batch()
                return
            async with self._flushing:  # each of the node's ranks may have just finished
                size = self._send_batch()
                await asyncio.sleep(_RETRY_SECONDS if self._batch else size / rate)

    def _send_when_due(self) -> None:
        self._timer = None
        if (now := time.monotonic()) >= self._due:
            pause = (self._send_batch() + _MESSAGE_COST) * self.nodes / _JOB_BYTES_PER_SECOND
            self._due = now + (_RETRY_SECONDS if self._batch else pause)
        if self._batch or self._spool:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._due - time.monotonic(), self._send_when_due)

    def _send_batch(self) -> int:
        batch = self._batch = self._batch or self._spool.take(_BATCH_BYTES)
        if batch and self._send(msg.Output(lines=batch)):
            self._batch = []
        return size_of(batch)


def _write_to_own_log(lines: list[OutputLine]) -> None:
    with contextlib.suppress(OSError):
        print("\n".join(f"[rank {rank}] {text}" for rank, text in lines))
        if (own := Path("/proc/self/fd/1").readlink()).suffix == ".log":
            log_files.copy_truncate(own)
