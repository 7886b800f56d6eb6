"""Limits a job under `regrow.protect` to the sizes at which its script keeps the global batch."""

import os
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from regrow.core.protocol.messages import FIRST_BATCH_VARIABLE
from regrow.training.health.batch_check import samples_in
from regrow.training.protection.protector import Protector


class BatchKeeper:
    """Measures the batch in a generation's first whole step, and compares it with the job's."""

    def __init__(self, protector: Protector) -> None:
        # The world size, the samples in rank 0's first forward pass, and its backward passes.
        self.batch: list[int] | None = (protector.position or {}).get("batch")
        self._protector = protector
        self._samples = 0
        self._hooks: list[RemovableHandle] = []
        self._is_due = protector.rank == 0 and protector.session.plan.first_batch is not None

    def begin(self) -> None:
        """Measure the step that begins, unless an earlier one has been."""
        self._samples = 0
        if self._is_due and not self._hooks:
            self._hooks = [
                one.register_forward_pre_hook(self._count, with_kwargs=True)
                for one in self._protector.listed.modules
            ]

    def check(self, *, is_whole: bool, keeps_order: bool) -> None:
        """Before the step counts: declare the script's sizes, or go back if the batch has changed.

        The step at an epoch's end may not be whole. With `keeps_order`, the loops can go on with
        each sample once at another size.
        """
        if not self._is_due:
            return
        if not is_whole and self.batch:
            self.begin()
            return
        protector, self._is_due = self._protector, False
        while self._hooks:
            self._hooks.pop().remove()
        size, samples, passes = now = [
            protector.world_size,
            self._samples,
            protector.backward_passes,
        ]
        was = self.batch or now
        is_same = size * samples == was[0] * was[1] or _product(now) == _product(was)
        if not is_same and protector.saved_world_size != size and not protector.is_new_run:
            protector.refuse_size(
                "was stopped in its first step, as the resize has changed the batch from "
                f"{was[0]} x {was[1] * was[2]} to {size} x {samples * passes}"
            )
        self.batch = now
        # The agent sets the variable if the script's source divides something by the world size.
        divides = FIRST_BATCH_VARIABLE in os.environ and not protector.listed.depends_on_size
        if not (divides and keeps_order and samples and passes):
            protector.declare_sizes(None)
        elif protector.position is None or protector.is_new_run:
            protector.declare_sizes(_product(now))

    def _count(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module.training:
            self._samples = self._samples or samples_in([args, kwargs])


def _product(batch: list[int]) -> int:
    return batch[0] * batch[1] * batch[2]
