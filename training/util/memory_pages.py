"""Hints to the kernel and glibc that avoid page faults, which can cost more than a large copy."""

import ctypes
import mmap

import torch

_HUGE_PAGE_BYTES = 2**21
_MADV_POPULATE_WRITE = 23
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_HEAP_ALLOCATION = 2**25  # the limit up to which glibc would raise that threshold by itself
_HEAP_BLOCK_BYTES = 24 * 2**20
_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages for a tensor, and return it. A kernel without them ignores that."""
    _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def prefault(tensor: torch.Tensor) -> None:
    """Fault in a tensor's pages. No byte changes, so another thread may be filling it meanwhile."""
    _advise(tensor, _MADV_POPULATE_WRITE)


def keep_when_freed(size: int) -> None:
    """Have glibc keep `size` freed bytes, which the next backward pass will need again."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION)
        mallopt(_M_TRIM_THRESHOLD, min(size + 2 * _MAX_HEAP_ALLOCATION, 2**31 - 1))


def use_huge_heap() -> None:
    """Ask for huge pages for the next 72 MiB of heap, which a new worker fills during a recovery.

    No page is touched, so what the worker never uses costs nothing.
    """
    keep_when_freed(_HEAP_BLOCK_BYTES)
    blocks = [torch.empty(_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu") for _ in range(3)]
    for block in blocks:
        with_huge_pages(block)


def _advise(tensor: torch.Tensor, advice: int) -> None:
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_BYTES and tensor.is_contiguous():
        before = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - before, tensor.nbytes + before, advice)
