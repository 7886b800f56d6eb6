"""For `regrow verify`: records the state after each step, and waits for the planned faults."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import torch

from regrow.core.reproducibility import verification
from regrow.core.reproducibility.verification import StepRecord, TensorSummary, VerifyRun
from regrow.training.api.loop import Loop
from regrow.training.api.step import Step
from regrow.training.discovery import frames
from regrow.training.distributed.process_group import RankInfo
from regrow.training.health.watchdog import long_section
from regrow.training.reduction.exact import ExactReducer
from regrow.training.state import shards
from regrow.training.state.encoding import as_bytes, decode

_SAMPLE = 32
_MAX_NUMBERS = 1000
_POLL_SECONDS = 0.02
_HALF = (torch.float16, torch.bfloat16)
_has_used_autocast = False


def steps_of(loop: Loop, rank_info: RankInfo) -> Iterator[Step]:
    """Restore the loop and return its steps, which are recorded only under `regrow verify`."""
    text, resumed = os.environ.get(verification.VARIABLE), loop.session.start is not None
    steps = loop.restore()
    if not text:
        return steps
    return _Recorder(VerifyRun.model_validate_json(text), loop, rank_info, resumed).watch(steps)


class _Recorder:
    def __init__(self, trial: VerifyRun, loop: Loop, rank_info: RankInfo, resumed: bool) -> None:
        self._trial, self._loop, self._rank_info, self._resumed = trial, loop, rank_info, resumed
        self._folder = Path(trial.folder)
        self._last: Step | None = None
        self._exact = isinstance(loop.reducer, ExactReducer)
        if not self._exact:
            loop.app_state.module.register_forward_pre_hook(_note_autocast)

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Yield the steps, and record each once the next is asked for, as only then is it over."""
        frames.before_code_after_the_loop(self._end_at_a_break)
        for step in steps:
            self._record(self._last)
            if step.number > self._trial.steps:
                self._end()
            self._await_fault(step.number)
            self._last = step
            yield step
            self._await_node_loss(step.number, self._trial.lose_after, verification.SECOND_KILL)
        self._record(self._last)
        self._end()

    def _end_at_a_break(self) -> None:
        if self._last and self._last._stage == "reduced":
            self._record(self._last)
        self._end()

    def _end(self) -> None:
        """Wait to be stopped. The code after the loop would publish a model of a few steps."""
        self._wait(verification.ENDED, lambda: False)

    def _await_fault(self, number: int) -> None:
        """Hold rank 0 back. The others go on, so that a lost node finds them in mid-step."""
        if self._rank_info.rank != 0:
            return
        self._await_node_loss(number, self._trial.lose_in, verification.FIRST_KILL)
        if (
            number == self._trial.resize_after
            and not (self._folder / verification.AWAITS_RESIZE).exists()
        ):
            self._wait(verification.AWAITS_RESIZE, self._loop.session.is_asked_to_pause)

    def _await_node_loss(
        self, number: int, planned: int | None, loss: verification.KillMarkers
    ) -> None:
        if (
            self._rank_info.rank == 0
            and number == planned
            and not (self._folder / loss.done).exists()
        ):
            self._wait(loss.awaited, lambda: False)

    def _wait(self, signal_file: str, is_over: Callable[[], bool]) -> None:
        if self._rank_info.rank == 0:
            (self._folder / signal_file).touch()
        with long_section():
            while not is_over():
                self._loop.session.leave_if_interrupted()
                time.sleep(_POLL_SECONDS)

    def _record(self, step: Step | None) -> None:
        loop, is_first = self._loop, self._rank_info.rank == 0
        if (step is None and self._resumed) or not (is_first or loop.state.layout.sharded):
            return
        parts, tensors = loop.app_state.capture()
        summaries: dict[str, TensorSummary] = {}
        with long_section(), loop.session.collective(), torch.no_grad():
            for name, tensor in tensors.items():
                whole = shards.gathered(tensor)
                summaries |= {name: _summary(whole, exact=self._exact)} if is_first else {}
        if not is_first:
            return
        values: dict[str, object] = {}
        for at, optimizer in enumerate(loop.app_state.optimizers):
            for number, group in enumerate(optimizer.param_groups):
                values[f"optimizer{at or ''}.param_groups.{number}.lr"] = group.get("lr")
        values |= {n: decode(one, tensors) for n, one in parts.items() if n.startswith("state.")}
        values |= {"loss": step and step.loss}
        values |= {
            verification.STATE_PREFIX + key: one for key, one in loop.state.values.live.items()
        }
        values |= {
            verification.SCRIPT_PREFIX + n: one
            for n, one in loop.app_state.unlisted.numbers().items()
        }
        coarse = self._rank_info.device.type != "cpu" or any(
            t.dtype in _HALF for t in tensors.values()
        )
        record = StepRecord(
            step=step.number if step else 0,
            ranks=self._rank_info.world_size,
            resumed=self._resumed,
            tolerance=verification.tolerance(
                exact=self._exact, coarse=coarse or _has_used_autocast
            ),
            numbers={
                path: number
                for name, value in values.items()
                for path, number in islice(_numbers(name, value), _MAX_NUMBERS)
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


def _summary(tensor: torch.Tensor, *, exact: bool) -> TensorSummary:
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).flatten()
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    sample = flat[:: flat.numel() // _SAMPLE | 1].cpu()
    return TensorSummary(
        size=flat.numel(),
        sha256=hashlib.sha256(as_bytes(flat).numpy().data).hexdigest() if exact else "",
        sample=(sample.abs() if sample.is_complex() else sample).double().tolist(),
    )
