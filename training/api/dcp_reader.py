"""`regrow.storage_reader`, which lets `dcp.load` read from Regrow's memory and storage tiers."""

import io
import operator
import os
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.futures import Future

from regrow.core.checkpoint import layout, snapshot_policy
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.common.errors import BadInput
from regrow.training.api.dcp_adapter import current_adapter
from regrow.training.checkpoint.chunk_reads import ChunkRead, plan_reads
from regrow.training.checkpoint.disk import safe_pickle, shard_writer
from regrow.training.checkpoint.disk.checkpoint_reader import CheckpointReader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.checkpoint.memory.snapshot_reader import SnapshotReader
from regrow.training.checkpoint.restore_sources import (
    DiskSource,
    MemorySource,
    RestoreSource,
    reading,
    snapshot_address_of,
)
from regrow.training.runtime.session import standalone_output_dir


def storage_reader() -> dcp.StorageReader | None:
    """Return a reader for `dcp.load` of the newest complete save, or None in a new job.

    The save may be in memory, on a disk or in S3. Call this on every rank.
    """
    if adapter := current_adapter():
        start = adapter.find_state()
        return _TieredReader(start) if start else None
    saved = (
        path.parent for path in (standalone_output_dir() / "checkpoints").glob("step-*/.metadata")
    )
    newest = max(saved, key=lambda folder: layout.step_of(folder.name) or 0, default=None)
    return safe_pickle.SafeFolderReader(newest) if newest else None


class _InMemory:
    """The entries of a save, read from the nodes' snapshot stores."""

    def __init__(self, start: MemorySource, client: SnapshotClient) -> None:
        plan = start.plan
        node = snapshot_address_of(plan, start.rank).node
        world_size = plan.rendezvous.nodes * plan.rendezvous.procs_per_node
        nearest = [
            some[0] for some in snapshot_policy.sources(start.copies, node, start.rank, world_size)
        ]
        self._parts = shard_writer.plan_files(client, nearest)
        self._readers: dict[str, dict[Chunk, SnapshotReader]] = {}  # by path and chunk
        for part in self._parts:
            reader = SnapshotReader(client, part.copies[0], part.manifest)
            for path in part.paths:
                self._readers.setdefault(path, {})[part.manifest.entries[path].chunk] = reader

    def metadata(self) -> Metadata:
        return shard_writer.metadata_of(self._parts)

    def chunks(self, path: str) -> list[Chunk]:
        return list(self._readers[path])

    def read(self, reads: list[ChunkRead]) -> None:
        for read in reads:
            self._readers[read.path][read.saved].read([read])

    def blob(self, index: MetadataIndex) -> bytes:
        [saved] = self.chunks(index.fqn)
        data = torch.empty(saved.sizes, dtype=torch.uint8)
        self.read([ChunkRead(index.fqn, saved, saved, data)])
        return data.numpy().tobytes()


class _TieredReader(dcp.StorageReader):
    def __init__(self, start: RestoreSource) -> None:
        assert isinstance(start, MemorySource | DiskSource)
        self._start = start

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise BadInput(
                f"dcp.load: checkpoint_id is {checkpoint_id!r}, but regrow.storage_reader finds "
                "the state itself. Leave it out, and name another with `regrow run --from`."
            )

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with reading(self._start.plan) as client:
            return self._entries(client).metadata()

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # A snapshot has never left this run's memory, so its pickles can be trusted.
        loader = (
            planner if isinstance(self._start, MemorySource) else safe_pickle.SafePlanner(planner)
        )
        with reading(self._start.plan) as client:
            entries = self._entries(client)
            for item in plan.items:
                if item.type == LoadItemType.BYTE_IO:
                    loader.load_bytes(item, io.BytesIO(entries.blob(item.storage_index)))
                elif item.lengths.numel():
                    index, target = item.storage_index, planner.resolve_tensor(item)
                    offsets = map(operator.add, index.offset or (), item.storage_offsets)
                    wanted = {
                        index.fqn: (Chunk(tuple(offsets), tuple(item.lengths)), target.detach())
                    }
                    for _, reads in plan_reads([entries], wanted, "the save does not have all of"):
                        entries.read(reads)
                    planner.commit_tensor(item, target)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def _entries(self, client: SnapshotClient) -> _InMemory | CheckpointReader:
        start = self._start
        if isinstance(start, MemorySource):
            return _InMemory(start, client)
        return CheckpointReader(
            start.folder, start.marker, snapshot_address_of(start.plan, start.owner), client
        )
