"""Writes DCP's files from the snapshots in the vaults, one tensor at a time."""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.storage import WriteResult

from regrow.core import boxes
from regrow.core import vault_messages as vm
from regrow.core.boxes import Box
from regrow.core.memory import Copy
from regrow.core.model import Model
from regrow.training import frozen, numbers, torch_compat
from regrow.training.encoding import as_bytes, dtype_named
from regrow.training.manifest import Manifest
from regrow.training.pulling import SnapshotReader, manifest_of
from regrow.training.threads import map_in_threads
from regrow.training.vaults import Lines


class Written(Model):
    sha256: str = ""
    spans: dict[str, tuple[int, int]] = {}  # in the file, by path
    spoiled: str | None = None


class Part(NamedTuple):
    copies: list[Copy]  # the rank's own first
    manifest: Manifest
    paths: list[str]  # those that no earlier part has in the same box
    name: str  # of its file


class _Hashing:
    """A file that knows its checksum without being read again."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest = hashlib.sha256()
        self._file = file

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._file.write(data)

    def flush(self) -> None:
        pass


def divide(lines: Lines, copies: Sequence[Copy]) -> list[Part]:
    by_part: dict[int, list[Copy]] = {}
    for copy in sorted(copies, key=lambda one: (one.label.part, one.label.rank)):
        by_part.setdefault(copy.label.part, []).append(copy)
    manifests = map_in_threads(lambda some: manifest_of(lines, some[0]), by_part.values())
    shapes = {path: shape for one in manifests for path, (_, shape) in one.head.tensors.items()}
    coverage = boxes.Coverage({path: Box.whole(shape) for path, shape in shapes.items()})
    empty, parts = shapes.keys() - coverage.missing.keys(), []
    for (number, some), manifest in zip(by_part.items(), manifests, strict=True):
        paths = [p for p, one in manifest.pieces.items() if coverage.take(p, one.box) or p in empty]
        empty -= set(paths)
        parts.append(Part(some, manifest, paths, f"__{number}_0.distcp"))
    if coverage.missing:
        raise OSError(f"the ranks' shards do not add up to `{min(coverage.missing)}`")
    return parts


def split(parts: Sequence[Part], apart: Collection[str]) -> list[Part]:
    """The paths in `apart` go to a second file of each part."""
    found = []
    for part in parts:
        found.append(part._replace(paths=[path for path in part.paths if path not in apart]))
        if paths := [path for path in part.paths if path in apart]:
            found.append(part._replace(paths=paths, name=frozen.PREFIX + part.name))
    return found


def write_part(lines: Lines, order: vm.WritePart) -> Written:
    manifest, spans = manifest_of(lines, order.source), {}
    reader, weights = SnapshotReader(lines, order.source, manifest), set(order.weights)
    with lines.borrowed(order.source.vault) as line, Path(order.folder, order.name).open("wb") as f:
        hashing = _Hashing(f)
        for path in order.paths:
            tensor, start = reader.read_entry(line, path), f.tell()
            if weights and numbers.spoiled({path: tensor}, weights):
                return Written(spoiled=path)
            if path in manifest.blobs:
                hashing.write(as_bytes(tensor).numpy())
            else:
                _save(tensor, hashing)
            spans[path] = start, f.tell() - start
        f.flush()
        os.fsync(f.fileno())
    return Written(sha256=hashing.digest.hexdigest(), spans=spans)


def _save(tensor: torch.Tensor, file: Any) -> None:
    try:
        torch.save(tensor, file)
    except RuntimeError as error:  # it hides why a write has failed
        raise error.__context__ or error from None


def index_of(manifest: Manifest, path: str) -> md.MetadataIndex:
    offsets = None if path in manifest.blobs else manifest.pieces[path].box.offsets
    return md.MetadataIndex(path, offsets)


def metadata_of(parts: Sequence[Part]) -> md.Metadata:
    entries: dict[str, md.STORAGE_TYPES] = {}
    nesting = {}
    for manifest, path in ((part.manifest, path) for part in parts for path in part.paths):
        nesting[path] = tuple(manifest.nesting.get(path) or path.split(".", 1))
        entry = entries.setdefault(path, _entry_for(manifest, path))
        if isinstance(entry, md.TensorStorageMetadata):
            offsets, sizes = map(torch.Size, manifest.pieces[path].box)
            entry.chunks.append(md.ChunkStorageMetadata(offsets, sizes))
    return md.Metadata(entries, planner_data=nesting)


def _entry_for(manifest: Manifest, path: str) -> md.STORAGE_TYPES:
    if path in manifest.blobs:
        return md.BytesStorageMetadata()
    dtype, shape = manifest.head.tensors[path]
    return md.TensorStorageMetadata(md.TensorProperties(dtype_named(dtype)), torch.Size(shape), [])


def write_metadata(folder: Path, parts: Sequence[Part], files: Sequence[Written]) -> None:
    storage_info = torch_compat.storage_info_type()
    results = [
        WriteResult(index_of(part.manifest, path), length, storage_info(part.name, start, length))
        for part, written in zip(parts, files, strict=True)
        for path, (start, length) in written.spans.items()
    ]
    dcp.FileSystemWriter(folder).finish(metadata_of(parts), [results])
