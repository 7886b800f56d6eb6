"""Follows the backward passes and updates of a loop that Regrow does not drive."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from regrow.core.common.errors import BadInput
from regrow.training.api import closures
from regrow.training.app_state.objects import AppState
from regrow.training.health import drills
from regrow.training.runtime.session import Session
from regrow.training.state import shards

# Among so many of the first parameters, the smallest has its gradient checked for NaN.
_FIRST_PARAMETERS = 4


class StepObserver:
    """Tells the session of each update, and notes the step's loss and whether it made NaN."""

    def __init__(
        self, session: Session, app_state: AppState, scaler: torch.amp.GradScaler | None
    ) -> None:
        self.has_updated = False
        self.backward_passes = 0
        self.skips_update = False  # the step's NaN has proved to be the job's own
        self.is_active = False
        self._session, self._app_state, self._scaler = session, app_state, scaler
        self._pid = os.getpid()
        self._losses: list[torch.Tensor] = []
        self._largest_gradient: torch.Tensor | None = None  # this rank's own, before any reduction
        self._in_backward = self._in_update = False
        self._backward: Callable[..., None] = torch.autograd.backward
        torch.autograd.backward = torch.compiler.disable(self._run_backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        trained = [one for one in app_state.module.parameters() if one.requires_grad]
        first = [one for one in trained[:_FIRST_PARAMETERS] if not shards.is_sharded(one)]
        # A NaN anywhere in a backward pass reaches the first layers, which it visits last.
        self._checked = min(first, key=torch.numel, default=None)

    def finish_step(self) -> tuple[float | None, bool]:
        """Return the step's loss and whether this rank's numbers were finite, and start anew."""
        loss = sum(map(float, self._losses)) if self._losses else None
        is_finite = math.isfinite(loss or 0.0)
        if self._largest_gradient is not None and not self._scaler:  # which overflows on purpose
            is_finite &= math.isfinite(self._largest_gradient)
        self._losses, self._largest_gradient, self.backward_passes = [], None, 0
        self.has_updated = self._in_update = False
        return (loss if is_finite else None), is_finite

    @property
    def _is_watching(self) -> bool:
        return self.is_active and os.getpid() == self._pid

    def _run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Reentrant activation checkpointing calls it again, from inside.
        if self._in_backward or not self._is_watching or _is_capturing():
            self._backward(tensors, *args, **kwargs)
            return
        if type(tensors) is torch.Tensor and tensors.numel() == 1 and tensors.is_floating_point():
            scale = self._scaler.get_scale() if self._scaler else None
            self._losses.append(tensors.detach() / scale if scale else tensors.detach().clone())
        checked, self._in_backward = self._checked, True
        self.backward_passes += 1
        hook = None
        if checked is not None and checked.requires_grad:
            hook = checked.register_post_accumulate_grad_hook(self._note_gradient)
        try:
            with drills.injecting(
                p for p in self._app_state.module.parameters() if p.requires_grad
            ):
                self._session.lap("batch", 1)
                self._backward(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
            if hook:
                hook.remove()
        self._session.lap("waiting")  # DDP reduces the gradients in it

    def _note_gradient(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            self._largest_gradient = parameter.grad.detach().abs().amax()

    def _before_step(self, optimizer: Optimizer, *call: Any) -> closures.Call | None:
        if not self._is_watching:
            return None
        if not any(optimizer is one for one in self._app_state.optimizers):
            self._require_harmless(optimizer)
            return None
        self._in_update = True
        if (followed := closures.follow(call, self._session, self._before_update)) is None:
            self._before_update(optimizer)
        return followed

    def _before_update(self, optimizer: Optimizer) -> None:
        self._session.before_update(self._app_state.optimizers)
        self.has_updated = True
        for group in optimizer.param_groups if self.skips_update else ():
            for parameter in group["params"]:
                parameter.grad = None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._is_watching or not any(optimizer is o for o in self._app_state.optimizers):
            return
        self._in_update = False
        for partition in self._app_state.partitions.values():
            if partition.optimizer is optimizer:
                with self._session.collective():
                    partition.announce_layout()

    def _require_harmless(self, optimizer: Optimizer) -> None:
        """One for other tensors, such as an adversarial input, is made anew in a repeated step."""
        known = self._app_state.unlisted.search.paths
        if self._in_update or id(optimizer) in known or not hasattr(optimizer, "state"):
            return
        if any(id(one) in known for group in optimizer.param_groups for one in group["params"]):
            raise BadInput(
                f"The model is updated by a {type(optimizer).__name__} that was made after its "
                "protection began, so it could not be restored. Make every optimizer first, and "
                "list it in regrow.protect."
            )


def _is_capturing() -> bool:
    """A CUDA graph allows no query."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
