"""Formats times, progress and tables for the terminal, and follows a job's log."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from regrow.core.common.text import printable
from regrow.infra.state.live_progress import ProgressFigures
from regrow.infra.system import log_files


def format_time(when: float | None = None, *, date: bool = False) -> str:
    """Format a Unix time, by default now, in the local time zone."""
    when = time.time() if when is None else when
    if date:
        return (
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))}.{int(when % 1 * 1000):03d}"
        )
    return time.strftime("%H:%M:%S", time.localtime(when))


def progress_line(live: ProgressFigures) -> str:
    """Format a job's step, loss, metrics and throughput as one line."""
    parts = [f"step {live.step}/{live.total}" if live.total else f"step {live.step}"]
    numbers = {**({} if live.loss is None else {"loss": live.loss}), **live.metrics}
    parts += [f"{name} {value:.4g}" for name, value in numbers.items()]
    if live.samples_per_second:
        parts.append(f"{live.samples_per_second:,.0f} samples/s")
    return printable("  ".join(parts))


def format_table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    """Format rows as left-aligned columns."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class LogReader:
    """Follows the workers' log through its rotations, for one rank or for all."""

    def __init__(self, path: Path, rank: int | None, *, from_start: bool = True) -> None:
        self._parts = log_files.parts(path)
        self._prefix = b"" if rank is None else f"[rank {rank}] ".encode()
        self._inode, self._offset = 0, 0
        if not from_start and path.exists():
            self._inode, self._offset = (now := path.stat()).st_ino, now.st_size

    def read(self) -> Iterator[str]:
        """Yield the complete lines that were added since the last call."""
        with contextlib.ExitStack() as stack:
            unread: dict[int, BinaryIO] = {}
            for part in reversed(self._parts):
                with contextlib.suppress(FileNotFoundError):
                    opened = stack.enter_context(part.open("rb"))
                    unread[os.fstat(opened.fileno()).st_ino] = opened
                if self._inode in unread:
                    break
            for inode, file in reversed(unread.items()):
                self._inode, self._offset = inode, self._offset if inode == self._inode else 0
                yield from self._rest_of(file)

    def _rest_of(self, file: BinaryIO) -> Iterator[str]:
        end = file.seek(0, 2)  # a script may print faster than a terminal can show it
        file.seek(self._offset)
        while self._offset < end and (line := file.readline()).endswith(b"\n"):
            self._offset += len(line)
            if line.startswith(self._prefix):
                yield printable(line[:-1].decode(errors="replace"))
