"""Reads how a model is spread over the ranks, and refuses what Regrow could not recover."""

import hashlib
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from regrow.core.common.errors import BadInput
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.training import torch_compat
from regrow.training.distributed import transfer
from regrow.training.distributed.process_group import RankInfo
from regrow.training.state import shards
from regrow.training.state.snapshot import Snapshot

_HANDLED = "Regrow handles fully_shard over all ranks, also as HSDP and over tensor parallelism."


@dataclass(frozen=True)
class Mesh:
    """A model's `ParallelLayout`, with the FSDP modules and process groups that carry it out."""

    layout: ParallelLayout
    units: list[Any] = field(default_factory=list)  # the modules that `fully_shard` was given
    # The ranks that work on one micro-batch with this one, along each axis that has any.
    tensor_groups: list[dist.ProcessGroup] = field(default_factory=list)

    @property
    def leads(self) -> bool:
        """Whether this is the first of the ranks that share a micro-batch, and so counts it."""
        return all(group.rank() == 0 for group in self.tensor_groups)

    def reshard(self) -> None:
        """Free the gathered weights that FSDP may keep after a forward pass with no backward."""
        for unit in self.units:
            unit.reshard()

    def equalize(self, tensor: torch.Tensor) -> None:
        """Give all ranks that hold the same shard of `tensor` the first one's values."""
        if not shards.is_sharded(tensor):
            return
        mesh, held = tensor.device_mesh, shards.local(tensor)
        axes = [axis for axis, one in enumerate(tensor.placements) if one.is_replicate()]
        groups = [mesh.get_group(axis) for axis in axes]
        groups += self.tensor_groups if mesh.size() < dist.get_world_size() else []
        for group in groups if held.numel() else ():
            sent = held.to(mesh.device_type).contiguous()
            dist.broadcast(sent, group=group, group_src=0)
            held.copy_(sent)


def read_mesh(model: nn.Module, group: dist.ProcessGroup | None, rank_info: RankInfo) -> Mesh:
    """Derive the layout from the model. `group` is the data-parallel group given to `run.data`."""
    if any(type(one).__name__ == "FullyShardedDataParallel" for one in model.modules()):
        raise BadInput(f"run.steps: the model is wrapped in the first FSDP. {_HANDLED}")
    if "torch.distributed.fsdp" in sys.modules:  # as in `shards.clear_mesh_caches`
        torch_compat.require_for_sharding()
    units = [one for one in model.modules() if torch_compat.is_fsdp_unit(one)]
    given = set(dist.get_process_group_ranks(group or dist.group.WORLD))
    if not units:
        _require_whole(model, len(given), rank_info)
        return Mesh(ParallelLayout(data_size=rank_info.world_size, data_rank=rank_info.rank))
    Mesh(ParallelLayout(), units).reshard()
    ranks = _data_ranks(model, units)
    if given != set(ranks):
        has = f"run.data's `group` has {len(given)}" if group else "run.data has no `group`"
        raise BadInput(
            f"run.steps: fully_shard averages the gradients over ranks {sorted(ranks)}, but {has}"
            ". Pass those ranks as `group`: mesh['dp'].get_group() under tensor parallelism, "
            "and otherwise nothing."
        )
    for name, parameter in model.named_parameters():
        shards.chunk_of(parameter, name)
    layout = ParallelLayout(
        data_size=len(ranks),
        data_rank=ranks.index(rank_info.rank),
        ranks_per_batch=rank_info.world_size // len(ranks),
        sharded=True,
    )
    return Mesh(layout, units, _tensor_groups(model, ranks, rank_info))


def read_mesh_alone(model: nn.Module, device: torch.device) -> Mesh:
    """Derive the layout of a model whose script shares out the samples itself."""
    rank_info = RankInfo(dist.get_rank(), dist.get_world_size(), device)
    if any(type(one).__name__ == "FullyShardedDataParallel" for one in model.modules()):
        return read_mesh(model, None, rank_info)  # which refuses it
    units = [one for one in model.modules() if torch_compat.is_fsdp_unit(one)]
    sharded = bool(units) or any(map(shards.is_sharded, model.parameters()))
    if sharded:
        torch_compat.require_for_sharding()
    layout = ParallelLayout(rank_info.world_size, rank_info.rank, sharded=sharded)
    return Mesh(layout, units)


def divide_snapshot(
    layout: ParallelLayout, snapshot: Snapshot, rank: int, procs_per_node: int
) -> ParallelLayout:
    """Add to `layout` which part of each snapshot this rank copies. Every rank calls.

    Each node keeps a whole copy of a replica, so its ranks divide that among them.
    """
    if not snapshot.shards:
        return layout.with_replica_split(procs_per_node, rank)
    own = hashlib.sha256(repr(sorted(snapshot.shards.items())).encode()).hexdigest()[:16]
    return layout.with_shards(transfer.from_all(own), rank)


def _require_whole(model: nn.Module, data_size: int, rank_info: RankInfo) -> None:
    for name, parameter in model.named_parameters():
        if shards.is_sharded(parameter):
            raise BadInput(
                f"run.steps: `{name}` is a DTensor, but fully_shard was not called on the model. "
                f"{_HANDLED} Call it last, even with a mesh of one rank."
            )
    if data_size != rank_info.world_size:
        raise BadInput(
            f"run.data: `group` has {data_size} of the {rank_info.world_size} ranks, but each rank "
            "holds the whole model. Leave `group` out."
        )


def _data_ranks(model: nn.Module, units: list[Any]) -> list[int]:
    groups = [group for unit in units for group in torch_compat.fsdp_parameter_groups(unit)]
    managed = {id(one) for parameters, _ in groups for one in parameters}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise BadInput(
                f"run.steps: `{name}` is on the meta device. Call model.to_empty(device=run.device)"
                " after fully_shard, and before building the optimizer."
            )
        if parameter.requires_grad and id(parameter) not in managed:
            raise BadInput(
                f"run.steps: `{name}` is outside every fully_shard, so nothing would reduce its "
                "gradient. Call fully_shard on the whole model last, and ignore no parameter "
                "that is trained."
            )
    meshes = [ranks for _, ranks in groups]
    if len({frozenset(ranks) for ranks in meshes}) != 1:
        raise BadInput(
            "run.steps: the model's parts are sharded over different ranks, as under expert "
            f"parallelism. {_HANDLED} Give every fully_shard a mesh of the same ranks."
        )
    return sorted(meshes[0])


def _tensor_groups(
    model: nn.Module, data: list[int], rank_info: RankInfo
) -> list[dist.ProcessGroup]:
    if len(data) == rank_info.world_size:
        return []
    for parameter in filter(shards.is_sharded, model.parameters()):
        if (mesh := parameter.device_mesh).size() == rank_info.world_size:
            return [
                group
                for group in mesh.get_all_groups()
                if group.size() > 1
                and len(set(dist.get_process_group_ranks(group)) & set(data)) == 1
            ]
    raise BadInput(
        f"run.steps: the model is sharded over {len(data)} of the {rank_info.world_size} ranks, "
        f"and no parameter spans the rest, as under pipeline parallelism. {_HANDLED}"
    )
