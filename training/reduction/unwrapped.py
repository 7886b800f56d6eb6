"""Averages the gradients that DDP or FSDP does not reduce, such as a head's beside the model."""

import gc
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.distributed.mesh import Mesh
from regrow.training.distributed.process_group import RankInfo


def wrappers_of(parameters: Iterable[torch.Tensor]) -> list[DistributedDataParallel]:
    """Find the DDP wrappers around these parameters, which do not know of them, through `gc`."""
    own = set(parameters)
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:  # grows as subclasses are found
        kinds += type.__subclasses__(kind)
    # An instance refers to its class, and this search runs in C.
    found = (one for one in gc.get_referrers(*kinds) if type(one) in kinds)
    return [one for one in found if own & set(one.parameters())]


def reduced_by(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """Return what a DDP wrapper reduces: the parameters that were trainable when it was made."""
    trainable: list[torch.Tensor] = [one for one in wrapper.parameters() if one.requires_grad]
    totals = len(trainable), sum(one.nbytes for one in trainable)
    if torch_compat.ddp_parameter_totals(wrapper) == totals:
        return trainable
    return torch_compat.ddp_parameters(wrapper)


@torch.no_grad()
def average(parameters: Sequence[torch.Tensor], rank_info: RankInfo, mesh: Mesh) -> None:
    """Average the gradients over the data-parallel ranks. Every parameter ends with one."""
    double = any(one.dtype == torch.float64 for one in parameters)
    sizes = [one.numel() for one in parameters]
    row = torch.zeros(
        sum(sizes), dtype=torch.float64 if double else torch.float32, device=rank_info.comm_device
    )
    for one, segment in zip(parameters, row.split(sizes), strict=True):
        if one.is_complex() or (one.grad is not None and one.grad.is_sparse):
            raise BadInput(
                "run.steps: a parameter outside the model's wrapper has a sparse or complex "
                "gradient, which Regrow cannot sum. Put it in a module that DDP wraps."
            )
        if one.grad is not None and mesh.leads:
            segment.view_as(one).copy_(one.grad)
    dist.all_reduce(row.div_(mesh.layout.data_size))
    for one, segment in zip(parameters, row.split(sizes), strict=True):
        one.grad = torch.empty_like(one).copy_(segment.view_as(one))
