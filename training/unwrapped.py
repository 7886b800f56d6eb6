"""Trained parameters that DDP or FSDP does not reduce, such as a head beside the model."""

import gc
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from regrow.core.errors import BadInput
from regrow.training import torch_compat
from regrow.training.group import Place
from regrow.training.mesh import Mesh


def wrappers_of(parameters: Iterable[torch.Tensor]) -> list[DistributedDataParallel]:
    """A module does not know its wrapper, so the only way to find one is to look everywhere."""
    own = set(parameters)
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:  # grows as subclasses are found
        kinds += type.__subclasses__(kind)
    # An instance refers to its class, and this search runs in C.
    found = (one for one in gc.get_referrers(*kinds) if type(one) in kinds)
    return [one for one in found if own & set(one.parameters())]


def reduced_by(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """DDP reduces what was trainable when it was made, whatever has been unfrozen since."""
    trainable: list[torch.Tensor] = [one for one in wrapper.parameters() if one.requires_grad]
    totals = len(trainable), sum(one.nbytes for one in trainable)
    if torch_compat.ddp_parameter_totals(wrapper) == totals:
        return trainable
    return torch_compat.ddp_parameters(wrapper)


@torch.no_grad()
def average(parameters: Sequence[torch.Tensor], place: Place, mesh: Mesh) -> None:
    """Over the ranks that have batches of their own, as a wrapper does. All get a gradient."""
    double = any(one.dtype == torch.float64 for one in parameters)
    sizes = [one.numel() for one in parameters]
    row = torch.zeros(
        sum(sizes), dtype=torch.float64 if double else torch.float32, device=place.wire
    )
    for one, cells in zip(parameters, row.split(sizes), strict=True):
        if one.is_complex() or (one.grad is not None and one.grad.is_sparse):
            raise BadInput(
                "run.steps: a parameter outside the model's wrapper has a sparse or complex "
                "gradient, which Regrow cannot sum. Put it in a module that DDP wraps."
            )
        if one.grad is not None and mesh.leads:
            cells.view_as(one).copy_(one.grad)
    dist.all_reduce(row.div_(mesh.layout.data_size))
    for one, cells in zip(parameters, row.split(sizes), strict=True):
        one.grad = torch.empty_like(one).copy_(cells.view_as(one))
