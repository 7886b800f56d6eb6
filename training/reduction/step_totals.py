"""What is summed across micro-batches beside the gradients: loss, weight, flags and buffers.

Every micro-batch starts from the buffers that the step started with, so that none depends on which
micro-batches its rank ran before it. The exception is a script that has collectives there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from regrow.training import torch_compat
from regrow.training.distributed import transfer
from regrow.training.state import numerics
from regrow.training.state.encoding import decode, encode

_WEIGHT, _LOSS, _SAMPLES, _MOVED, _NOT_FINITE, _FLAGS = range(6)


@dataclass(frozen=True)
class MicroBatchRecord:
    """What one micro-batch adds to its step. `index` is None for padding, which adds nothing."""

    index: int | None
    samples: int
    weight: float
    loss: torch.Tensor
    outcome: int = 0  # the outcome of a stream's micro-batch, which every rank must learn
    collective: bool = False  # the script called a collective for it


class StepFlags(NamedTuple):
    """Requests that any rank can raise. They travel with the gradients, at no extra collective."""

    stop: bool
    audit: bool  # audit the next step
    save: bool = False  # save a sharded model's checkpoint after this step
    busy: bool = False  # the last snapshot is still being copied
    failed: bool = False  # the last snapshot has failed
    over_budget: bool = False  # the budget does not yet allow the next snapshot


_FIXED = _FLAGS + len(StepFlags._fields)


class StepTotals(NamedTuple):
    """The sums over all micro-batches of a pass, the same on every rank."""

    weight: float
    loss: float
    flags: StepFlags
    outcomes: list[int]  # by micro-batch
    gradients_finite: bool
    buffers_finite: bool

    @property
    def loss_finite(self) -> bool:
        return math.isfinite(self.loss) or not self.weight


@dataclass
class _Buffer:
    module: nn.Module
    name: str
    start: torch.Tensor

    @property
    def now(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.name)
        return tensor

    def set(self, value: torch.Tensor) -> None:
        if self.now.shape == value.shape:
            self.now.copy_(value)
        else:
            setattr(self.module, self.name, value.to(self.now.device, copy=True))


class StepAccumulator:
    """Packs each micro-batch's loss, weight and buffer changes into a tensor to be summed.

    BatchNorm's statistics move by the mean of the micro-batches' changes, weighted by samples. Any
    other buffer ends as the first micro-batch left it. But a collective lets a buffer see all
    ranks' batches. After one, each batch goes on from the last, and rank 0's last wins, as in DDP.
    """

    def __init__(self, model: nn.Module, outcomes: int = 0) -> None:
        self._averaged: list[_Buffer] = []
        self._others: list[_Buffer] = []
        self._moved: dict[int, torch.Tensor] = {}
        self._chained = self._has_first = False
        for module in model.modules():
            if not torch_compat.own_buffers(module):
                continue
            for name, tensor in module.named_buffers(recurse=False):
                if name not in torch_compat.non_persistent_buffers(module):  # those are caches
                    kind = self._averaged if torch_compat.is_batch_norm(module) else self._others
                    kind.append(_Buffer(module, name, tensor.detach().clone()))
        self._sizes = [buffer.start.numel() for buffer in self._averaged]
        self._counts = _FIXED + outcomes  # the elements before the buffers' changes
        self.size = self._counts + sum(self._sizes)

    @torch.no_grad()
    def write(self, row: torch.Tensor, record: MicroBatchRecord) -> None:
        """Write the micro-batch's numbers into `row`, and restore the buffers."""
        row.zero_()
        if record.index is not None and record.outcome:
            row[_FIXED + record.index] = record.outcome
        if record.index is not None:
            row[_WEIGHT], row[_SAMPLES] = record.weight, record.samples
            if record.weight:  # the mean over no tokens is NaN
                row[_LOSS] = record.loss.to(row) * record.weight
            for buffer, segment in self._changes(row):
                segment.copy_((buffer.now - buffer.start).view(-1)).mul_(record.samples)
        self._chained |= record.collective
        self._has_first |= record.index == 0
        counts = self._has_first and (record.index == 0 or (self._chained and record.samples > 0))
        if counts and self._others:
            self._moved = {
                number: buffer.now.clone()
                for number, buffer in enumerate(self._others)
                if not torch.equal(buffer.now, buffer.start)
            }
            row[_MOVED] = len(self._moved)
        for buffer in self._averaged + ([] if self._chained else self._others):
            buffer.set(buffer.start)

    def has_moved(self) -> bool:
        """Whether a buffer other than BatchNorm's has changed."""
        return not all(torch.equal(buffer.now, buffer.start) for buffer in self._others)

    @torch.no_grad()
    def restore(self) -> None:
        """Restore every buffer to its value at the start of the pass."""
        for buffer in self._averaged + self._others:
            buffer.set(buffer.start)

    @staticmethod
    def raise_flags(row: torch.Tensor, flags: StepFlags, *, finite: bool = True) -> None:
        """Write this rank's flags into `row`."""
        if any(flags) or not finite:
            row[_NOT_FINITE:_FIXED] = torch.tensor([not finite, *flags])

    @torch.no_grad()
    def apply(self, row: torch.Tensor) -> StepTotals:
        """Update the buffers from `row`, the sum over all micro-batches, and return the totals."""
        counts = row[: self._counts].tolist()
        weight, loss, samples, moved, not_finite, *flags = counts[:_FIXED]
        for buffer, segment in self._changes(row):
            change = (segment / samples).view_as(buffer.start)
            change = change if buffer.start.is_floating_point() else change.round()
            buffer.set(buffer.start + change.to(buffer.start))
        for buffer in self._others if self._chained else ():
            buffer.set(buffer.start)
        if moved:
            sent = transfer.from_rank_zero(encode(self._moved, "buffers", None))
            for number, value in decode(sent, {}).items():
                self._others[number].set(value)
        return StepTotals(
            weight=weight,
            loss=loss / weight if weight else math.nan,
            flags=StepFlags(*(votes > 0 for votes in flags)),
            outcomes=list(map(int, counts[_FIXED:])),
            gradients_finite=not not_finite,
            buffers_finite=not self._averaged or numerics.are_finite([row[self._counts :]]),
        )

    def _changes(self, row: torch.Tensor) -> Iterable[tuple[_Buffer, torch.Tensor]]:
        segment = row[self._counts :].split(self._sizes) if self._averaged else ()
        return zip(self._averaged, segment, strict=True)
