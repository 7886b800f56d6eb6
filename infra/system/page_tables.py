"""Takes a forked process's page faults ahead of time, by the example of a sibling that has run."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
# Bits of an entry in /proc/PID/pagemap.
_PRESENT, _OF_A_FILE, _EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 61, 56))
_ENTRY_BYTES = 8
_MAX_MAPPING_BYTES = 2**31  # a larger one only reserves addresses
_MAX_COPIED_BYTES = 2**27


def prefault_like(sibling: int) -> None:
    """Copy the inherited pages that `sibling` has written to, and map the files' that it has read.

    Both were forked from one process, so they have the same things at the same addresses. No byte
    changes. A kernel without these interfaces leaves the faults for later.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    left = _MAX_COPIED_BYTES
    with contextlib.suppress(OSError), Path(f"/proc/{sibling}/pagemap").open("rb", 0) as pagemap:
        for start, end, is_writable in _private_mappings():
            first, count = start // mmap.PAGESIZE, (end - start) // mmap.PAGESIZE
            raw = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
            entries = np.frombuffer(raw, np.uint64) & (_PRESENT | _OF_A_FILE | _EXCLUSIVE)
            for offset, size in _runs(entries | _EXCLUSIVE == _PRESENT | _OF_A_FILE | _EXCLUSIVE):
                madvise(start + offset, size, _MADV_POPULATE_READ)
            for offset, size in _runs(entries == _PRESENT | _EXCLUSIVE) if is_writable else ():
                if size <= left:
                    left -= size
                    madvise(start + offset, size, _MADV_POPULATE_WRITE)


def _private_mappings() -> Iterator[tuple[int, int, bool]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, rights, *_ = line.split()
        start, end = (int(one, 16) for one in addresses.split(b"-"))
        if rights.startswith(b"r") and rights.endswith(b"p") and end - start <= _MAX_MAPPING_BYTES:
            yield start, end, b"w" in rights


def _runs(pages: np.ndarray) -> list[list[int]]:
    """Return the offset and the size, in bytes, of each run of true values."""
    edges = np.flatnonzero(np.diff(pages, prepend=False, append=False)).reshape(-1, 2)
    edges[:, 1] -= edges[:, 0]
    runs: list[list[int]] = (edges * mmap.PAGESIZE).tolist()
    return runs
