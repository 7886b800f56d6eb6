"""Exact reduction: gradients summed in one fixed tree, for the same bits on any number of ranks."""

import itertools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from regrow.core.common.errors import BadInput
from regrow.core.data import sum_tree
from regrow.training.distributed.mesh import Mesh
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction.exchange import GradientExchange
from regrow.training.reduction.overlap import GradientGuard, backward_in_order
from regrow.training.reduction.script_collectives import ScriptCollectives
from regrow.training.reduction.step_totals import (
    MicroBatchRecord,
    StepAccumulator,
    StepFlags,
    StepTotals,
)
from regrow.training.reduction.trained_parameters import TrainedParameters
from regrow.training.state import numerics
from regrow.training.util import devices, memory_pages

BUCKET_BYTES = 8 * 2**20
# Where a gradient lies in memory can change how a kernel that reads it rounds.
_ALIGNMENT = 128


class ExactReducer:
    """Sums the micro-batches' gradients in an order that does not depend on the world size.

    A micro-batch becomes one flat tensor, its row: which gradients exist, the accumulator's
    numbers, and the gradients. A backward pass fills the row from its end. In a rank's last pass,
    each bucket but the first is sent as soon as it is full. If a gradient changes after that, the
    exchange is repeated.
    """

    def __init__(self, trained: TrainedParameters, rank_info: RankInfo, mesh: Mesh) -> None:
        self.trained = trained
        self.collectives = ScriptCollectives(mesh, lambda count: count // rank_info.world_size)
        self._rank_info = rank_info
        self._free_rows: list[torch.Tensor] = []
        self._result = torch.empty(0)
        self._offsets: list[int] = []  # where each gradient starts in a row
        self._exchange_for: int | None = None  # the number of micro-batches
        self._sends_early = rank_info.world_size > 1 and rank_info.device == rank_info.comm_device
        self._last = False
        devices.use_repeatable_kernels(rank_info.device)

    def own_indices(self, count: int) -> list[int | None]:
        """Return the indices of this rank's micro-batches, in a step that has `count`."""
        return list(sum_tree.share(count, self._rank_info.rank, self._rank_info.world_size))

    def needs_batch(self, *, last: bool) -> bool:
        """Whether a micro-batch that has no samples must be padded, and not left out."""
        return False

    def begin(
        self, count: int, *, first: bool, with_outcomes: bool = False, disputed: bool = False
    ) -> list[int | None]:
        """Start a pass over `count` micro-batches, and return this rank's."""
        self._count = count
        self._owned = sum_tree.share(count, self._rank_info.rank, self._rank_info.world_size)
        self._subtrees = sum_tree.subtrees(range(count), self._owned)
        self._sums: list[torch.Tensor] = []
        self._addends: list[torch.Tensor] = []  # earlier sums, which go into the newest
        self._sent: dict[int, GradientGuard] = {}
        self._stale: tuple[list[torch.Tensor | None], float] | None = None
        self._accumulator = StepAccumulator(
            nn.ModuleList(self.trained.modules()), count * with_outcomes
        )
        self.parameters = self.trained.begin_pass(first=first)
        self._plan_buffers()
        if not first:  # the script may have kept the last pass's gradients, which are views of it
            self._result = torch.zeros_like(self._result)
        self._unsent = len(self._buckets)
        return self.own_indices(count)

    def around(self, *, last: bool) -> AbstractContextManager[None]:
        """Wrap one micro-batch's forward and backward pass."""
        self._last = last
        return nullcontext()

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        """Run one micro-batch's backward pass. The last one also starts sending buckets."""
        if not (self._last and self._may_send_early()):
            loss.backward()
            return
        self._open_row(self._owned[-1])
        first = next(at for at, end in enumerate(self._offsets[1:]) if end > self._buckets[1].start)

        def take(number: int) -> None:
            at = first + number
            self._write(at, self.parameters[at].grad, weight)
            self._sent[at] = GradientGuard(self.parameters[at].grad)
            while self._unsent > 1 and self._buckets[self._unsent - 1].start >= self._offsets[at]:
                self._send_next()

        backward_in_order(loss, self.parameters[first:], take)

    @torch.no_grad()
    def add(self, record: MicroBatchRecord) -> None:
        """Move a finished micro-batch's gradients into this rank's partial sums."""
        assert record.index is not None
        if not self._sent:
            self._open_row(record.index)
        gradients = [parameter.grad for parameter in self.parameters]
        if not all(guard.is_unchanged(gradients[at]) for at, guard in self._sent.items()):
            self._stale = gradients, record.weight
        for at, parameter in enumerate(self.parameters):
            if at not in self._sent:
                self._write(at, gradients[at], record.weight)
            parameter.grad = None
        self._sent = {}
        header_flags, totals_row = self._header(self._sums[-1])
        header_flags.copy_(
            torch.tensor([bool(self._stale), *(one is not None for one in gradients)])
        )
        self._accumulator.write(totals_row, record)
        self._add_earlier_sums(slice(self._buckets[self._unsent - 1].stop))
        if not self._stale:
            self._free_rows += self._addends

    @torch.no_grad()
    def finish(self, flags: StepFlags) -> StepTotals:
        """Exchange the sums, and leave the global mean in each parameter's `.grad`."""
        if self._sums:
            self._accumulator.raise_flags(self._header(self._sums[0])[1], flags)
        if self._rank_info.world_size == 1:
            self._result, self._sums[0] = self._sums[0], self._result
        else:
            self._exchange_the_rest()
        header_flags, totals_row = self._header(self._result)
        stale, *used = header_flags.tolist()
        if stale:
            self._exchange_again()
        self._free_rows += self._sums
        totals = self._accumulator.apply(totals_row)
        gradients = self._result[self._offsets[0] : self._offsets[-1]].div_(totals.weight or 1)
        pieces = gradients.split(self._sizes)
        for parameter, segment, uses in zip(self.parameters, pieces, used, strict=True):
            # With no gradient at all the optimizer skips a parameter, as it would in one process.
            parameter.grad = _shaped_like(parameter, segment) if uses else None
        rounded = [one.grad for one in self.parameters if one.dtype != gradients.dtype]
        return totals._replace(gradients_finite=numerics.are_finite([gradients, *rounded]))

    def own_part_is_finite(self) -> bool:
        """Whether this rank's own contribution to the last pass was free of NaN and Inf."""
        return numerics.are_finite(self._sums if self._rank_info.world_size > 1 else [self._result])

    def discard_gradients(self) -> None:
        """Drop the gradients of an audit's micro-batch."""
        self.trained.clear()

    def has_moved_buffers(self) -> bool:
        return self._accumulator.has_moved()

    def restore_buffers(self) -> None:
        self._accumulator.restore()

    def _plan_buffers(self) -> None:
        rank_info = self._rank_info
        self._sizes = [parameter.numel() for parameter in self.parameters]
        header = _round_up(1 + len(self.parameters) + self._accumulator.size, _ALIGNMENT)
        offsets = list(itertools.accumulate(self._sizes, initial=header))
        if offsets != self._offsets:
            length = _round_up(offsets[-1], rank_info.world_size)
            double = any(parameter.dtype == torch.float64 for parameter in self.parameters)
            dtype = torch.float64 if double else torch.float32
            self._result = torch.zeros(length, dtype=dtype, device=rank_info.device)
            if self._result.is_cpu:  # each micro-batch's gradients are freed all at once
                memory_pages.keep_when_freed(self._result.nbytes)
            self._offsets, self._free_rows, self._exchange_for = offsets, [], None
            size = _round_up(max(BUCKET_BYTES // dtype.itemsize, header), rank_info.world_size)
            self._buckets = [slice(start, start + size) for start in range(0, offsets[-1], size)]
        if rank_info.world_size > 1 and self._exchange_for != self._count:
            self._exchange_for = self._count
            self._exchange = GradientExchange(rank_info, self._count, self._buckets, self._result)

    def _may_send_early(self) -> bool:
        if not self._sends_early or len(self._buckets) == 1:
            return False
        # Collectives must come in one order on all ranks, the script's own among them. They do if
        # every rank starts these in the same one of its backward passes.
        in_order = self._exchange.tagged or self._count % self._rank_info.world_size == 0
        return in_order and all(one.device == self._rank_info.device for one in self.parameters)

    def _header(self, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Split off a row's flags (a stale bucket, each gradient's presence) and its totals."""
        header_flags = 1 + len(self.parameters)
        return row[:header_flags], row[header_flags : header_flags + self._accumulator.size]

    def _open_row(self, index: int) -> None:
        row = self._free_rows.pop() if self._free_rows else torch.zeros_like(self._result)
        row[: self._offsets[0]].zero_()
        subtree = next(subtree for subtree in self._subtrees if index in subtree)
        self._addends = [self._sums.pop() for _ in range(sum_tree.additions_after(index, subtree))]
        self._sums.append(row)

    def _write(self, at: int, gradient: torch.Tensor | None, weight: float) -> None:
        segment = self._sums[-1][self._offsets[at] : self._offsets[at + 1]]
        if gradient is None or weight == 0:
            segment.zero_()
        elif gradient.is_sparse or gradient.is_complex():
            raise BadInput(
                "run.steps: the model has sparse or complex gradients, which exact reduction "
                "cannot sum. Use dense, real ones, or wrap the model in DDP."
            )
        elif (gradient.dtype, gradient.device) == (segment.dtype, segment.device):
            torch.mul(gradient, weight, out=segment.view_as(gradient))
        else:
            segment.view_as(gradient).copy_(gradient).mul_(weight)

    def _add_earlier_sums(self, region: slice) -> None:
        for addend in self._addends:
            self._sums[-1][region].add_(addend[region])

    def _send_next(self) -> None:
        self._unsent -= 1
        self._add_earlier_sums(self._buckets[self._unsent])
        self._exchange.send(self._unsent, self._sums)

    def _exchange_the_rest(self) -> None:
        for bucket in reversed(range(self._unsent)):
            self._exchange.send(bucket, self._sums)
        self._exchange.finish(self._result)

    def _exchange_again(self) -> None:
        """Repeat the exchange. What changed a gradient late will do so again, so overlap ends."""
        if self._stale:
            gradients, weight = self._stale
            for at, gradient in enumerate(gradients):
                self._write(at, gradient, weight)
            self._add_earlier_sums(slice(self._offsets[0], None))
            self._free_rows += self._addends
        self._sends_early, self._stale, self._unsent = False, None, len(self._buckets)
        self._exchange_the_rest()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _shaped_like(parameter: torch.Tensor, segment: torch.Tensor) -> torch.Tensor:
    alike = (segment.dtype, segment.device) == (parameter.dtype, parameter.device)
    if alike and parameter.is_contiguous():
        return segment.view_as(parameter)
    return torch.empty_like(parameter).copy_(segment.view_as(parameter))
