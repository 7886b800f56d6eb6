"""Stops an unprotected script in its first step, if a resize has changed its global batch."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from regrow.core.job import events as ev
from regrow.core.protocol.messages import FIRST_BATCH_VARIABLE
from regrow.core.recovery import batch_size
from regrow.training.util.agent_link import AgentLink


class BatchCheck:
    """Counts the samples that go into the outermost modules, until the first update."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._depth = self._samples = 0
        self._awaiting = False  # the outermost module has had no tensor yet
        self.hooks: list[RemovableHandle] = []
        if FIRST_BATCH_VARIABLE in os.environ:
            enter, leave = map(torch.compiler.disable, (self._enter, self._leave))
            self.hooks.append(modules.register_module_forward_pre_hook(enter))
            self.hooks.append(modules.register_module_forward_hook(leave, always_call=True))

    def _enter(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        """A global hook gets no keyword arguments, so an inner module may show the batch."""
        if not self._depth:
            self._awaiting = torch.is_grad_enabled()
        self._depth += 1
        if self._awaiting and (length := samples_in(inputs)):
            self._samples, self._awaiting = self._samples + length, False

    def _leave(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)

    def finish(self) -> int:
        """Compare the batch with the job's first. Returns the samples counted, or 0 if none yet."""
        if self._samples and self.hooks:
            self.cancel()
            self._compare()
        return self._samples

    def cancel(self) -> None:
        """Remove the hooks."""
        while self.hooks:
            self.hooks.pop().remove()

    def _compare(self) -> None:
        nodes, samples = map(int, os.environ[FIRST_BATCH_VARIABLE].split(":"))
        before = nodes * int(os.environ["LOCAL_WORLD_SIZE"]), samples
        now = int(os.environ["WORLD_SIZE"]), self._samples
        if not samples or batch_size.is_same(before, now):
            return
        error = (
            f"was stopped in its first step, as the resize has changed the batch from "
            f"{before[0]} x {samples} to {now[0]} x {now[1]}"
        )
        self._link.send(batch_size.pin(nodes))
        self._link.send(ev.WorkerFailed(generation=0, how="signal", error=error))
        os._exit(1)  # an exception could be caught, or make the script save


def samples_in(value: object) -> int:
    """Return the length of the first tensor in a module's inputs, or 0."""
    if isinstance(value, torch.Tensor):
        return value.shape[0] if value.dim() else 0
    items = list(value.values()) if isinstance(value, Mapping) else value
    return next(filter(None, map(samples_in, items)), 0) if isinstance(items, list | tuple) else 0
