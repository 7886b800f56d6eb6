"""The training state after one step: all of it, or one rank's shards."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from regrow.core import boxes
from regrow.core.boxes import Box
from regrow.core.healing import HeldValues
from regrow.core.messages import EncodedValues
from regrow.core.model import Model
from regrow.core.streams import Positions
from regrow.training import torch_compat
from regrow.training.encoding import Tensors, describe, dtype_named
from regrow.training.pages import about_to_fill
from regrow.training.shards import Shard

# The tensors that are to be filled, each with the box of the saved tensor that it stands for.
Targets = Mapping[str, tuple[Box, torch.Tensor]]

# The paths of tensors that the script has not listed. Not every rank need have the same of those.
FOUND = "found."

_SAMPLES = 8
_SAMPLED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def dealt(tensors: Tensors, part: int, parts: int) -> list[str]:
    """One of a replica's parts. Ranks agree on it, even if some have found more than others."""
    sizes = {path: one.nbytes for path, one in tensors.items() if not path.startswith(FOUND)}
    return boxes.deal(sizes, parts)[part] + [path for path in tensors if path not in sizes]


class Head(Model):
    """Everything but the tensors' contents. A checkpoint stores it as `state.json`."""

    step: int
    run: str = ""  # tells a recovery from a later `regrow run`, whose script may differ
    schedule: dict[str, Any]
    parts: dict[str, Any]
    values: HeldValues
    broke_out_of: int | None = None  # the loop's length, if the script left it with `break`
    positions: Positions | None = None  # in a stream
    tensors: dict[str, tuple[str, list[int]]] = {}
    # By step, for the last few, whose reports may be lost with rank 0's node. Not stored.
    logged: dict[int, dict[str, float]] = {}


@dataclass(frozen=True)
class Snapshot:
    head: Head
    tensors: Tensors
    shards: Mapping[str, Shard] = field(default_factory=dict)  # for tensors that are only a part
    wrappers: Sequence[torch.Tensor] = ()  # their DTensors, which alone count an in-place write

    @classmethod
    def allocate(cls, head: Head) -> "Snapshot":
        """A fresh optimizer has no tensors to receive into, so they come from the description."""
        tensors = {
            path: about_to_fill(torch.empty(shape, dtype=dtype_named(dtype)))
            for path, (dtype, shape) in head.tensors.items()
        }
        return cls(head, tensors)

    @property
    def step(self) -> int:
        return self.head.step

    def described(self) -> Head:
        tensors = {path: describe(tensor) for path, tensor in self.tensors.items()}
        tensors |= {path: (tensors[path][0], list(one.shape)) for path, one in self.shards.items()}
        return self.head.model_copy(update={"tensors": tensors})

    def box(self, path: str) -> Box:
        return self.shards[path].box if path in self.shards else Box.whole(self.tensors[path].shape)

    def but(self, **changes: Any) -> "Snapshot":
        return replace(self, head=self.head.model_copy(update=changes))

    def with_values(self, values: EncodedValues) -> "Snapshot":
        return self.but(values=HeldValues(now=values))

    def on_host(self, *, copy: bool) -> "Snapshot":
        return replace(self, tensors={p: t.to("cpu", copy=copy) for p, t in self.tensors.items()})


class Mark:
    """A snapshot that shares its large tensors with the live model, and so costs no copy.

    It stands for its step only until the optimizer runs again or one of those tensors is written.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.taken = snapshot
        self._void, self._lock = False, threading.Lock()
        self._versions = self._read_versions()
        self._samples = _joined(_samples_of(snapshot.tensors))

    @property
    def is_void(self) -> bool:
        return self._void

    def void(self) -> None:
        with self._lock:
            self._void = True

    def freeze(self) -> Snapshot | None:
        """For good: the optimizer would wait in `void`."""
        self._lock.acquire()
        return self.snapshot()

    def snapshot(self) -> Snapshot | None:
        if self._void or self._versions != self._read_versions():
            return None
        return (
            self.taken if _same(self._samples, _joined(_samples_of(self.taken.tensors))) else None
        )

    def with_copies(self, copies: Tensors, paths: Iterable[str]) -> Snapshot | None:
        """With copies for what has been updated since. None if any of `paths` is not as it was."""
        tensors, paths = self.taken.tensors | copies, set(paths)
        for (path, tensor), version in zip(tensors.items(), self._versions, strict=False):
            if path in paths and path not in copies and torch_compat.version_of(tensor) != version:
                return None
        samples = _samples_of(tensors)
        before = self._samples.split([len(row) for row in samples.values()]) if samples else ()
        for (path, row), was in zip(samples.items(), before, strict=True):
            if path in paths and not _same(was, row.to(was)):
                return None
        return replace(self.taken, tensors=tensors)

    def _read_versions(self) -> list[int]:
        return list(
            map(torch_compat.version_of, (*self.taken.tensors.values(), *self.taken.wrappers))
        )


def _samples_of(tensors: Tensors) -> Tensors:
    """A few values of each weight, because torch counts no version for a write to `.data`."""
    return {
        path: tensor[(-1,) * (tensor.dim() - 1)][:_SAMPLES] if tensor.dim() else tensor[None]
        for path, tensor in tensors.items()
        if path.startswith("model.") and tensor.numel() and tensor.dtype in _SAMPLED_TYPES
    }


def _joined(samples: Tensors) -> torch.Tensor:
    rows = list(samples.values())
    return torch.cat([row.to(rows[0].device) for row in rows] or [torch.empty(0)])


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.allclose(one, other, 0, 0, equal_nan=True)
