"""Counts the steps of a script under `regrow.protect`."""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer


class StepCount:
    """A step ends with the innermost pass in which an optimizer has stepped."""

    def __init__(self, optimizers: Iterable[Optimizer], step: int) -> None:
        self.step = step
        self.updates = self._counted = 0
        for one in optimizers:
            # Or a compiled `optimizer.step` would be compiled again as the count changes.
            one.register_step_post_hook(torch.compiler.disable(self._note_update))

    @property
    def is_between_steps(self) -> bool:
        return self.updates == self._counted

    def end_pass(self, updates_before: int) -> None:
        """End a pass that began when `updates` was `updates_before`."""
        if self.updates > max(updates_before, self._counted):
            self.step, self._counted = self.step + 1, self.updates

    def restore(self, step: int) -> None:
        """Go on from a step, and forget the updates so far."""
        self.step, self._counted = step, self.updates

    def _note_update(self, *_: object) -> None:
        self.updates += 1
