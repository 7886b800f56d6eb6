"""Tells when a script holds gradients for a later update. They are not saved, so no step ends."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.state import shards

# The most steps of other optimizers through which one may hold its gradients.
MAX_HELD_STEPS = 32


class _Gradients:
    """Follows one optimizer's gradients, to learn what the script does with those that are left.

    A GAN's generator loss leaves some on the discriminator, which the script then clears.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.are_kept: bool | None = None  # until the script has used or cleared some
        self._optimizer = optimizer
        self._used: tuple[int, int] | None = None  # identifies those of the last update
        self._watch: RemovableHandle | None = None  # while some are held
        self._held: torch.Tensor | None = None
        self.hook = optimizer.register_step_post_hook(torch.compiler.disable(self._after_update))

    def are_pending(self) -> bool:
        if self._held is not None and _is_clear(self._held):
            self._release(was_used=False)
        if self._held is None and (parameter := self._with_new_gradient()) is not None:
            self._held = parameter
            note = torch.compiler.disable(functools.partial(self._before_backward, parameter))
            self._watch = parameter.register_hook(note)
        return self._held is not None and self.are_kept is not False

    def _with_gradient(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups
        return [p for one in groups for p in one["params"] if p.grad is not None]

    def _with_new_gradient(self) -> torch.Tensor | None:
        found = self._with_gradient()
        if not found or _identity(found[-1]) == self._used:
            return None
        ends = (one for one in (found[-1], found[0]) if one.requires_grad)
        return next((one for one in ends if not _is_clear(one)), None)

    def _before_backward(self, parameter: torch.Tensor, _: torch.Tensor) -> None:
        if self._held is parameter and _is_clear(parameter):
            self._release(was_used=False)

    def _after_update(self, *_: Any) -> None:
        if self._held is not None:
            self._release(was_used=not _is_clear(self._held))
        found = self._with_gradient()
        self._used = _identity(found[-1]) if found else None

    def _release(self, *, was_used: bool) -> None:
        assert self._watch
        self._watch.remove()
        self._held, self.are_kept = None, was_used or bool(self.are_kept)


class PendingGradients:
    """The gradients of a script that steps its optimizers itself."""

    def __init__(self, optimizers: Iterable[Optimizer], saved: Sequence[bool | None] = ()) -> None:
        """`saved` is what `learned` has returned in an earlier process."""
        self._all = [_Gradients(one) for one in optimizers]
        for one, are_kept in zip(self._all, saved, strict=False):
            one.are_kept = are_kept
        self._steps = 0

    def learned(self) -> list[bool | None]:
        """Return whether the script keeps each optimizer's gradients, as far as that is known."""
        return [one.are_kept for one in self._all]

    def delay_step(self) -> bool:
        """Whether a step cannot end here. Call it after each pass in which there was an update."""
        pending = [one for one in self._all if one.are_pending()]
        self._steps = self._steps + 1 if pending else 0
        if self._steps <= MAX_HELD_STEPS:
            return bool(pending)
        if any(one.are_kept for one in pending):
            raise BadInput(
                f"For {MAX_HELD_STEPS} steps, the script has ended each step with gradients that a "
                "later update uses, so none of them could be restored. Call each optimizer's "
                "zero_grad before the backward pass of its own loss."
            )
        for one in pending:  # such as the optimizer of a later phase
            one.are_kept = False
        self._steps = 0
        return False

    def close(self) -> None:
        """Stop following the optimizers."""
        for one in self._all:
            one.hook.remove()


def _identity(parameter: torch.Tensor) -> tuple[int, int]:
    assert parameter.grad is not None
    return id(parameter.grad), torch_compat.version_of(parameter.grad)


def _is_clear(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return gradient is None or not (gradient.is_sparse or shards.local(gradient).any())
