"""Measures free memory, and tells whether a SIGKILL came from the kernel's OOM killer."""

import contextlib
import re
from pathlib import Path

import psutil

# This share of the memory is left for the workers to grow into.
_HEADROOM = 0.1
# A cgroup's limit, its use and the cache that it can shed, in version 2 and in version 1.
_ACCOUNTS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class OomMonitor:
    """Follows the kernel's count of OOM kills."""

    def __init__(self) -> None:
        self._files = _counter_files()
        self._seen = self._count()

    def reset(self) -> None:
        """Forget the kills so far."""
        self._seen = self._count()

    def fired(self) -> bool:
        """Return whether there has been an OOM kill since the last call or reset."""
        before = self._seen
        self.reset()
        return self._seen > before

    def _count(self) -> int:
        for path in self._files:
            with contextlib.suppress(OSError):
                if match := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                    return int(match[1])
        return 0


def free_bytes() -> int:
    """Return the memory that is free both on the machine and in each of this process's cgroups."""
    machine = psutil.virtual_memory()
    spare = machine.available - _HEADROOM * machine.total
    for folder in {up for file in _counter_files() for up in file.parents}:
        for limit_file, use_file, cache in _ACCOUNTS:
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                lines = (folder / "memory.stat").read_text().splitlines()
                used -= int(dict(line.split() for line in lines)[cache])
                spare = min(spare, (1 - _HEADROOM) * limit - used)
    return int(spare)


def _counter_files() -> list[Path]:
    """List this process's own cgroup first, as the machine's count includes others' kills."""
    root, files = Path("/sys/fs/cgroup"), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                files.append(root / group.lstrip("/") / "memory.events")
            elif "memory" in controllers.split(","):
                files.append(root / "memory" / group.lstrip("/") / "memory.oom_control")
    return [*files, root / "memory" / "memory.oom_control", Path("/proc/vmstat")]
