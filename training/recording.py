"""Under `regrow verify`, the loop notes its state after each step, and waits to be disturbed."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import torch

from regrow.core import verification
from regrow.core.verification import Record, Summary, Trial
from regrow.training import scopes, shards
from regrow.training.encoding import as_bytes, decode
from regrow.training.exact import ExactReducer
from regrow.training.group import Place
from regrow.training.loop import Loop
from regrow.training.pulse import long_section
from regrow.training.step import Step

_SAMPLE = 32
_MOST_NUMBERS = 1000
_POLL_SECONDS = 0.02
_HALF = (torch.float16, torch.bfloat16)
_has_used_autocast = False


def steps_of(loop: Loop, place: Place) -> Iterator[Step]:
    """Restores the loop. Outside a verification, these are its steps as they are."""
    text, resumed = os.environ.get(verification.VARIABLE), loop.session.start is not None
    steps = loop.restore()
    if not text:
        return steps
    return _Recorder(Trial.model_validate_json(text), loop, place, resumed).watch(steps)


class _Recorder:
    def __init__(self, trial: Trial, loop: Loop, place: Place, resumed: bool) -> None:
        self._trial, self._loop, self._place, self._resumed = trial, loop, place, resumed
        self._folder = Path(trial.folder)
        self._last: Step | None = None
        self._exact = isinstance(loop.reducer, ExactReducer)
        if not self._exact:
            loop.parts.module.register_forward_pre_hook(_note_autocast)

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        """A step is over only once the next has been asked for."""
        scopes.before_code_after_the_loop(self._end_at_a_break)
        for step in steps:
            self._record(self._last)
            if step.number > self._trial.steps:
                self._end()
            self._await_disturbance(step.number)
            self._last = step
            yield step
            self._await_loss(step.number, self._trial.lose_after, verification.SECOND_LOSS)
        self._record(self._last)
        self._end()

    def _end_at_a_break(self) -> None:
        if self._last and self._last._stage == "reduced":
            self._record(self._last)
        self._end()

    def _end(self) -> None:
        """What follows the loop would publish a model of a few steps."""
        self._wait(verification.ENDED, lambda: False)

    def _await_disturbance(self, number: int) -> None:
        """The other ranks go on into the step, so a lost node finds them in the middle of it."""
        if self._place.rank != 0:
            return
        self._await_loss(number, self._trial.lose_in, verification.FIRST_LOSS)
        if (
            number == self._trial.resize_after
            and not (self._folder / verification.AWAITS_RESIZE).exists()
        ):
            self._wait(verification.AWAITS_RESIZE, self._loop.session.is_asked_to_pause)

    def _await_loss(self, number: int, planned: int | None, loss: verification.Loss) -> None:
        if self._place.rank == 0 and number == planned and not (self._folder / loss.done).exists():
            self._wait(loss.awaited, lambda: False)

    def _wait(self, sign: str, is_over: Callable[[], bool]) -> None:
        if self._place.rank == 0:
            (self._folder / sign).touch()
        with long_section():
            while not is_over():
                self._loop.session.leave_if_interrupted()
                time.sleep(_POLL_SECONDS)

    def _record(self, step: Step | None) -> None:
        loop, is_first = self._loop, self._place.rank == 0
        if (step is None and self._resumed) or not (is_first or loop.state.layout.sharded):
            return
        parts, tensors = loop.parts.capture()
        summaries: dict[str, Summary] = {}
        with long_section(), loop.session.collective(), torch.no_grad():
            for name, tensor in tensors.items():
                whole = shards.gathered(tensor)
                summaries |= {name: _summary(whole, exact=self._exact)} if is_first else {}
        if not is_first:
            return
        values: dict[str, object] = {}
        for at, optimizer in enumerate(loop.parts.optimizers):
            for number, group in enumerate(optimizer.param_groups):
                values[f"optimizer{at or ''}.param_groups.{number}.lr"] = group.get("lr")
        values |= {n: decode(one, tensors) for n, one in parts.items() if n.startswith("state.")}
        values |= {"loss": step and step.loss}
        values |= {verification.STATE + key: one for key, one in loop.state.values.live.items()}
        values |= {verification.FOUND + n: one for n, one in loop.parts.unlisted.numbers().items()}
        coarse = self._place.device.type != "cpu" or any(t.dtype in _HALF for t in tensors.values())
        record = Record(
            step=step.number if step else 0,
            ranks=self._place.world_size,
            resumed=self._resumed,
            tolerance=verification.tolerance(
                exact=self._exact, coarse=coarse or _has_used_autocast
            ),
            numbers={
                path: number
                for name, value in values.items()
                for path, number in islice(_numbers(name, value), _MOST_NUMBERS)
            },
            tensors=summaries,
        )
        with (self._folder / verification.RECORDS).open("a", encoding="utf-8") as file:
            print(record.model_dump_json(), file=file)


def _note_autocast(*_: object) -> None:
    global _has_used_autocast
    _has_used_autocast |= torch.is_autocast_enabled("cpu")


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}.{key}", one)


def _summary(tensor: torch.Tensor, *, exact: bool) -> Summary:
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).flatten()
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    sample = flat[:: flat.numel() // _SAMPLE | 1].cpu()
    return Summary(
        size=flat.numel(),
        sha256=hashlib.sha256(as_bytes(flat).numpy().data).hexdigest() if exact else "",
        sample=(sample.abs() if sample.is_complex() else sample).double().tolist(),
    )
