"""Tells the kernel's out-of-memory kill from somebody's `kill -9`."""

import contextlib
import re
from pathlib import Path


class OomWatch:
    def __init__(self) -> None:
        self._files = _counter_files()
        self._seen = self._count()

    def reset(self) -> None:
        self._seen = self._count()

    def fired(self) -> bool:
        """Whether the kernel has killed for memory since the last look."""
        before = self._seen
        self.reset()
        return self._seen > before

    def _count(self) -> int:
        for path in self._files:
            with contextlib.suppress(OSError):
                if match := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                    return int(match[1])
        return 0


def _counter_files() -> list[Path]:
    """This process's own cgroup first. The whole machine's count also has others' kills."""
    root, files = Path("/sys/fs/cgroup"), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                files.append(root / group.lstrip("/") / "memory.events")
            elif "memory" in controllers.split(","):
                files.append(root / "memory" / group.lstrip("/") / "memory.oom_control")
    return [*files, root / "memory" / "memory.oom_control", Path("/proc/vmstat")]
