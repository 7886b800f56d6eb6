"""Follows /dev/kmsg, or a file that something appends the kernel's messages to."""

import contextlib
import os
import stat
from pathlib import Path

_READ_BYTES = 2**16
_MAX_READS = 256


class KernelLog:
    """Reads new kernel messages only, as older ones may be about faults that a reset has fixed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = self._open()
        self._unfinished = b""
        with contextlib.suppress(OSError):  # a pipe has no old lines
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def read(self) -> str:
        """Return the complete lines that have arrived since the last call."""
        data = self._unfinished
        for _ in range(_MAX_READS):  # /dev/kmsg gives one line to each
            try:
                chunk = os.read(self._descriptor, _READ_BYTES)
            except BrokenPipeError:  # the kernel has overwritten lines, and goes on with the next
                continue
            except OSError:
                break
            if not (chunk or self._start_over()):
                break
            if len(data := data + chunk) > _READ_BYTES:
                break
        lines, _, rest = data.rpartition(b"\n")
        self._unfinished = rest[-_READ_BYTES:]
        return lines.decode(errors="replace")

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def _start_over(self) -> bool:
        """Reopen the file if it has been rotated or emptied."""
        with contextlib.suppress(OSError):
            now, ours = self._path.stat(), os.fstat(self._descriptor)
            if not stat.S_ISREG(now.st_mode):
                return False
            if now.st_ino != ours.st_ino or now.st_size < os.lseek(
                self._descriptor, 0, os.SEEK_CUR
            ):
                old, self._descriptor = self._descriptor, self._open()
                os.close(old)
                return True
        return False
