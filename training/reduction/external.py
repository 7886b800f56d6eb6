"""External reduction: gradients averaged by the model's own DDP or FSDP, and then weighted."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from regrow.core.data import sum_tree
from regrow.training.distributed.mesh import Mesh
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction import exchange, unwrapped
from regrow.training.reduction.script_collectives import ScriptCollectives
from regrow.training.reduction.step_totals import (
    MicroBatchRecord,
    StepAccumulator,
    StepFlags,
    StepTotals,
)
from regrow.training.reduction.trained_parameters import TrainedParameters
from regrow.training.state import numerics, shards


class ExternalReducer:
    """Leaves the gradients' reduction to DDP or FSDP. Its methods are those of `ExactReducer`.

    Parameters outside the wrappers are averaged in the same way at the end of the pass.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: TrainedParameters,
        rank_info: RankInfo,
        mesh: Mesh,
        micro_batch: int,
    ) -> None:
        self.trained = trained
        self._mesh = mesh
        self._rank_info = rank_info
        # Weights are divided by this before the backward pass, to keep half precision in range.
        self._unit = micro_batch
        self._wrappers, self._wrapped = _find_wrappers(model, trained)
        modules = list(nn.ModuleList(trained.modules()).modules())
        self._in_lockstep = (
            not self._wrappers
            or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
            or any(map(shards.is_sharded, trained.parameters()))
        )
        is_known = bool(self._wrappers) or mesh.layout.sharded
        self.collectives = ScriptCollectives(mesh, self._min_batches if is_known else None)
        # DDP takes a parameter for used if only padding or an audit's batch has used it.
        self._tracks_use = any(
            getattr(wrapper, "find_unused_parameters", False) for wrapper in self._wrappers
        )

    def own_indices(self, count: int) -> list[int | None]:
        """Return the indices of this rank's micro-batches, of `count`. None stands for padding."""
        layout = self._mesh.layout
        owned: list[int | None] = list(sum_tree.share(count, layout.data_rank, layout.data_size))
        # The wrapper's collectives need every rank: once a step, or else in every micro-batch.
        needed = len(sum_tree.share(count, 0, layout.data_size)) if self._in_lockstep else 1
        return owned + [None] * (needed - len(owned))

    def _min_batches(self, count: int) -> int:
        return sys.maxsize if self._in_lockstep else max(count // self._mesh.layout.data_size, 1)

    def needs_batch(self, *, last: bool) -> bool:
        return last or self._in_lockstep

    def begin(
        self, count: int, *, first: bool, with_outcomes: bool = False, disputed: bool = False
    ) -> list[int | None]:
        self._disputed, self._own_finite = disputed, True
        self._mesh.reshard()
        self._accumulator = StepAccumulator(
            nn.ModuleList(self.trained.modules()), count * with_outcomes
        )
        self._row = torch.zeros(
            self._accumulator.size, dtype=torch.float64, device=self._rank_info.device
        )
        self.parameters = self.trained.begin_pass(first=first)
        self._unwrapped = [
            one
            for one in self.parameters
            if one not in self._wrapped and not shards.is_sharded(one)
        ]
        self._tracked = self.parameters if self._tracks_use else self._unwrapped
        self._used = [False] * len(self._tracked)
        self._touched: set[int] = set()
        return self.own_indices(count)

    @contextmanager
    def around(self, *, last: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in () if last else self._wrappers:
                stack.enter_context(wrapper.no_sync())  # type: ignore[operator]
            yield

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        # The mean over no tokens is NaN, and a weight of zero would not get rid of that.
        with ExitStack() as hooks:
            touched = self._touched = set()
            for at, parameter in enumerate(self._tracked):
                if parameter.requires_grad:  # a script may have frozen it within the pass
                    hooks.enter_context(parameter.register_hook(lambda _, at=at: touched.add(at)))
            for leaf in () if weight else self.receivers(loss):
                hooks.enter_context(leaf.register_hook(torch.zeros_like))
            # The wrapper mixes in the other ranks' gradients. Checking before that is slow.
            for leaf in self.receivers(loss) if self._disputed and weight else ():
                hooks.enter_context(leaf.register_hook(self._check_finite))
            with self.collectives.paused():  # a hook of the script's may do DDP's reduction
                (loss * (weight / self._unit)).backward()

    def receivers(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the tensors that get gradients. Under FSDP they are gathered copies of weights."""
        if not self._mesh.layout.sharded:
            yield from self.parameters
            return
        seen, nodes = set(), [loss.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if (leaf := getattr(node, "variable", None)) is not None:
                    yield leaf

    def _check_finite(self, gradient: torch.Tensor) -> None:
        self._own_finite &= numerics.are_finite([gradient])

    def own_part_is_finite(self) -> bool:
        return self._own_finite and numerics.are_finite([self._row])

    def discard_gradients(self) -> None:
        """Zero them: DDP needs a gradient for each parameter that it has seen used in this step."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.detach().zero_()

    def has_moved_buffers(self) -> bool:
        return self._accumulator.has_moved()

    def restore_buffers(self) -> None:
        self._accumulator.restore()

    def add(self, record: MicroBatchRecord) -> None:
        row = torch.empty_like(self._row)
        self._accumulator.write(row, record)
        self._row += row
        for at in self._touched if record.samples else ():
            self._used[at] = True

    @torch.no_grad()
    def finish(self, flags: StepFlags) -> StepTotals:
        if self._unwrapped:
            unwrapped.average(self._unwrapped, self._rank_info, self._mesh)
        gradients = [one.grad for one in self.parameters if one.grad is not None]
        if not self._mesh.layout.sharded:  # the wrapper has given every rank the same
            gradients = numerics.part_of(
                gradients, self._rank_info.rank, self._rank_info.world_size
            )
        finite = numerics.are_finite(gradients)
        own = self._row if self._mesh.leads else torch.zeros_like(self._row)
        self._accumulator.raise_flags(own, flags, finite=finite)
        own = torch.cat([own, own.new_tensor(self._used)]) if self._used else own
        row, used = exchange.sum_small(own, self._rank_info).split(
            [len(self._row), len(self._used)]
        )
        totals = self._accumulator.apply(row)
        for parameter, uses in zip(self._tracked, used.tolist(), strict=True):
            parameter.grad = parameter.grad if uses else None
        scale = self._mesh.layout.data_size * self._unit / (totals.weight or 1)
        for parameter in self.parameters if scale != 1 else ():
            if parameter.grad is not None:
                shards.local(parameter.grad).mul_(scale)
        return totals


def _find_wrappers(
    model: nn.Module, trained: TrainedParameters
) -> tuple[list[nn.Module], set[torch.Tensor]]:
    """Return the modules that have `no_sync`, and the unsharded parameters that they reduce."""
    modules = nn.ModuleList([model, *trained.modules()]).modules()
    wrappers = [module for module in modules if hasattr(type(module), "no_sync")]
    inside = {one for wrapper in wrappers for one in wrapper.parameters()}
    trainable = (one for one in trained.parameters() if one.requires_grad)
    if outside := [one for one in trainable if one not in inside and not shards.is_sharded(one)]:
        wrappers += unwrapped.wrappers_of(outside)
    wrapped: set[torch.Tensor] = set()
    for wrapper in wrappers:
        if isinstance(wrapper, DistributedDataParallel):
            wrapped.update(unwrapped.reduced_by(wrapper))
        else:
            wrapped.update(wrapper.parameters())
    if not wrappers and not any(map(shards.is_sharded, model.parameters())):
        wrapped.update(model.parameters())  # as the script has said, with `reduce`
    return wrappers, wrapped
