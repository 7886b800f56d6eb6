"""Workers' lines on their way to the controller, at a pace that leaves it time for the rest."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from regrow.core import messages as msg
from regrow.infra import logs
from regrow.infra.agent.spool import Line, Spool, size_of

_PER_MESSAGE = 8 * 2**10  # an allowance for the work on it, in bytes
_PIECE = 2**16
_JOBS_RATE = 8 * 2**20  # a second, for all nodes together
_FLUSH_SPEEDUP = 4
_FLUSH_SECONDS = 10.0
_RETRY_SECONDS = 0.05


class Outlet:
    """What cannot be sent yet, for want of time or of a link, waits in a spool."""

    def __init__(self, send: Callable[[msg.Output], bool], is_linked: Callable[[], bool]) -> None:
        self.nodes = 1  # that share the rate
        self._send = send
        self._is_linked = is_linked
        self._spool = Spool()
        self._piece: list[Line] = []  # taken from the spool, and not yet sent
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._flushing = asyncio.Lock()

    def add(self, lines: list[Line]) -> None:
        if not self._is_linked():  # there may never be a controller again
            _write_to_own_log(lines)
        self._spool.add(lines)
        if not self._timer:
            self._drip()

    async def flush(self, seconds: float = _FLUSH_SECONDS) -> None:
        """Before the node may be released. If the time runs out, only the last lines follow."""
        deadline, goal = time.monotonic() + seconds, self._spool.added
        rate = _JOBS_RATE * max(_FLUSH_SPEEDUP / self.nodes, 1)
        while self._is_linked() and (self._piece or self._spool.gone < goal):
            if time.monotonic() > deadline:
                self._piece += self._spool.take_last(_PIECE)
                self._send_piece()
                return
            async with self._flushing:  # each of the node's ranks may have just finished
                size = self._send_piece()
                await asyncio.sleep(_RETRY_SECONDS if self._piece else size / rate)

    def _drip(self) -> None:
        self._timer = None
        if (now := time.monotonic()) >= self._due:
            pause = (self._send_piece() + _PER_MESSAGE) * self.nodes / _JOBS_RATE
            self._due = now + (_RETRY_SECONDS if self._piece else pause)
        if self._piece or self._spool:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._due - time.monotonic(), self._drip)

    def _send_piece(self) -> int:
        piece = self._piece = self._piece or self._spool.take(_PIECE)
        if piece and self._send(msg.Output(lines=piece)):
            self._piece = []
        return size_of(piece)


def _write_to_own_log(lines: list[Line]) -> None:
    with contextlib.suppress(OSError):
        print("\n".join(f"[rank {rank}] {text}" for rank, text in lines))
        if (own := Path("/proc/self/fd/1").readlink()).suffix == ".log":
            logs.cut_back(own)
