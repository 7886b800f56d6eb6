"""Reads the chunks that a rank wants from a checkpoint, on a disk that may be another node's."""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as md

from regrow.core.checkpoint import layout, snapshot_protocol
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.protocol.messages import SnapshotAddress
from regrow.training.checkpoint.chunk_reads import ChunkRead, plan_reads
from regrow.training.checkpoint.disk import checkpoint_folder, safe_pickle
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.state.snapshot import Targets
from regrow.training.util.threads import map_in_threads

# Each holds one stored chunk twice over, as bytes and as a tensor.
_THREADS = 2


class CheckpointReader:
    """A `ChunkSource` for a checkpoint that `owner`'s node has verified."""

    def __init__(
        self,
        folder: Path,
        marker: layout.CheckpointMarker,
        owner: SnapshotAddress,
        client: SnapshotClient,
    ) -> None:
        self._folder = folder
        self._marker = marker
        self._owner = owner
        self._client = client
        self._is_local = checkpoint_folder.marker_if_any(folder) == marker
        self._metadata: md.Metadata | None = None

    def metadata(self) -> md.Metadata:
        """Returns DCP's metadata, checked against the marker."""
        if self._metadata:
            return self._metadata
        data = self._read_file(safe_pickle.METADATA)
        if hashlib.sha256(data).hexdigest() != self._marker.sha256[safe_pickle.METADATA]:
            raise OSError(
                f"{self._folder / safe_pickle.METADATA} has changed since it was verified"
            )
        self._metadata = safe_pickle.load_metadata(data)
        return self._metadata

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        """Reads this rank's chunks into `targets`."""
        map_in_threads(lambda _: self.metadata(), [None], while_waiting)
        for _, reads in plan_reads([self], targets, f"{self._folder} does not have all of"):
            map_in_threads(lambda one: self.read([one]), reads, while_waiting, _THREADS)

    def chunks(self, path: str) -> list[Chunk]:
        saved = getattr(self.metadata().state_dict_metadata.get(path), "chunks", ())
        return [Chunk(tuple(one.offsets), tuple(one.sizes)) for one in saved]

    def read(self, reads: list[ChunkRead]) -> None:
        for path, saved, overlap, into in reads:
            data = io.BytesIO(self.blob(md.MetadataIndex(path, saved.offsets)))
            tensor = torch.load(data, map_location="cpu", weights_only=True).detach()
            into.copy_(tensor[overlap.within(saved)])

    def blob(self, index: md.MetadataIndex) -> bytes | bytearray:
        """Returns the stored bytes of one entry or chunk."""
        stored = self.metadata().storage_data[index]
        return self._read_file(stored.relative_path, stored.offset, stored.length)

    def _read_file(self, name: str, start: int = 0, length: int | None = None) -> bytes | bytearray:
        path = self._folder / name
        if self._is_local:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(length)
        with self._client.connected(self._owner) as connection:
            reply = connection.request(
                snapshot_protocol.ReadFile(path=str(path), start=start, length=length)
            )
            connection.read_into(data := bytearray(reply.length))
            return data
