"""Copies a rank's tensors into a buffer of its node's snapshot store."""

import mmap
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from regrow.training.checkpoint.memory.manifest import lay_out

_WATCHED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Copied(torch.cuda.Event):
    """The end of a copy that runs beside the next step.

    Only the optimizer waits for it. A script may write its weights sooner, say to swap in an EMA.
    """

    views: list[torch.Tensor]
    ends: torch.Tensor  # of the weights, as they were when their step ended

    def synchronize(self) -> None:
        super().synchronize()
        if not torch.allclose(_ends_of(self.views), self.ends, 0, 0, equal_nan=True):
            raise OSError("a weight was written while its snapshot was being copied")


class StagingBuffer:
    """A store's buffer, mapped into this worker.

    On a GPU it is pinned, so the copy needs no CPU.
    """

    def __init__(self, path: str, device: torch.device) -> None:
        with Path(path).open("r+b") as file:
            self.inode = os.fstat(file.fileno()).st_ino
            mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        mapped.madvise(mmap.MADV_DONTFORK)  # or a loader process would keep its memory in use
        self._bytes = torch.frombuffer(mapped, dtype=torch.uint8)
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []
        self._device = device
        self._unpin = self._pin() if device.type == "cuda" else None

    def _pin(self) -> Callable[[], None] | None:
        """Call it in a thread that starts no kernel: torch would raise a refusal at the next."""
        torch.cuda.set_device(self._device)  # each thread has its own
        address, size = self._bytes.data_ptr(), len(self._bytes)
        if code := int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
            text = (
                f"CUDA would not pin a snapshot's buffer (code {code}), so steps wait for the copy"
            )
            print(f"regrow: {text}", file=sys.stderr)
            return None
        unpin = weakref.finalize(self, _unpin, self._bytes)
        unpin.atexit = False
        return unpin

    def prepare(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Returns a view of the buffer for each of the tensors."""
        layout = [(one.dtype, one.shape) for one in tensors.values()]
        if layout != self._layout:
            self._layout = layout
            self._views = [
                self._bytes[start : start + one.nbytes].view(one.dtype).view(one.shape)
                for start, one in zip(lay_out(tensors)[0], tensors.values(), strict=True)
            ]
        return self._views

    def fill(
        self, tensors: Mapping[str, torch.Tensor], side: "torch.cuda.Stream | None"
    ) -> "torch.cuda.Event | None":
        """Copies the tensors in.

        On a `side` stream it returns at once, and the tensors must not change until the event.
        """
        views = dict(zip(tensors, self.prepare(tensors), strict=True))
        if side is not None and self._unpin:
            return self._fill_on_side_stream(views, tensors, side)
        for path, view in views.items():
            view.copy_(tensors[path], non_blocking=bool(self._unpin))
        if self._unpin:
            torch.cuda.current_stream(self._device).synchronize()
        return None

    def _fill_on_side_stream(
        self,
        views: Mapping[str, torch.Tensor],
        tensors: Mapping[str, torch.Tensor],
        side: "torch.cuda.Stream",
    ) -> _Copied:
        watched = [
            path
            for path, one in tensors.items()
            if path.startswith("model.") and one.device == self._device and _has_ends(one)
        ]
        ends = _ends_of([tensors[path] for path in watched])
        side.wait_stream(torch.cuda.current_stream(self._device))
        # Blocking, or the thread that waits for it would spin.
        copied = _Copied(blocking=True)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(side):
            for path, view in views.items():
                view.copy_(tensors[path], non_blocking=True)
            copied.ends = ends.to("cpu", non_blocking=True)
            copied.record(side)
        copied.views = [views[path] for path in watched]
        for tensor in (ends, *tensors.values()):
            if tensor.is_cuda:  # if it is freed meanwhile, its memory must not be used again yet
                tensor.record_stream(side)
        return copied

    def close(self) -> None:
        """Unpins the buffer."""
        if self._unpin:
            self._unpin()
            self._unpin = None


def _unpin(memory: torch.Tensor) -> None:
    """The finalizer keeps the mapping until now, or CUDA would mistake a new one there for it."""
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _has_ends(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.dtype in _WATCHED_TYPES


def _ends_of(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The first and the last value of each."""

    def span(tensor: torch.Tensor) -> int:
        return sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )

    return torch.cat([one.as_strided([2], [span(one)]) for one in tensors] or [torch.empty(0)])
