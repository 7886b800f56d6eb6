"""The parameters that a job trains, and their gradients from one pass of a step to the next."""

import torch
from torch import nn
from torch.optim import Optimizer

from regrow.core.common.errors import BadInput
from regrow.training.app_state.objects import AppState


class TrainedParameters:
    """The model's parameters, and any others that an optimizer holds. A script may add to them."""

    def __init__(self, app_state: AppState) -> None:
        self._app_state = app_state
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._applied: set[Optimizer] = set()
        self._known: set[int] = set()  # when the last pass began
        self._frozen: list[torch.Tensor] = []

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._app_state.optimizers

    def parameters(self) -> list[torch.Tensor]:
        """Return all of them, frozen ones too, in the same order on every rank."""
        own = {id(one): one for one in self._app_state.module.parameters()}
        return list((own | _held_by(self.optimizers)).values())

    def modules(self) -> list[nn.Module]:
        """Return the model, and the other modules that an optimizer updates (so not an EMA)."""
        model, *others = self._app_state.modules
        held = _held_by(self.optimizers) if others else {}
        return [model, *(one for one in others if any(id(p) in held for p in one.parameters()))]

    def note_update(self, optimizer: Optimizer) -> None:
        """Note that `optimizer` is applying the gradients, and refuse any that were not reduced."""
        self._applied.add(optimizer)
        held = _held_by([optimizer]) if self._known else {}
        if any(held[late].grad is not None for late in held.keys() - self._known):
            raise _too_late("was added to its optimizer")

    def begin_pass(self, *, first: bool) -> list[torch.Tensor]:
        """Clear the gradients, and return the parameters that get one in this pass.

        Passes of one step add up, as backward passes do, until an optimizer has applied the sum.
        """
        parameters, applied = self.parameters(), {} if first else _held_by(list(self._applied))
        self._earlier, self._applied, self._known = [], set(), set(map(id, parameters))
        self._frozen = [one for one in parameters if not one.requires_grad]
        for one in parameters:
            if not first and one.grad is not None and id(one) not in applied:
                self._earlier.append((one, one.grad.clone()))  # it may be a view of DDP's bucket
            one.grad = None
        return [one for one in parameters if one.requires_grad] if torch.is_grad_enabled() else []

    @torch.no_grad()
    def end_pass(self) -> None:
        """Add the earlier passes' gradients back."""
        if any(one.grad is not None for one in self._frozen):
            raise _too_late("was unfrozen")
        for one, earlier in self._earlier:
            one.grad = earlier if one.grad is None else one.grad.add_(earlier)
        self._earlier = []

    def clear(self) -> None:
        """Set every gradient to None."""
        for one in self.parameters():
            one.grad = None


def _too_late(what: str) -> BadInput:
    return BadInput(
        f"A parameter {what} after step.micro_batches() had begun, so its gradient is this rank's "
        "alone. Do that before the loop over the micro-batches."
    )


def _held_by(optimizers: list[Optimizer]) -> dict[int, torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(one): one for group in groups for one in group["params"]}
