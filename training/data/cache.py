"""Keeps a node's cache of tokens from growing with every dataset that it has ever held."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

_UNUSED_BYTES = 10 * 2**30
_RECENT_SECONDS = 3600.0  # another job may be using it
_ENTRY = re.compile(r"(tokenized-)?[0-9a-f]{32}")  # the folder may hold other things too
_in_use: set[Path] = set()


def use(entry: Path) -> None:
    """Mark an entry as in use, so that it is not evicted."""
    _in_use.add(entry)
    with contextlib.suppress(OSError):
        os.utime(entry)


def trim(root: Path) -> None:
    """Evict the least recently used of the entries that this process does not use."""
    with contextlib.suppress(OSError):  # another worker is trimming too
        others = [
            one for one in root.iterdir() if _ENTRY.fullmatch(one.name) and one not in _in_use
        ]
        total = 0
        for used, entry in sorted(((one.stat().st_mtime, one) for one in others), reverse=True):
            total += sum(file.stat().st_size for file in entry.iterdir())
            if total > _UNUSED_BYTES and used < time.time() - _RECENT_SECONDS:
                # Renamed first, so that nobody takes half of it for the whole.
                entry.rename(entry.with_suffix(".evicted"))
    for evicted in root.glob("*.evicted"):
        if _ENTRY.fullmatch(evicted.stem):
            shutil.rmtree(evicted, ignore_errors=True)
