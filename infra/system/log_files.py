"""Log files of bounded size: `NAME.1` is the part before `NAME`, and so on."""

import contextlib
import shutil
import threading
from itertools import pairwise
from pathlib import Path

PART_BYTES = 64 * 2**20
_OLDER_PARTS = 3
_MAX_UNWRITTEN = 32 * 2**20


def parts(path: Path) -> list[Path]:
    """Return the paths that a log's parts may have, the oldest first."""
    return [*(path.with_name(f"{path.name}.{n}") for n in range(_OLDER_PARTS, 0, -1)), path]


def copy_truncate(path: Path) -> None:
    """Rotate a large log by copying and truncating it, as other processes append to it."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size > PART_BYTES:
            with path.open("r+b") as file:
                with contextlib.suppress(OSError), parts(path)[-2].open("wb") as older:
                    shutil.copyfileobj(file, older)
                file.truncate(0)


class LogWriter:
    """A buffered, rotating log. `add` touches no disk, so a slow disk blocks no connection."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._unwritten = bytearray()
        self._dropped = 0
        path.touch()

    def add(self, text: str) -> None:
        """Buffer text, or drop it if too much is unwritten."""
        with self._lock:
            if len(self._unwritten) < _MAX_UNWRITTEN:
                self._unwritten += text.encode(errors="replace")
            else:
                self._dropped += text.count("\n")

    def flush(self) -> None:
        """Write the buffer, and rotate the log if it is full."""
        with self._lock:
            data, dropped = self._unwritten, self._dropped
            self._unwritten, self._dropped = bytearray(), 0
        if dropped:
            data += f"[regrow] {dropped} lines are missing, as this disk was too slow\n".encode()
        if not data:
            return
        with contextlib.suppress(OSError):  # a full disk must not end the job
            with self._path.open("ab") as file:
                file.write(data)
                is_full = file.tell() > PART_BYTES
            if is_full:
                self._rotate()

    def _rotate(self) -> None:
        for older, newer in pairwise(parts(self._path)):
            with contextlib.suppress(FileNotFoundError):
                newer.replace(older)
        self._path.touch()
