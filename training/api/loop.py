"""The loop behind `run.steps`: it restores the state, and then yields the steps that are left."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from regrow.core.common.errors import BadInput
from regrow.training.api import closures, learning_rate
from regrow.training.api.step import Step
from regrow.training.checkpoint import model_files
from regrow.training.data.base import DataSource, LoadPlan
from regrow.training.discovery import refusals
from regrow.training.health.numerics_checker import NumericsChecker
from regrow.training.reduction.reducers import Reducer
from regrow.training.runtime.registered_state import RegisteredState
from regrow.training.runtime.session import UNKNOWN_TOTAL, Session
from regrow.training.state.snapshot import SnapshotMetadata
from regrow.training.util.seeds import seed_all

# Up to this step, state that could not be restored is refused. Later it gets a warning, as to stop
# would cost more.
_FIRST_STEPS = 4


@dataclass
class Loop:
    """Drives a `Session` with Regrow's data order and gradient reduction, and yields the steps."""

    total: int
    epochs: int | None
    data: DataSource
    state: RegisteredState
    reducer: Reducer
    scaler: torch.amp.GradScaler | None
    session: Session

    def __post_init__(self) -> None:
        self.app_state = self.state.app_state
        self.done = 0
        self._step: Step | None = None
        self._updating = False  # an optimizer has begun its update in this step
        self._rate_factor = learning_rate.factor(
            self.app_state.optimizers[0], self.session.overrides.lr
        )
        self._may_refuse = self.session.start is None or self.session.resumes_earlier_run
        self._warned = False

    @property
    def is_drawing(self) -> bool:
        """Whether the script is inside `step.micro_batches()`."""
        return self._step is not None and self._step._stage == "drawing"

    def restore(self) -> Iterator[Step]:
        """Load the state, and return the steps that are left."""
        session, retraining = self.session, self.session.retraining
        self.total = min(self.total, retraining.last_step or self.total)
        if retraining.score_only and self.total == UNKNOWN_TOTAL:
            self.total = 1
        if session.start is None:
            self._load_weights()
        first = max(self.total - 1, 0) if retraining.score_only else 0
        metadata = session.restore(self.state, self.total, first_step=first, on_loaded=self._resume)
        weights = self.state.finite_weights
        self._checker = NumericsChecker(self.app_state, weights, self.reducer, self.scaler, session)
        self.done = metadata.step
        return self._steps(metadata.step if metadata.broke_out_of == self.total else self.total)

    def _resume(self, metadata: SnapshotMetadata) -> None:
        self.data.start(
            LoadPlan(self.total, self.reducer.own_indices, self.session.leave_if_interrupted)
        )
        self.data.resume(metadata)
        if self.scaler:  # it sets itself up on first use, and a rank may own no micro-batch
            self.scaler.scale(torch.zeros((), device=self.data.device))

    def _track_unlisted(self) -> None:
        unlisted = self.app_state.unlisted
        if unlisted.exchanges is None:  # or an earlier generation of this run has passed
            refusals.require_restorable(
                ranks_can_be_lost=self.session.keeps_state and dist.get_world_size() > 1
            )
        for change in unlisted.begin():
            self.session.notice(change)
        if self.session.keeps_state and unlisted.exchanges is None:
            with self.session.collective():
                unlisted.agree()

    def _compare_ranks(self, made: int) -> None:
        """Check that unlisted state is alike on all ranks, after 1, 3, 7, 15 and so on steps."""
        if not (self.app_state.unlisted.compares and made and made & (made + 1) == 0):
            return
        with self.session.collective():
            name, is_deliberate = self.app_state.unlisted.find_rank_mismatch()
        self.session.lap("waiting")
        if name is None or self._warned:
            return
        problem = f"`{name}` differs between the ranks, so it would be lost with one of them"
        if self._may_refuse and (made <= _FIRST_STEPS or is_deliberate):
            raise BadInput(f"run.steps: {problem}. Keep it, and update it, on every rank alike.")
        self._warned = True
        self.session.notice(problem)

    def _exchange_unlisted(self) -> None:
        if self.app_state.unlisted.exchanges:
            self.session.lap("other")
            with self.session.collective():
                self.app_state.unlisted.exchange()
            self.session.lap("waiting")

    def _announce_layout(self, optimizer: object, *_: object) -> None:
        for partition in self.app_state.partitions.values():
            if partition.optimizer is optimizer and self.session.keeps_state:
                with self.session.collective():
                    partition.announce_layout()

    def _load_weights(self, *_: object) -> None:
        self.state.mesh.reshard()
        if folder := self.session.retraining.init_from:
            model_files.load(
                self.app_state, Path(folder), scoring=self.session.retraining.score_only
            )

    def _steps(self, last: int) -> Iterator[Step]:
        self._track_unlisted()
        first = self.done + 1
        hooks = [one.register_step_pre_hook(self._on_update) for one in self.app_state.optimizers]
        hooks += [
            one.optimizer.register_step_post_hook(self._announce_layout)
            for one in self.app_state.partitions.values()
        ]
        hooks += learning_rate.scale(self.app_state.optimizers[0], self._rate_factor)
        # A script may evaluate in its last step or after the loop. To be scored in either place,
        # a model goes through that one step, and whatever the step changes is put back.
        scoring = self.session.retraining.score_only
        if scoring:
            hooks += [
                one.register_step_post_hook(self._load_weights) for one in self.app_state.optimizers
            ]
        try:
            for number in range(first, last + 1):
                if self.epochs is not None and self.data.epoch(number) >= self.epochs:
                    break
                step = self._step = self._begin(number)
                self._compare_ranks(number - first)
                try:
                    yield step
                except GeneratorExit:
                    self.app_state.unlisted.leave()
                    self._leave(step)
                    raise
                if scoring:
                    self._load_weights()
                if step._totals:
                    self._exchange_unlisted()
                self._end(step)
            self.session.save()
            seed_all(self.data.seed_for(min(last, self.done), "end"), self.data.device)
        finally:
            self._step = None
            for hook in hooks:
                hook.remove()

    def _begin(self, number: int) -> Step:
        self.session.begin_step(number)
        self._updating = False
        seed_all(self.data.seed_for(number, "before"), self.data.device)
        values = self.state.values
        return Step(
            number, self.data, self.reducer, self.scaler, values, self.session, self._checker
        )

    def _end(self, step: Step) -> None:
        if step._stage == "drawing":
            raise RuntimeError(
                f"Step {step.number} ended before step.micro_batches() did. That loop must run "
                "until it stops by itself, as it reduces the gradients after its last batch. Do "
                "not break out of it, and put it first in a zip: zip(step.micro_batches(), other)."
            )
        if step._totals is None:
            raise RuntimeError(
                f"Step {step.number} ended before step.micro_batches() did. Every rank must draw "
                "all of its batches in every step."
            )
        if self.session.keeps_state:
            self.app_state.unlisted.hooks.require_unchanged()
            self._confirm_gradients()
        self.session.end_step(self.state, step.number, step._totals.loss)
        self.done = step.number

    def _leave(self, step: Step) -> None:
        """Handle an early exit. Python closes the loop alike for a `break` and for an exception."""
        done = self.done = step.number if step._stage == "reduced" else step.number - 1
        if self.session.retraining.score_only:
            self._load_weights()
        if step._stage != "drawing":
            self.session.save_early_exit(self.state, done, self.total)
        seed_all(self.data.seed_for(done, "end"), self.data.device)

    def _on_update(self, optimizer: torch.optim.Optimizer, *call: Any) -> closures.Call | None:
        if self._step and self._step._stage == "drawing":
            raise RuntimeError(
                "optimizer.step() was called inside step.micro_batches(), or after a loop that did "
                "not run it to its end. Call it after that loop, when the gradients are those of "
                "the whole batch. A zip stops at its first argument, so write "
                "zip(step.micro_batches(), other)."
            )
        if (followed := closures.follow(call, self.session, self._before_update)) is None:
            self._before_update(optimizer)
        return followed

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.reducer.trained.note_update(optimizer)
        if self._step and self._step._stage == "reduced":
            self._confirm_gradients()
        self.session.before_update(self.app_state.optimizers)

    def _confirm_gradients(self) -> None:
        """Confirm the script's own collectives, as for clipping.

        Once a step, even with no update.
        """
        if not self._updating:
            self._updating = True
            self.session.confirm()
