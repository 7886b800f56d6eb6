"""`regrow.protect`, for a script that keeps its own loop and DataLoader."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility import liveness
from regrow.training.discovery import frames
from regrow.training.health import watchdog
from regrow.training.protection.listed_objects import ListedObjects
from regrow.training.protection.loops import ProtectedLoops
from regrow.training.protection.protector import PROTECT, Protector, in_terms_of
from regrow.training.protection.step_count import StepCount
from regrow.training.runtime.reporter import SessionReporter
from regrow.training.runtime.run_state import RunState
from regrow.training.util.agent_link import AgentLink

T = TypeVar("T")


def protect(**objects: Any) -> "Guard":
    """Save these objects with each step and, if the job has progress, restore them in place.

    List the models, optimizers, schedulers, scalers and generators, and anything else with
    `state_dict` and `load_state_dict`. Outside `regrow run`, nothing is saved.
    """
    try:
        listed = ListedObjects(objects)
    except BadInput as error:
        raise BadInput(in_terms_of(PROTECT, str(error))) from None
    if watchdog.status.looping is not None and AgentLink.inherited():
        raise BadInput(
            "regrow.protect was called in a job that has a protected loop already. Call it once, "
            "with the objects of every phase, and not in a @regrow.resilient function."
        )
    if protector := Protector.attach(PROTECT):
        protector.restore(objects)
    return Guard(listed, protector)


class Guard:
    """What `regrow.protect` returns: it wraps the script's loops, and counts their steps."""

    def __init__(self, listed: ListedObjects, protector: Protector | None) -> None:
        optimizers = protector.app_state.optimizers if protector else listed.optimizers
        self._count = StepCount(optimizers, protector.step if protector else 0)
        self._loops = ProtectedLoops(protector, self._count) if protector else None
        self._values = protector.values if protector else RunState(int(os.environ.get("RANK", 0)))
        self._log = protector.log if protector else SessionReporter().log

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self._count.step

    @property
    def state(self) -> dict[str, Any]:
        """Small values that are saved and restored with the model."""
        return self._values.live

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._values.replace(values)

    @property
    def replaying(self) -> bool:
        """Whether this code has run before, and runs again on the way to the restored step."""
        return self._loops is not None and self._loops.is_replaying

    def log(self, **metrics: float | torch.Tensor) -> None:
        """Record metrics for status, the timeline and trackers. Rank 0's are the ones shown."""
        self._log(metrics)

    def loop(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield what is left of `iterable`. Loops may nest, and follow one another."""
        if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
            raise BadInput(
                f"guard.loop: {iterable!r:.60} is not iterable. Pass a loader, or a range."
            )
        if not self._loops:
            return _Loop(partial(self._count_passes, iterable))
        frame = next(frames.loop_frames())
        scope = frames.scope_of(frame)
        if why := scope and liveness.why_unresumable(scope, frame.f_lineno):
            raise BadInput(f"guard.loop, at line {frame.f_lineno}: {why}.")
        return _Loop(partial(self._loops.iterate, iterable))

    def _count_passes(self, iterable: Iterable[T]) -> Iterator[T]:
        for item in iterable:
            began = self._count.updates
            try:
                yield item
            finally:
                self._count.end_pass(began)


class _Loop(Generic[T]):
    """No generator itself, so that a `break` closes the loop even if a progress bar holds this."""

    def __init__(self, iterate: Callable[[], Iterator[T]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[T]:
        return self._iterate()
