"""Replicates or shards a recipe's model, loads it from rank 0, and gathers it back."""

import os
from collections import Counter
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from regrow.core.config.recipe_spec import RecipeSpec, ShardingLayout
from regrow.training.api.run import Run
from regrow.training.distributed import transfer
from regrow.training.state import shards

Weights = dict[str, torch.Tensor]


def choose_layout(recipe: RecipeSpec, model: nn.Module, run: Run) -> ShardingLayout:
    """Choose the parallel strategy. Rank 0 decides, as the ranks' memories may differ."""
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if run.device.type == "cuda":
        memory = torch.cuda.get_device_properties(run.device).total_memory
    else:
        memory = psutil.virtual_memory().total // node_size
    layout = recipe.layout(
        weight_bytes=sum(one.nbytes for one in model.parameters()),
        trained=sum(one.numel() for one in model.parameters() if one.requires_grad),
        memory=memory,
        world_size=run.world_size,
        node_size=node_size,
    )
    return ShardingLayout(*transfer.from_rank_zero(layout))


def parallelize(model: nn.Module, layout: ShardingLayout, run: Run, *, bf16: bool) -> nn.Module:
    """Shard or wrap an empty model and allocate its memory. Returns the module to call."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    names = {id(one): name for name, one in model.named_parameters()}
    ties = {name: names[id(one)] for name, one in model.named_parameters(remove_duplicate=False)}
    if layout.is_sharded:
        _shard(model, layout, run, bf16=bf16)
    model.to_empty(device=run.device)
    for name, buffer in buffers.items():
        _set(model, name, buffer.to(run.device))
    for name, first in ties.items():
        if name != first:
            _set(model, name, model.get_parameter(first))
    if layout.strategy != "ddp":
        return model
    # `run.steps` makes the ranks alike. Text alone leaves a model's vision tower unused.
    return DistributedDataParallel(model, init_sync=False, find_unused_parameters=True)


def _set(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def _shard(model: nn.Module, layout: ShardingLayout, run: Run, *, bf16: bool) -> None:
    shape = {"replicate": run.world_size // layout.shards, "shard": layout.shards}
    if layout.strategy == "fsdp":
        del shape["replicate"]
    mesh = init_device_mesh(run.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    # The inputs are left as they are, so that rotary tables keep their precision.
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False
    )
    for module in (*_blocks(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _blocks(model: Any) -> list[nn.Module]:
    """List the layers that are gathered one at a time.

    One with tied weights stays with the root.
    """
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    kinds = model._no_split_modules or ()
    return [
        module
        for module in reversed(list(model.modules()))
        if type(module).__name__ in kinds and all(uses[id(one)] == 1 for one in module.parameters())
    ]


@torch.no_grad()
def fill(model: nn.Module, weights: Weights | None, layout: ShardingLayout) -> None:
    """Load rank 0's `weights` on all ranks. No device holds over one tensor beyond its share."""
    for name, own in model.state_dict().items():
        if not layout.is_sharded:  # `run.steps` hands rank 0's copy on
            if weights:
                own.copy_(weights[name])
            continue
        whole = torch.empty(own.shape, dtype=own.dtype, device=own.device)
        if weights:
            whole.copy_(weights[name])
        dist.broadcast(whole, 0)
        if isinstance(own, DTensor):
            whole = distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)
        own.copy_(whole)


@torch.no_grad()
def gather(model: nn.Module, run: Run) -> Weights:
    """Collect the weights in rank 0's host memory. Every rank must call this."""
    for module in model.modules():  # after an evaluation, the root is still gathered in bf16
        if isinstance(module, FSDPModule):
            module.reshard()
    weights = {}
    for name, own in model.state_dict().items():
        whole = shards.gathered(own)
        if run.rank == 0:
            weights[name] = whole.to("cpu", copy=True)
    return weights
