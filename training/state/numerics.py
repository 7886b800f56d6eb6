"""Checks many tensors at once: whether they are finite, and what their bits add up to."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from regrow.training.state import shards

_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**24  # a sum in int64 copies its input


def _values(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    found = [shards.local(one).detach() for one in tensors if one is not None]
    found = [one.coalesce().values() if one.is_sparse else one for one in found]
    return [torch.view_as_real(one) if one.is_complex() else one for one in found]


def are_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether no tensor holds NaN or Inf on this rank."""
    floats = [one for one in _values(tensors) if one.is_floating_point() and one.numel()]
    if not floats:
        return True
    # A sum is far quicker than a look at each value, but it can overflow.
    if all(one.is_cpu for one in floats):
        quick = sum(one.sum().item() for one in floats)
    else:
        quick = torch.nn.utils.get_total_norm(floats).item()
    return math.isfinite(quick) or all(bool(one.isfinite().all()) for one in floats)


def part_of(tensors: Sequence[torch.Tensor], part: int, parts: int) -> list[torch.Tensor]:
    """Returns one of `parts` equal slices of the tensors, so that ranks can divide a check."""
    total, start, found = sum(one.numel() for one in tensors), 0, []
    low, high = total * part // parts, total * (part + 1) // parts
    for one in tensors:
        end = start + one.numel()
        if max(start, low) < min(end, high):
            cut = not one.is_sparse and one.is_contiguous() and (start < low or high < end)
            found.append(one.view(-1)[max(low - start, 0) : high - start] if cut else one)
        start = end
    return found


def find_non_finite(tensors: Mapping[str, torch.Tensor], weights: Collection[str]) -> str | None:
    """Returns the path of a snapshot's first weight or optimizer state that is not finite.

    An optimizer can go on with Inf in its state, but not with NaN.
    """
    for path, tensor in tensors.items():
        is_weight = path in weights
        non_finite = (is_weight or path.startswith("optimizer.")) and not are_finite([tensor])
        if non_finite and (is_weight or bool(_values([tensor])[0].isnan().any())):
            return path
    return None


def checksum(tensors: Iterable[torch.Tensor | None]) -> str:
    """Returns a checksum that any one flipped bit changes.

    It is computed on the tensors' device.
    """
    sums = [
        chunk.sum(dtype=torch.int64)
        for one in _values(tensors)
        for chunk in one.contiguous()
        .view(-1)
        .view(_INTEGER_TYPES[one.element_size()])
        .split(_CHUNK)
    ]
    return hashlib.sha256(repr([int(one) for one in sums]).encode()).hexdigest()[:16]
