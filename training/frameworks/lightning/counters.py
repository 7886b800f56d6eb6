"""Counts a Lightning trainer's progress."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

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
