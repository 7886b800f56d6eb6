"""A snapshot: the training state after one step, either all of it or one rank's shards."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from regrow.core.checkpoint import chunking
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.common.model import Model
from regrow.core.data.streams import StreamPositions
from regrow.core.protocol.messages import EncodedValues
from regrow.training import torch_compat
from regrow.training.state.encoding import Tensors, describe, dtype_named
from regrow.training.state.shards import Shard
from regrow.training.util.memory_pages import with_huge_pages

# The tensors to be filled by path, each with the chunk of the saved tensor that it stands for.
Targets = Mapping[str, tuple[Chunk, torch.Tensor]]

# Begins the path of state that was discovered, and not listed by the script. Ranks may differ in
# it.
FOUND = "found."

_SAMPLES = 8
_SAMPLED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def paths_of_part(tensors: Tensors, part: int, parts: int) -> list[str]:
    """Returns the tensors in one of a replica's parts.

    Ranks agree on the division, even if some have discovered more state than others.
    """
    sizes = {path: one.nbytes for path, one in tensors.items() if not path.startswith(FOUND)}
    return chunking.balance(sizes, parts)[part] + [path for path in tensors if path not in sizes]


class SnapshotMetadata(Model):
    """All of a snapshot but its tensors' contents. A checkpoint stores it as `state.json`."""

    step: int
    run: str = ""  # tells a recovery from a later `regrow run`, whose script may differ
    schedule: dict[str, Any]
    parts: dict[str, Any]
    values: SavedValues
    broke_out_of: int | None = None  # the loop's length, if the script left it with `break`
    positions: StreamPositions | None = None  # in a stream
    tensors: dict[str, tuple[str, list[int]]] = {}
    ranks: list[dict[str, Any]] = []  # each rank's own values, in a protected loop
    # By step, for the last few, whose reports may be lost with rank 0's node. Not stored.
    logged: dict[int, dict[str, float]] = {}


@dataclass(frozen=True)
class Snapshot:
    """The training state after one step: metadata, and this rank's tensors by path."""

    metadata: SnapshotMetadata
    tensors: Tensors
    shards: Mapping[str, Shard] = field(default_factory=dict)  # for tensors that are only a part
    wrappers: Sequence[torch.Tensor] = ()  # their DTensors, which alone count an in-place write

    @classmethod
    def allocate(cls, metadata: SnapshotMetadata) -> "Snapshot":
        """Returns a snapshot with empty tensors to receive into, which a fresh optimizer lacks."""
        tensors = {
            path: with_huge_pages(torch.empty(shape, dtype=dtype_named(dtype)))
            for path, (dtype, shape) in metadata.tensors.items()
        }
        return cls(metadata, tensors)

    @property
    def step(self) -> int:
        return self.metadata.step

    def described(self) -> SnapshotMetadata:
        """Returns the metadata with every tensor's dtype and full shape filled in."""
        tensors = {path: describe(tensor) for path, tensor in self.tensors.items()}
        tensors |= {path: (tensors[path][0], list(one.shape)) for path, one in self.shards.items()}
        return self.metadata.model_copy(update={"tensors": tensors})

    def chunk(self, path: str) -> Chunk:
        """Returns the chunk of a tensor that this snapshot holds."""
        return (
            self.shards[path].chunk
            if path in self.shards
            else Chunk.whole(self.tensors[path].shape)
        )

    def with_metadata(self, **changes: Any) -> "Snapshot":
        """Returns the same tensors with these fields of the metadata changed."""
        return replace(self, metadata=self.metadata.model_copy(update=changes))

    def with_values(self, values: EncodedValues) -> "Snapshot":
        """Returns the same tensors with another `run.state`."""
        return self.with_metadata(values=SavedValues(now=values))

    def on_host(self, *, copy: bool) -> "Snapshot":
        """Returns the snapshot in CPU memory. With `copy` it shares nothing with the model."""
        return replace(self, tensors={p: t.to("cpu", copy=copy) for p, t in self.tensors.items()})


class SnapshotRef:
    """A snapshot that refers to the live model's large tensors, and so costs no copy.

    It is valid only until the optimizer runs again or one of those tensors is written.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.captured = snapshot
        self._invalid, self._lock = False, threading.Lock()
        self._versions = self._read_versions()
        self._samples = _joined(_samples_of(snapshot.tensors))

    @property
    def is_invalid(self) -> bool:
        return self._invalid

    @property
    def has_nan(self) -> bool:
        """Whether a sample of the model's weights and buffers held NaN when this was made."""
        return bool(self._samples.isnan().any())

    def invalidate(self) -> None:
        """Says that the tensors are about to change."""
        with self._lock:
            self._invalid = True

    def freeze(self) -> Snapshot | None:
        """Returns the snapshot if it is valid, and blocks `invalidate`, and so the optimizer."""
        self._lock.acquire()
        return self.snapshot()

    def snapshot(self) -> Snapshot | None:
        """Returns the snapshot, or None if its tensors have changed."""
        if self._invalid or self._versions != self._read_versions():
            return None
        return (
            self.captured
            if _same(self._samples, _joined(_samples_of(self.captured.tensors)))
            else None
        )

    def with_copies(self, copies: Tensors, paths: Iterable[str]) -> Snapshot | None:
        """Returns the snapshot with `copies` in place of the tensors updated since.

        None if any of `paths` is not as it was.
        """
        tensors, paths = self.captured.tensors | copies, set(paths)
        for (path, tensor), version in zip(tensors.items(), self._versions, strict=False):
            if path in paths and path not in copies and torch_compat.version_of(tensor) != version:
                return None
        samples = _samples_of(tensors)
        before = self._samples.split([len(row) for row in samples.values()]) if samples else ()
        for (path, row), was in zip(samples.items(), before, strict=True):
            if path in paths and not _same(was, row.to(was)):
                return None
        return replace(self.captured, tensors=tensors)

    def _read_versions(self) -> list[int]:
        return list(
            map(torch_compat.version_of, (*self.captured.tensors.values(), *self.captured.wrappers))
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
