"""Reads a stalled worker's CPU use, I/O and stack from /proc, cheaply enough for twice a second."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from regrow.core.common.package import path_suffix
from regrow.core.protocol.vitals import STACK_SIGNAL, ProcessUsage, StackSource
from regrow.infra.system import processes

_TICKS = os.sysconf("SC_CLK_TCK")
# Below it are only the frames that have started the script.
_RUNNER = path_suffix("regrow.infra.agent.workers.child_main")
_LONGEST_DUMP = 2**18


def read(pid: int) -> ProcessUsage | None:
    """Return the counters of a process and its descendants, or None once it has exited."""
    try:
        state, main = _stat(pid)[0], Path(f"/proc/{pid}/task/{pid}")
    except (OSError, IndexError):
        return None
    ticks = moved = nanoseconds = 0
    for member in _family(pid):
        with contextlib.suppress(OSError):
            ticks += sum(map(int, _stat(member)[11:15]))  # its own, and those of ended children
            moved += sum(_io_bytes(Path(f"/proc/{member}")))
    with contextlib.suppress(OSError):
        nanoseconds = sum(map(int, (main / "schedstat").read_bytes().split()[:2]))
    return ProcessUsage(
        cpu_seconds=ticks / _TICKS,
        io_bytes=moved,
        main_written=_io_bytes(main)[1],
        main_seconds=nanoseconds / 1e9,
        on_disk=state == b"D",
        stopped=state == b"T",
    )


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _io_bytes(folder: Path) -> list[int]:
    """Return the bytes read and the bytes written."""
    with contextlib.suppress(OSError):
        return list(map(int, (folder / "io").read_bytes().split()[1:4:2]))
    return [0, 0]


def _family(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                for child in (thread / "children").read_bytes().split():
                    yield from _family(int(child))


def ask_for_stacks(source: StackSource) -> None:
    """Have a worker dump its stacks.

    The signal goes to its watchdog thread, so that it interrupts no call of the script's.
    """
    if processes.handles(source.pid, STACK_SIGNAL):
        with contextlib.suppress(AttributeError):  # not every C library has it
            ctypes.CDLL(None).tgkill(source.pid, source.thread, STACK_SIGNAL)


def dumped_stack(source: StackSource) -> list[str]:
    """Return the stack of the worker's main thread, which is the last in its dump."""
    with (
        contextlib.suppress(OSError),
        Path(f"/proc/{source.pid}/fd/{source.descriptor}").open("rb") as dump,
    ):
        dump.seek(max(dump.seek(0, os.SEEK_END) - _LONGEST_DUMP, 0))
        return script_frames(dump.read().decode(errors="replace"))
    return []


def script_frames(dump: str) -> list[str]:
    """Return the script's frames from the last stack in a `faulthandler` dump, innermost last."""
    last = dump.rpartition("(most recent call first):\n")[2]
    return list(takewhile(lambda line: _RUNNER not in line, last.splitlines()))[::-1]
