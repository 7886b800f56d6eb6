"""The manifest, which says where each tensor of a snapshot lies in its buffer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from regrow.core.checkpoint.chunking import Chunk
from regrow.core.common.model import Model
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

_ALIGNMENT = 64


class ManifestEntry(NamedTuple):
    """Where a tensor's bytes start in the buffer, and which chunk of the full tensor they are."""

    start: int  # in bytes
    chunk: Chunk


class SnapshotManifest(Model):
    """A snapshot's metadata, and the layout of its buffer."""

    metadata: SnapshotMetadata
    entries: dict[str, ManifestEntry]
    # Only from an unprotected script: what DCP has pickled, and how it has nested each path.
    blobs: list[str] = []
    nesting: dict[str, list[Any]] = {}


def lay_out(tensors: Mapping[str, torch.Tensor]) -> tuple[list[int], int]:
    """Returns where each tensor starts in a buffer, and the size of the buffer."""
    starts, size = [], 0
    for tensor in tensors.values():
        starts.append(size)
        size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    return starts, max(size, _ALIGNMENT)


def entries_of(snapshot: Snapshot, own: Mapping[str, torch.Tensor]) -> dict[str, ManifestEntry]:
    """Returns the entries for `own`, those of the snapshot's tensors that go into the buffer."""
    starts = zip(own, lay_out(own)[0], strict=True)
    return {path: ManifestEntry(start, snapshot.chunk(path)) for path, start in starts}
