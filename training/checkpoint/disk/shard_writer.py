"""Writes DCP's files from in-memory snapshots, one tensor at a time.

It needs no process group, so it works after the workers that took the snapshots have died.
"""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.storage import WriteResult

from regrow.core.checkpoint import chunking, snapshot_protocol
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy
from regrow.core.common.model import Model
from regrow.training import torch_compat
from regrow.training.checkpoint.disk import frozen_weights
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.checkpoint.memory.manifest import SnapshotManifest
from regrow.training.checkpoint.memory.snapshot_reader import SnapshotReader, manifest_of
from regrow.training.state import numerics
from regrow.training.state.encoding import as_bytes, dtype_named
from regrow.training.util.threads import map_in_threads


class WrittenFile(Model):
    """The outcome of writing one file: its checksum and layout, or a tensor that is not finite."""

    sha256: str = ""
    spans: dict[str, tuple[int, int]] = {}  # in the file, by path
    non_finite: str | None = None


class ShardFile(NamedTuple):
    """One file of a sharded checkpoint, and the snapshot that it is written from."""

    copies: list[SnapshotCopy]  # the rank's own first
    manifest: SnapshotManifest
    paths: list[str]  # those that no earlier part has the same chunk of
    name: str  # of its file


class _HashingFile:
    """A file that knows its checksum without being read again."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest = hashlib.sha256()
        self._file = file

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._file.write(data)

    def flush(self) -> None:
        pass


def plan_files(client: SnapshotClient, copies: Sequence[SnapshotCopy]) -> list[ShardFile]:
    """Plans a file for each part of a set, so that every chunk is written once."""
    by_part: dict[int, list[SnapshotCopy]] = {}
    for copy in sorted(copies, key=lambda one: (one.label.part, one.label.rank)):
        by_part.setdefault(copy.label.part, []).append(copy)
    manifests = map_in_threads(lambda some: manifest_of(client, some[0]), by_part.values())
    shapes = {path: shape for one in manifests for path, (_, shape) in one.metadata.tensors.items()}
    coverage = chunking.ChunkCoverage({path: Chunk.whole(shape) for path, shape in shapes.items()})
    empty, parts = shapes.keys() - coverage.missing.keys(), []
    for (number, some), manifest in zip(by_part.items(), manifests, strict=True):
        paths = [
            p for p, one in manifest.entries.items() if coverage.take(p, one.chunk) or p in empty
        ]
        empty -= set(paths)
        parts.append(ShardFile(some, manifest, paths, f"__{number}_0.distcp"))
    if coverage.missing:
        raise OSError(f"the ranks' shards do not add up to `{min(coverage.missing)}`")
    return parts


def split(parts: Sequence[ShardFile], apart: Collection[str]) -> list[ShardFile]:
    """Moves the paths in `apart` to a second file of each part."""
    found = []
    for part in parts:
        found.append(part._replace(paths=[path for path in part.paths if path not in apart]))
        if paths := [path for path in part.paths if path in apart]:
            found.append(part._replace(paths=paths, name=frozen_weights.PREFIX + part.name))
    return found


def write_part(client: SnapshotClient, request: snapshot_protocol.WritePart) -> WrittenFile:
    """Writes and syncs one file, and stops at a weight that is not finite."""
    manifest, spans = manifest_of(client, request.source), {}
    reader, weights = SnapshotReader(client, request.source, manifest), set(request.weights)
    with (
        client.connected(request.source.address) as connection,
        Path(request.folder, request.name).open("wb") as f,
    ):
        hashing = _HashingFile(f)
        for path in request.paths:
            tensor, start = reader.read_entry(connection, path), f.tell()
            if weights and numerics.find_non_finite({path: tensor}, weights):
                return WrittenFile(non_finite=path)
            if path in manifest.blobs:
                hashing.write(as_bytes(tensor).numpy())
            else:
                _save(tensor, hashing)
            spans[path] = start, f.tell() - start
        f.flush()
        os.fsync(f.fileno())
    return WrittenFile(sha256=hashing.digest.hexdigest(), spans=spans)


def _save(tensor: torch.Tensor, file: Any) -> None:
    try:
        torch.save(tensor, file)
    except RuntimeError as error:  # it hides why a write has failed
        raise error.__context__ or error from None


def index_of(manifest: SnapshotManifest, path: str) -> md.MetadataIndex:
    """Returns DCP's index of a snapshot's chunk of one tensor."""
    offsets = None if path in manifest.blobs else manifest.entries[path].chunk.offsets
    return md.MetadataIndex(path, offsets)


def metadata_of(parts: Sequence[ShardFile]) -> md.Metadata:
    """Builds DCP's metadata for these files."""
    entries: dict[str, md.STORAGE_TYPES] = {}
    nesting = {}
    for manifest, path in ((part.manifest, path) for part in parts for path in part.paths):
        nesting[path] = tuple(manifest.nesting.get(path) or path.split(".", 1))
        entry = entries.setdefault(path, _entry_for(manifest, path))
        if isinstance(entry, md.TensorStorageMetadata):
            offsets, sizes = map(torch.Size, manifest.entries[path].chunk)
            entry.chunks.append(md.ChunkStorageMetadata(offsets, sizes))
    return md.Metadata(entries, planner_data=nesting)


def _entry_for(manifest: SnapshotManifest, path: str) -> md.STORAGE_TYPES:
    if path in manifest.blobs:
        return md.BytesStorageMetadata()
    dtype, shape = manifest.metadata.tensors[path]
    return md.TensorStorageMetadata(md.TensorProperties(dtype_named(dtype)), torch.Size(shape), [])


def write_metadata(folder: Path, parts: Sequence[ShardFile], files: Sequence[WrittenFile]) -> None:
    """Writes DCP's `.metadata`, once every file has been written."""
    storage_info = torch_compat.storage_info_type()
    results = [
        WriteResult(index_of(part.manifest, path), length, storage_info(part.name, start, length))
        for part, written in zip(parts, files, strict=True)
        for path, (start, length) in written.spans.items()
    ]
    dcp.FileSystemWriter(folder).finish(metadata_of(parts), [results])
