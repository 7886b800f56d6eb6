"""`regrow.storage_writer`, which lets `dcp.save` write to Regrow's memory and storage tiers."""

import io
import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from regrow.core.checkpoint import layout
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.common.errors import BadInput
from regrow.training.api.dcp_adapter import DcpAdapter, current_adapter
from regrow.training.checkpoint.memory.manifest import SnapshotManifest, entries_of, lay_out
from regrow.training.data.base import whole_number
from regrow.training.runtime.session import standalone_output_dir
from regrow.training.state.encoding import Tensors
from regrow.training.state.shards import Shard
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata


def storage_writer(step: int) -> dcp.StorageWriter:
    """Return a writer for one `dcp.save` or `dcp.async_save`. Call it on every rank.

    `step` must rise from save to save. The state goes to the node's memory and to its buddy's. At
    each `checkpoints.every`, and when the job ends, it also becomes a checkpoint. Outside `regrow
    run` it goes straight to disk.
    """
    step = whole_number("regrow.storage_writer: step", step, least=0)
    if adapter := current_adapter():
        adapter.begin_save(step)
        return _TieredWriter(adapter, step)
    return dcp.FileSystemWriter(standalone_output_dir() / "checkpoints" / layout.folder_name(step))


class _TieredWriter(dcp.StorageWriter):
    def __init__(self, adapter: DcpAdapter, step: int) -> None:
        self._adapter = adapter
        self._step = step

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise BadInput(
                f"dcp.save: checkpoint_id is {checkpoint_id!r}, but regrow.storage_writer writes "
                "to the job's checkpoints.path. Leave it out."
            )

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        adapter = self._adapter
        if len(plans) != adapter.world_size or adapter.rank != 0:
            raise BadInput(
                f"regrow.storage_writer: {len(plans)} of the {adapter.world_size} ranks take part "
                f"in this save, led by rank {adapter.rank}. Call dcp.save on all, with its "
                "defaults."
            )
        return [replace(plan, storage_data=adapter.keep) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        tensors, manifest = self._resolve(plan, planner)
        done = self._adapter.store_snapshot(tensors, manifest, plan.storage_data)
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(""), lay_out(tensors)[1], done)])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        outcomes = {one.storage_data for of_rank in results for one in of_rank}
        self._adapter.finish_save(self._step, outcomes)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def _resolve(self, plan: SavePlan, planner: SavePlanner) -> tuple[Tensors, SnapshotManifest]:
        tensors: Tensors = {}
        shards, blobs = {}, []
        for item in plan.items:
            path, data = item.index.fqn, planner.resolve_data(item)
            if path in tensors:
                raise BadInput(f"regrow.storage_writer: a rank has two shards of `{path}`.")
            if isinstance(data, io.BytesIO):
                tensors[path] = torch.frombuffer(bytearray(data.getvalue()), dtype=torch.uint8)
                blobs.append(path)
            else:
                assert item.tensor_data
                chunk, tensors[path] = item.tensor_data.chunk, data.detach()
                region = Chunk(tuple(chunk.offsets), tuple(data.shape))
                shards[path] = Shard(region, tuple(item.tensor_data.size))
        metadata = SnapshotMetadata(step=self._step, schedule={}, parts={}, values=SavedValues())
        snapshot, nesting = Snapshot(metadata, tensors, shards), plan.planner_data or {}
        return tensors, SnapshotManifest(
            metadata=snapshot.described(),
            entries=entries_of(snapshot, tensors),
            blobs=blobs,
            nesting={path: list(nesting[path]) for path in tensors if path in nesting},
        )
