"""Counts a Lightning trainer's progress, and tells when a step is complete."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.position_values import Position

_BATCHES = "epoch_loop.batch_progress."


class Counters:
    """The counters of the fit loop and its inner loops.

    They are set directly. Lightning's own way to resume guesses the place from them, and repeats
    or leaves out hooks, validation and scheduler steps.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._trackers = dict(_trackers_in(self._loop, ""))

    def save(self) -> Position:
        """Return this rank's entries."""
        trainer, epoch_loop = self._trainer, self._loop.epoch_loop
        counters = {path: dict(vars(one)) for path, one in self._trackers.items()}
        return {
            **{f"counters.{path}": values for path, values in counters.items()},
            "counters.stepped": epoch_loop._batches_that_stepped,
            "counters.is_last": epoch_loop.batch_progress.is_last_batch,
            "counters.is_cut": not epoch_loop._num_ready_batches_reached(),
            "counters.accumulate": trainer.accumulate_grad_batches,
            "counters.restarting": self._loop.restarting,
        }

    def load(self, position: Mapping[str, Any], scale: float) -> None:
        """Set the counters. Each saved batch of a rank stands for `scale` of them now."""
        for path, one in self._trackers.items():
            saved = position.get(f"counters.{path}", {})
            factor = scale if path.startswith(_BATCHES) else 1
            vars(one).update({key: round(count * factor) for key, count in saved.items()})
        self._loop.epoch_loop._batches_that_stepped = position["counters.stepped"]
        self._loop.epoch_loop.batch_progress.is_last_batch = position["counters.is_last"]
        self._loop._restarting = position["counters.restarting"]

    def reopen_epoch(self) -> None:
        """Undo the end of an epoch that `max_steps` or a callback has cut short."""
        for tracker in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            tracker.processed -= 1
            tracker.completed -= 1


def _trackers_in(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in vars(owner).items():
        if hasattr(value, "ready") and dataclasses.is_dataclass(value):
            yield f"{path}{name}", value
        elif dataclasses.is_dataclass(value) or hasattr(type(value), "restarting"):
            yield from _trackers_in(value, f"{path}{name}.")


class ManualAccumulation:
    """Tells whether a script that steps its optimizers itself holds gradients for a later step.

    Gradients are not saved, so a step cannot end then. Those that one loss leaves on another
    optimizer's parameters do not count, once the script has been seen to discard them.
    """

    def __init__(self, optimizers: list[Any], patches: Patches) -> None:
        self._optimizers = optimizers
        self._stepped: set[int] = set()  # in this batch
        self._unused: set[int] = set()  # those with gradients since their last step
        self._held: dict[int, tuple[torch.Tensor, weakref.ref[Any]]] = {}  # past a batch's end
        self._discards: set[int] = set()
        for optimizer in optimizers:
            patches.callback(optimizer.register_step_post_hook(self._on_step).remove)
            for parameter in filter(lambda one: one.requires_grad, _parameters(optimizer)):
                hook = functools.partial(self._on_gradient, id(optimizer))
                patches.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def is_pending(self) -> bool:
        """Whether the batch that has just ended leaves gradients for a later one."""
        stepped, self._stepped = self._stepped, set()
        for optimizer in self._optimizers:
            self._note_if_discarded(key := id(optimizer))
            if key in self._unused - stepped - self._discards:
                with_gradient = (one for one in _parameters(optimizer) if one.grad is not None)
                if (parameter := next(with_gradient, None)) is not None:
                    self._held[key] = parameter, weakref.ref(parameter.grad)
        return bool(self._held)

    def _on_gradient(self, key: int, _: torch.Tensor) -> None:
        self._unused.add(key)

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        self._note_if_discarded(key := id(optimizer))
        self._stepped.add(key)
        self._unused.discard(key)

    def _note_if_discarded(self, key: int) -> None:
        if key in self._held:
            parameter, gradient = self._held.pop(key)
            if parameter.grad is None or parameter.grad is not gradient():
                self._discards.add(key)


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (one for group in optimizer.param_groups for one in group["params"])
