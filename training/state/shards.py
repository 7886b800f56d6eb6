"""Finds and builds the part of a DTensor that this rank holds."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist

from regrow.core.checkpoint.chunking import Chunk
from regrow.core.common.errors import BadInput
from regrow.training import torch_compat

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_chunks: dict[Any, Chunk] = {}


class Shard(NamedTuple):
    """Where a rank's local tensor lies in the full one."""

    chunk: Chunk
    shape: tuple[int, ...]  # of the whole tensor


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    """Whether this is a DTensor.

    The module is slow to import, and a script that has not imported it has no DTensor.
    """
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a DTensor, or a plain tensor as it is."""
    return torch_compat.dtensor_local(tensor) if is_sharded(tensor) else tensor


def chunk_of(tensor: torch.Tensor, name: str) -> Chunk:
    """Returns the chunk of `tensor` that this rank holds. `name` is for the error message."""
    if not is_sharded(tensor):
        return Chunk.whole(tensor.shape)
    spec = torch_compat.dtensor_spec(tensor)
    if (chunk := _chunks.get(spec)) is None:
        chunk = _chunks[spec] = _find_chunk(tensor, name)
    return chunk


def _find_chunk(tensor: "DTensor", name: str) -> Chunk:
    held = torch_compat.dtensor_local(tensor)
    if type(held) is torch.Tensor and not any(one.is_partial() for one in tensor.placements):
        [listed] = torch_compat.dtensor_chunks(tensor)
        if listed.sizes == held.shape or not (held.numel() or listed.sizes.numel()):
            return Chunk(tuple(listed.offsets), tuple(held.shape))
    raise BadInput(
        f"run.steps: `{name}` is a DTensor of {type(held).__name__} with the placements "
        f"{tensor.placements}, which Regrow cannot save. Each rank must hold one block of it, "
        "in a plain tensor, as with Shard and Replicate."
    )


def split(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Shard]]:
    """Returns the local tensors, and where those that are shards lie."""
    shards = {
        path: Shard(chunk_of(one, path), tuple(one.shape))
        for path, one in tensors.items()
        if is_sharded(one)
    }
    return {path: local(one) for path, one in tensors.items()}, shards


def shard_like(model: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of `whole`, if `model` is sharded. It runs no collective."""
    if not is_sharded(model) or model.shape != whole.shape:
        return whole
    part = torch.empty_like(model.detach(), dtype=whole.dtype)
    if local(part).numel():
        local(part).copy_(whole[chunk_of(model, "").within(Chunk.whole(whole.shape))])
    return part


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the full tensor on every rank. Over gloo, `full_tensor` crashes for a GPU's."""
    if not is_sharded(tensor):
        return tensor
    if "nccl" in dist.get_backend_config():
        return tensor.full_tensor()
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype)
    if local(tensor).numel():
        whole[chunk_of(tensor, "").within(Chunk.whole(whole.shape))] = local(tensor).detach().cpu()
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():  # as bytes, so that each value keeps its bits
            dist.all_reduce(
                whole.view(-1).view(torch.uint8), group=tensor.device_mesh.get_group(axis)
            )
    return whole.to(tensor.device)


def clear_mesh_caches() -> None:
    """Clears DTensor's caches, which would hand a new generation the old mesh.

    Meshes of the same shape compare equal. The old one has a dead group and, if this worker's rank
    has changed, the wrong coordinate.
    """
    if not _chunks and "torch.distributed.fsdp" not in sys.modules:
        return
    _chunks.clear()
    torch_compat.clear_dtensor_caches()
