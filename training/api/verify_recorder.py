"""For `regrow verify`: records the state after each step, and waits for the planned faults."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import torch

from regrow.core.reproducibility import verification
from regrow.core.reproducibility.verification import StepRecord, TensorSummary, VerifyRun
from regrow.training.distributed.process_group import RankInfo
from regrow.training.health.watchdog import long_section
from regrow.training.runtime.registered_state import RegisteredState
from regrow.training.runtime.session import Session
from regrow.training.state import shards
from regrow.training.state.encoding import as_bytes, decode

_SAMPLE = 32
_MAX_NUMBERS = 1000
_POLL_SECONDS = 0.02
_HALF = (torch.float16, torch.bfloat16)
_has_used_autocast = False


class VerifyRecorder:
    """One worker's part in a run of `regrow verify`. Every rank makes the same calls.

    `exact` says that a fault is to change no bit.
    """

    def __init__(
        self,
        trial: VerifyRun,
        session: Session,
        state: RegisteredState,
        rank_info: RankInfo,
        *,
        resumed: bool,
        exact: bool,
    ) -> None:
        self._trial, self._session, self._state, self._rank_info = trial, session, state, rank_info
        self._resumed, self._exact = resumed, exact
        self._folder = Path(trial.folder)
        if not exact:
            state.app_state.module.register_forward_pre_hook(_note_autocast)

    def before_step(self, number: int) -> None:
        """Hold rank 0 back. The others go on, so that a lost node finds them in mid-step."""
        if number > self._trial.steps:
            self.end()
        self._await_node_loss(number, self._trial.lose_in, verification.FIRST_KILL)
        is_due = self._rank_info.rank == 0 and number == self._trial.resize_after
        if is_due and not (self._folder / verification.AWAITS_RESIZE).exists():
            self._wait(verification.AWAITS_RESIZE, self._session.is_asked_to_pause)

    def after_update(self, number: int) -> None:
        """Hold rank 0 back before the step counts, so that the others must undo their update."""
        self._await_node_loss(number, self._trial.lose_after, verification.SECOND_KILL)

    def end(self) -> None:
        """Wait to be stopped. The code after the loop would publish a model of a few steps."""
        self._wait(verification.ENDED, lambda: False)

    def _await_node_loss(
        self, number: int, planned: int | None, loss: verification.KillMarkers
    ) -> None:
        is_due = self._rank_info.rank == 0 and number == planned
        if is_due and not (self._folder / loss.done).exists():
            self._wait(loss.awaited, lambda: False)

    def _wait(self, signal_file: str, is_over: Callable[[], bool]) -> None:
        if self._rank_info.rank == 0:
            (self._folder / signal_file).touch()
        with long_section():
            while not is_over():
                self._session.leave_if_interrupted()
                time.sleep(_POLL_SECONDS)

    def record(self, step: int, loss: float | None, *, restored: bool = False) -> None:
        """Record the state after a step. With `restored`, this worker has only loaded it."""
        app_state, is_first = self._state.app_state, self._rank_info.rank == 0
        if not (is_first or self._state.layout.sharded):
            return
        parts, tensors = app_state.capture()
        summaries: dict[str, TensorSummary] = {}
        with long_section(), self._session.collective(), torch.no_grad():
            for name, tensor in tensors.items():
                whole = shards.gathered(tensor)
                summaries |= {name: _summary(whole, exact=self._exact)} if is_first else {}
        if not is_first:
            return
        values: dict[str, object] = {}
        for at, optimizer in enumerate(app_state.optimizers):
            for number, group in enumerate(optimizer.param_groups):
                values[f"optimizer{at or ''}.param_groups.{number}.lr"] = group.get("lr")
        values |= {n: decode(one, tensors) for n, one in parts.items() if n.startswith("state.")}
        values |= {"loss": loss}
        values |= {
            verification.STATE_PREFIX + key: one for key, one in self._state.values.live.items()
        }
        values |= {
            verification.SCRIPT_PREFIX + n: one for n, one in app_state.unlisted.numbers().items()
        }
        coarse = self._rank_info.device.type != "cpu" or any(
            t.dtype in _HALF for t in tensors.values()
        )
        record = StepRecord(
            step=step,
            ranks=self._rank_info.world_size,
            resumed=self._resumed,
            restored=restored,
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
