"""One training step, as the user's loop sees it."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, Literal

import torch

from regrow.training import torch_compat
from regrow.training.data.base import DataSource, LoadedBatch
from regrow.training.health import drills, watchdog
from regrow.training.health.numerics_checker import NumericsChecker
from regrow.training.reduction.external import ExternalReducer
from regrow.training.reduction.reducers import Reducer
from regrow.training.reduction.step_totals import MicroBatchRecord, StepTotals
from regrow.training.runtime.run_state import RunState
from regrow.training.runtime.session import Session
from regrow.training.state import numerics, shards
from regrow.training.util.seeds import seed_all

_ONE_BACKWARD = (
    "Call step.backward(loss) exactly once for each batch of step.micro_batches(). For another "
    "loss, add it or loop again. For a loop with no gradients, put torch.no_grad() around it."
)
_NO_LOSS = torch.zeros(())


class Step:
    """One optimizer step on one global batch. `number` counts from 1, and `epoch` from 0."""

    def __init__(
        self,
        number: int,
        data: DataSource,
        reducer: Reducer,
        scaler: torch.amp.GradScaler | None,
        values: RunState,
        session: Session,
        checker: NumericsChecker,
    ) -> None:
        self.number = number
        self.epoch = data.epoch(number)
        self.replaying = False  # the batch is only for an audit, and counts for nothing
        self._checker = checker
        self._data = data
        self._reducer = reducer
        self._scaler = scaler
        self._values = values
        self._session = session
        self._stage: Literal["new", "drawing", "reduced"] = "new"
        self._awaited: MicroBatchRecord | None = None  # a batch that has had no backward pass yet
        self._entry: MicroBatchRecord | None = None
        self._totals: StepTotals | None = None  # of the step, between its passes
        self._loss: float | None = None
        self._passes = 0
        self._audited = False
        self._sentinel: torch.Tensor | None = None  # a parameter whose gradient must not vanish

    def micro_batches(self) -> Iterator[Any]:
        """Yield this rank's share of the global batch.

        Afterwards, gradients are the global mean.
        """
        session, earlier, batches_run = self._session, self._totals, 0
        indices = self._begin_pass()
        session.lap("other")
        yield from self._audit()
        for position, index in enumerate(indices, start=1):
            batch, samples, outcome = self._draw(index)
            record, last = (
                MicroBatchRecord(index, samples, 0.0, _NO_LOSS, outcome),
                position == len(indices),
            )
            if not samples and not self._reducer.needs_batch(last=last):
                self._reducer.add(record)
                continue
            batch = batch if samples else self._data.padding(self.number)
            self._reducer.add((yield from self._yield_batch(batch, record, batches_run, last=last)))
            self._sentinel, batches_run = self._find_sentinel(), batches_run + 1
        session.lap("batch", batches_run)
        with session.collective():
            totals = self._reducer.finish(session.flags(self.number))
            session.confirm()
            self._data.end_step(self.number, totals.outcomes)
        self._end_pass(totals, earlier)

    def _begin_pass(self) -> list[int | None]:
        if self._stage == "drawing":
            raise RuntimeError(
                f"step.micro_batches() was called again in step {self.number}, before its last "
                "loop had ended. Every rank must draw all of its batches in every pass."
            )
        self._stage, self._totals, self._sentinel = "drawing", None, None
        self._passes += 1
        self._has_gradients = torch.is_grad_enabled()
        first, disputed = (
            self._passes == 1,
            self._session.auditor.is_disputed(self.number, "nonfinite"),
        )
        count, with_outcomes = self._data.count(self.number), self._data.needs_outcomes
        return self._reducer.begin(
            count, first=first, with_outcomes=with_outcomes, disputed=disputed
        )

    def _audit(self) -> Iterator[Any]:
        checker, start, auditor = self._checker, self._session.state_ref, self._session.auditor
        if self._passes > 1:
            yield from checker.audit_again(self.number, self._replay) if self._audited else ()
        elif start and auditor.begin(self.number, wanted=checker.wants_audit(self.number)):
            self._audited = True
            yield from checker.audit(self.number, start, self._replay)
        if self._audited:
            self._session.lap("waiting")

    def _end_pass(self, totals: StepTotals, earlier: StepTotals | None) -> None:
        """Check a pass's numbers.

        The step's flags and reported loss are those of its first pass.
        """
        self._reducer.trained.end_pass()
        self._checker.check(self.number, totals)
        if earlier is None:
            self._session.flags_agreed(self.number, totals.flags)
            # Not left to an optimizer's hook, as SAM moves the weights before any runs.
            self._session.copy_for_undo(self._reducer.trained.optimizers)
        self._totals = earlier or totals
        if self._has_gradients:
            if self._loss is None:
                self._session.reporter.logged.setdefault("loss", totals.loss)
                self._totals = totals._replace(flags=self._totals.flags)
            self._loss = totals.loss
        self._session.lap("waiting")
        self._stage = "reduced"
        self._seed("after")

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Run the backward pass for the current micro-batch.

        `loss` is the batch's unscaled mean. `weight` defaults to the batch's length.
        """
        if self._awaited is None:
            raise RuntimeError(f"No batch is waiting for a backward pass. {_ONE_BACKWARD}")
        record, self._awaited = self._awaited, None
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ValueError(
                f"step.backward: the loss is of {found}. It must be a tensor of one element."
            )
        weight = float(record.samples if weight is None else weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"step.backward: weight is {weight}. It must be a count, 0 or more.")
        weight = weight if record.samples else 0.0
        self._require_gradients()
        self._session.leave_if_interrupted()
        scaled = self._scaler.scale(loss) if self._scaler else loss
        wrapped = self._reducer if isinstance(self._reducer, ExternalReducer) else None
        receivers = wrapped.receivers(scaled) if wrapped else self._reducer.parameters
        if wrapped and scaled.requires_grad:
            scaled.register_hook(self._time_backward)
        with self._session.collective(), drills.injecting(receivers):
            self._reducer.backward(scaled, weight)
        if wrapped:
            self._session.lap("waiting")
        self._sentinel = self._find_sentinel()
        value = loss.detach()
        value = value.full_tensor() if shards.is_sharded(value) else value
        self._entry = replace(record, weight=weight, loss=value.reshape(()))

    @property
    def loss(self) -> float:
        """The weighted mean loss of the global batch in the last pass, the same on every rank."""
        if self._loss is None:
            raise RuntimeError("step.loss is known once step.micro_batches() has ended.")
        return self._loss

    def log(self, **metrics: float | torch.Tensor) -> None:
        """Record metrics. Rank 0's go to the live view, the report and the job's `metrics`."""
        self._session.log(metrics)

    def _yield_batch(
        self, batch: Any, record: MicroBatchRecord, position: int, *, last: bool
    ) -> Generator[Any, None, MicroBatchRecord]:
        self._seed(record.index or 0)
        self._awaited, self._entry = (record, None) if self._has_gradients else (None, record)
        collectives = self._reducer.collectives
        watching = collectives.watching(self._data, position, record.samples)
        with self._reducer.around(last=last), watching, watchdog.micro_batch():
            yield batch
        if self._entry is None:
            raise RuntimeError(f"A batch had no backward pass. {_ONE_BACKWARD}")
        self._require_gradients()
        if not collectives.in_last_batch:
            return self._entry
        if self._reducer.has_moved_buffers():
            collectives.require_no_padding()
        return replace(self._entry, collective=True)

    def _replay(self) -> Generator[Any, None, str]:
        """Run one batch for an audit, return its gradients' checksum, and leave no trace of it."""
        record = MicroBatchRecord(None, self._data.options.micro_batch, 0.0, _NO_LOSS)
        self.replaying = True
        with self._values.untouched():
            batch = self._data.padding(self.number)
            shared = (yield from self._yield_batch(batch, record, 0, last=False)).collective
        found = "" if shared else numerics.checksum(one.grad for one in self._reducer.parameters)
        self._reducer.discard_gradients()
        self._reducer.restore_buffers()
        self.replaying, self._sentinel = False, None
        return found

    def _time_backward(self, _: torch.Tensor) -> None:
        """Time the backward pass up to DDP's final callback, which waits for the other ranks."""
        torch_compat.call_after_backward(lambda: self._session.lap("batch"))

    def _draw(self, index: int | None) -> LoadedBatch:
        self._session.leave_if_interrupted()
        if index is None:
            return LoadedBatch(None, 0)
        return self._data.draw(self.number, index)

    def _find_sentinel(self) -> torch.Tensor | None:
        return next((one for one in self._reducer.parameters if one.grad is not None), None)

    def _require_gradients(self) -> None:
        if self._sentinel is not None and self._sentinel.grad is None:
            raise RuntimeError(
                "Gradients were cleared inside step.micro_batches(). Call zero_grad() before it."
            )

    def _seed(self, part: int | str) -> None:
        part = part if self._passes == 1 else f"{part} in pass {self._passes}"
        seed_all(self._data.seed_for(self.number, part), self._data.device)
