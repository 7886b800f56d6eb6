"""A bounded queue of workers' lines that wait to be sent. A long backlog is kept on disk."""

import contextlib
import pickle
import tempfile
from collections import deque
from dataclasses import dataclass
from typing import IO

# A line's size is its length, plus this allowance for the work on it.
_LINE_COST = 50
_PART_SIZE = 4 * 2**20
MOST_BYTES = 256 * 2**20

OutputLine = tuple[int | None, str]


def size_of(lines: list[OutputLine]) -> int:
    """Return the lines' size, as the rate limit counts it."""
    return sum(len(text) + _LINE_COST for _, text in lines)


@dataclass
class _Part:
    count: int
    file: IO[bytes] | None = None  # a temporary file; None if the lines are lost
    size: int = 0


class Spool:
    """A queue of lines. When it is full, the oldest are replaced by a line that counts them."""

    def __init__(self) -> None:
        self.added = 0
        self.gone = 0  # taken or dropped
        self._oldest: deque[OutputLine] = deque()
        self._parts: deque[_Part] = deque()
        self._newest: list[OutputLine] = []
        self._newest_size = 0

    def __len__(self) -> int:
        return self.added - self.gone

    def add(self, lines: list[OutputLine]) -> None:
        """Append lines, moving earlier ones to the disk if too many are in memory."""
        self.added += len(lines)
        if self._newest_size > _PART_SIZE:
            self._store(self._take_newest())
        self._newest += lines
        self._newest_size += size_of(lines)

    def take(self, size: int) -> list[OutputLine]:
        """Remove and return the oldest lines, up to about this size."""
        batch: list[OutputLine] = []
        while size > 0 and self:
            if self._oldest:
                batch.append(self._oldest.popleft())
                size -= len(batch[-1][1]) + _LINE_COST
                self.gone += 1
            elif not self._parts:
                self._oldest.extend(self._take_newest())
            elif lost := self._load():
                batch.append(_missing(lost, "as this node had no room to keep them until sent"))
                self.gone += lost
        return batch

    def take_last(self, size: int) -> list[OutputLine]:
        """Return the newest lines, up to about this size, and drop all others."""
        count, kept = len(self), deque[OutputLine]()
        lines = self._take_newest() if self._parts else [*self._oldest, *self._take_newest()]
        while lines and size > 0:
            kept.appendleft(lines.pop())
            size -= len(kept[0][1]) + _LINE_COST
        for part in self._parts:
            _discard(part)
        self._parts.clear()
        self._oldest.clear()
        self.gone = self.added
        if lost := count - len(kept):
            kept.appendleft(_missing(lost, "as this node had no time left to send them"))
        return list(kept)

    def _take_newest(self) -> list[OutputLine]:
        lines, self._newest, self._newest_size = self._newest, [], 0
        return lines

    def _store(self, lines: list[OutputLine]) -> None:
        part, data = _Part(len(lines)), pickle.dumps(lines)
        try:
            part.file, part.size = tempfile.TemporaryFile(), len(data)  # noqa: SIM115
            part.file.write(data)
            part.file.flush()
        except OSError:
            _discard(part)
        self._parts.append(part)
        while sum(one.size for one in self._parts) > MOST_BYTES:
            _discard(next(one for one in self._parts if one.file))
        merged: deque[_Part] = deque()
        for one in self._parts:
            if merged and not (merged[-1].file or one.file):
                merged[-1].count += one.count
            else:
                merged.append(one)
        self._parts = merged

    def _load(self) -> int:
        """Load the oldest part, and return how many of its lines are lost."""
        part = self._parts.popleft()
        if part.file:
            with contextlib.suppress(OSError), part.file:
                part.file.seek(0)
                self._oldest.extend(pickle.load(part.file))
                return 0
        return part.count


def _discard(part: _Part) -> None:
    if part.file:
        with contextlib.suppress(OSError):
            part.file.close()
    part.file, part.size = None, 0


def _missing(count: int, why: str) -> OutputLine:
    return None, f"regrow: {count} lines are lost here, {why}"
