"""Reads the chunks that a rank wants from in-memory snapshots, from several nodes at once."""

from collections.abc import Callable, Iterator, Sequence

import torch

from regrow.core.checkpoint import chunking, peer_transfer, snapshot_protocol
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy
from regrow.training.checkpoint.chunk_reads import ChunkRead, plan_reads
from regrow.training.checkpoint.memory.client import SnapshotClient, SnapshotConnection
from regrow.training.checkpoint.memory.manifest import SnapshotManifest
from regrow.training.state.encoding import dtype_named
from regrow.training.state.snapshot import Targets
from regrow.training.util.threads import map_in_threads


class SnapshotReader:
    """A `ChunkSource` for one copy of a rank's snapshot. `alternates` hold the same part."""

    def __init__(
        self,
        client: SnapshotClient,
        copy: SnapshotCopy,
        manifest: SnapshotManifest,
        alternates: Sequence[SnapshotCopy] = (),
    ) -> None:
        self._client = client
        self._copy = copy
        self._manifest = manifest
        self._alternates = alternates

    def chunks(self, path: str) -> list[Chunk]:
        entry = self._manifest.entries.get(path)
        return [entry.chunk] if entry else []

    def read(self, reads: list[ChunkRead]) -> None:
        with self._client.connected(self._copy.address) as connection:
            self._receive(connection, reads)

    def read_entry(self, connection: SnapshotConnection, path: str) -> torch.Tensor:
        """Returns all that this snapshot has of one tensor."""
        [saved] = self.chunks(path)
        tensor = torch.empty(saved.sizes, dtype=self._dtype(path))
        if tensor.numel():
            self._receive(connection, [ChunkRead(path, saved, saved, tensor)])
        return tensor

    def spread(self, reads: list[ChunkRead]) -> Iterator[tuple["SnapshotReader", list[ChunkRead]]]:
        """Divides the reads among as many copies as their size is worth."""
        by_path, own = {read.path: read for read in reads}, self._manifest
        sizes = {read.path: self._span(read)[1] for read in reads}
        worth = sum(sizes.values()) // peer_transfer.MIN_BYTES_PER_SENDER
        readers = [self]
        for copy in self._alternates[: max(worth - 1, 0)]:
            other = manifest_of(self._client, copy)
            if (other.entries, other.metadata.tensors) == (own.entries, own.metadata.tensors):
                readers.append(SnapshotReader(self._client, copy, other))
        if worth and len(readers) == 1:
            # A second connection keeps the link busy while the first waits for new pages.
            readers.append(self)
        for reader, paths in zip(readers, chunking.balance(sizes, len(readers)), strict=True):
            if paths:
                yield reader, [by_path[path] for path in paths]

    @torch.no_grad()
    def _receive(self, connection: SnapshotConnection, reads: list[ChunkRead]) -> None:
        """The bytes go straight into the target wherever its layout allows."""
        connection.request(
            snapshot_protocol.Read(id=self._copy.id, spans=[self._span(read) for read in reads])
        )
        for path, saved, overlap, into in reads:
            rows, dtype = overlap.rows_of(saved), self._dtype(path)
            is_plain = type(into) is torch.Tensor and into.is_cpu and into.is_contiguous()
            if is_plain and into.dtype == dtype and rows == overlap:
                connection.read_into(into)
            else:
                connection.read_into(arrived := torch.empty(rows.sizes, dtype=dtype))
                into.copy_(arrived[overlap.within(rows)])

    def _span(self, read: ChunkRead) -> tuple[int, int]:
        """The start and length, in the snapshot's buffer, of the rows that hold the overlap."""
        rows, width = read.overlap.rows_of(read.saved), self._dtype(read.path).itemsize
        start = self._manifest.entries[read.path].start + rows.start_in(read.saved) * width
        return start, rows.volume * width

    def _dtype(self, path: str) -> torch.dtype:
        return dtype_named(self._manifest.metadata.tensors[path][0])


def manifest_of(client: SnapshotClient, copy: SnapshotCopy) -> SnapshotManifest:
    """Fetches the manifest of one copy from its snapshot store."""
    return SnapshotManifest.model_validate_json(
        client.request(copy.address, snapshot_protocol.Describe(id=copy.id)).manifest
    )


def pull(
    client: SnapshotClient,
    sources: Sequence[Sequence[SnapshotCopy]],
    targets: Targets,
    while_waiting: Callable[[], None],
) -> None:
    """Fills `targets` from `sources`, which has the copies of each part, the likeliest first."""

    def plan(_: None) -> list[tuple[SnapshotReader, list[ChunkRead]]]:
        # What the script has not listed may be in one rank's copy alone.
        groups = [*sources, *([one] for some in sources for one in some[1:])]
        readers = (SnapshotReader(client, a, manifest_of(client, a), rest) for a, *rest in groups)
        planned = plan_reads(readers, targets, "no snapshot has all of")
        return [job for reader, reads in planned for job in reader.spread(reads)]

    [jobs] = map_in_threads(plan, [None], while_waiting)
    map_in_threads(lambda job: job[0].read(job[1]), jobs, while_waiting)
