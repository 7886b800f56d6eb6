"""The loop behind `run.steps`: restore, then yield steps and mark the state after each."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from regrow.core.errors import BadInput
from regrow.core.messages import Progress
from regrow.training import closures, rate, refusals, shards, transfer, weights
from regrow.training.data import Course, Data
from regrow.training.host import Host
from regrow.training.mesh import Mesh
from regrow.training.pages import about_to_fill
from regrow.training.parts import Misfit, Parts
from regrow.training.reducers import Reducer
from regrow.training.referee import Referee
from regrow.training.seeds import seed_all
from regrow.training.snapshot import Head, Mark, Snapshot
from regrow.training.starts import Held, OnDisk, Start
from regrow.training.step import Step
from regrow.training.values import Values

# Stands for the length of a loop that ends when a stream has, whenever that may be.
UNKNOWN = sys.maxsize
# So many steps into a run, what could not be restored is refused. Later that would cost more.
_FIRST_STEPS = 4


@dataclass
class Loop:
    total: int
    epochs: int | None
    data: Data
    parts: Parts
    mesh: Mesh
    reducer: Reducer
    scaler: torch.amp.GradScaler | None
    values: Values
    host: Host

    def __post_init__(self) -> None:
        self._mark: Mark | None = None
        self._step: Step | None = None
        self._updating = False  # an optimizer has begun to, in this step
        self._rate_factor = rate.factor(self.parts.optimizers[0], self.host.overrides.lr)
        self._may_refuse = self.host.start is None
        self._warned = False
        self.done = 0

    @property
    def is_drawing(self) -> bool:
        """It is inside `step.micro_batches()`."""
        return self._step is not None and self._step._stage == "drawing"

    def restore(self) -> Iterator[Step]:
        """Load the state, and return the steps that are left."""
        host, start = self.host, self.host.start
        self.total = min(self.total, host.retraining.last_step or self.total)
        if host.retraining.score_only and self.total == UNKNOWN:
            self.total = 1
        if self.mesh.sharded:
            self.parts.require_reshardable(self.parts.capture()[1])
        if start is None:
            self._load_weights()
            start = self._begin_anew(max(self.total - 1, 0) if host.retraining.score_only else 0)
        host.check_fit(self.data.layout)
        try:
            self._load(start)
        except Misfit as misfit:
            raise BadInput(host.explain_misfit(str(misfit))) from None
        self.values.load(start.head.values.now)
        self._referee = Referee(self.parts, self.reducer, self.scaler, host)
        self.data.start(Course(self.total, self.reducer.turns, host.leave_if_interrupted))
        self.data.resume(start.head)
        if self.scaler:  # it sets itself up on first use, and a rank may own no micro-batch
            self.scaler.scale(torch.zeros((), device=self.data.device))
        broke = start.head.broke_out_of == self.total
        first = self._capture(start.step).with_values(start.head.values.now)
        self._mark = Mark(first.but(broke_out_of=self.total if broke else None))
        size, total = self.data.options.global_batch, None if self.total == UNKNOWN else self.total
        progress = Progress(generation=0, step=start.step, total=total, samples_per_step=size)
        micro_batch = self.data.options.own_micro_batch
        host.confirm()
        host.restored(self._mark, progress, micro_batch, self._referee.weights, self.mesh)
        self.done = start.step
        return self._steps(start.step if broke else self.total)

    def _begin_anew(self, step: int) -> Start:
        """Whatever is replicated comes from the first rank that has it."""
        with self.host.collective():
            self.parts.unlisted.start_alike()
        parts, tensors = self.parts.capture()
        own = {path: one for path, one in tensors.items() if shards.is_sharded(one)}
        whole = {path: one for path, one in tensors.items() if path not in own}
        with self.host.collective(), torch.no_grad():
            first = transfer.spread(Snapshot(self._head(step, parts), whole), [0])
            for tensor in own.values():
                self.mesh.equalize(tensor)
        return Held(Snapshot(first.head, first.tensors | own))

    def _load(self, start: Start) -> None:
        self.parts.check_fit(start.head)
        with self.host.collective():
            is_own = self.host.start is None
            if whole := start.whole() if is_own or not self.mesh.sharded else None:
                tensors = whole.tensors
            else:
                tensors = self.parts.places_for(start.head)
                targets = {
                    p: (shards.box_of(one, p), about_to_fill(shards.local(one)))
                    for p, one in tensors.items()
                    if not one.is_meta
                }
                start.fill(targets, self.host.leave_if_interrupted)
        # A recovery may also come from a checkpoint, and must not follow the world size.
        new_run = isinstance(start, OnDisk) and start.head.run != self._run
        self._may_refuse |= new_run
        self._tell(self.parts.load(start.head, tensors, new_run=new_run))

    @property
    def _run(self) -> str:
        plan = getattr(self.host, "plan", None)
        return f"{plan.run_id}/{plan.epoch}" if plan else ""

    def _tell(self, changes: list[str]) -> None:
        for change in changes:
            self.host.notice(change)

    def _begin_watching(self) -> None:
        unlisted = self.parts.unlisted
        if unlisted.exchanges is None:  # or an earlier generation of this run has passed
            refusals.require_restorable(
                ranks_can_be_lost=self.host.keeps_state and dist.get_world_size() > 1
            )
        self._tell(unlisted.begin())
        if self.host.keeps_state and unlisted.exchanges is None:
            with self.host.collective():
                unlisted.agree()

    def _compare_ranks(self, made: int) -> None:
        """After 1, 3, 7, 15 and so on of this entry's steps."""
        if not (self.parts.unlisted.compares and made and made & (made + 1) == 0):
            return
        with self.host.collective():
            name, is_meant = self.parts.unlisted.unlike()
        self.host.lap("waiting")
        if name is None or self._warned:
            return
        problem = f"`{name}` differs between the ranks, so it would be lost with one of them"
        if self._may_refuse and (made <= _FIRST_STEPS or is_meant):
            raise BadInput(f"run.steps: {problem}. Keep it, and update it, on every rank alike.")
        self._warned = True
        self.host.notice(problem)

    def _exchange(self) -> None:
        if self.parts.unlisted.exchanges:
            self.host.lap("other")
            with self.host.collective():
                self.parts.unlisted.exchange()
            self.host.lap("waiting")

    def _tell_layout(self, optimizer: object, *_: object) -> None:
        for partition in self.parts.partitions.values():
            if partition.optimizer is optimizer and self.host.keeps_state:
                with self.host.collective():
                    partition.tell_layout()

    def _load_weights(self, *_: object) -> None:
        self.mesh.reshard()
        if folder := self.host.retraining.init_from:
            weights.load(self.parts, Path(folder), scoring=self.host.retraining.score_only)

    def _steps(self, last: int) -> Iterator[Step]:
        self._begin_watching()
        first = self.done + 1
        hooks = [one.register_step_pre_hook(self._on_update) for one in self.parts.optimizers]
        hooks += [
            one.optimizer.register_step_post_hook(self._tell_layout)
            for one in self.parts.partitions.values()
        ]
        hooks += rate.scale(self.parts.optimizers[0], self._rate_factor)
        # A script may evaluate in its last step or after the loop. To be scored in either place,
        # a model goes through that one step, and whatever the step changes is put back.
        scoring = self.host.retraining.score_only
        if scoring:
            hooks += [
                one.register_step_post_hook(self._load_weights) for one in self.parts.optimizers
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
                    self.parts.unlisted.leave()
                    self._leave(step)
                    raise
                if scoring:
                    self._load_weights()
                if step._totals:
                    self._exchange()
                self._end(step)
            if self.host.keeps_state and self._mark and (snapshot := self._mark.snapshot()):
                self.host.finished(snapshot)
            self.host.stepping(None)
            seed_all(self.data.seed_for(min(last, self.done), "end"), self.data.device)
        finally:
            self._step = None
            for hook in hooks:
                hook.remove()

    def _begin(self, number: int) -> Step:
        self.host.leave_if_interrupted()
        self.host.stepping(number)
        self._updating = False
        seed_all(self.data.seed_for(number, "before"), self.data.device)
        assert self._mark
        return Step(
            number,
            self.data,
            self.reducer,
            self.scaler,
            self.values,
            self.host,
            self._referee,
            self._mark,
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
        if self.host.keeps_state:
            self.parts.unlisted.hooks.require_unchanged()
            self._confirm_gradients()
            # Captured first, so that state which cannot be saved keeps the step from counting.
            snapshot = self._capture(step.number)
            self._mark = Mark(snapshot.with_values(self.host.end_step(self.values)))
            self.host.stepped(self._mark, step._totals)
        else:
            self.values.mark()  # refuses now what `regrow run` would refuse later
        self.done = step.number

    def _leave(self, step: Step) -> None:
        """Python closes the loop in the same way for a `break` and for an exception."""
        done = self.done = step.number if step._stage == "reduced" else step.number - 1
        if self.host.retraining.score_only:
            self._load_weights()
        if self.host.keeps_state and step._stage != "drawing":
            self.host.left(self._capture(done).but(broke_out_of=self.total))
        seed_all(self.data.seed_for(done, "end"), self.data.device)

    def _on_update(self, optimizer: torch.optim.Optimizer, *call: Any) -> closures.Call | None:
        if self._step and self._step._stage == "drawing":
            raise RuntimeError(
                "optimizer.step() was called inside step.micro_batches(), or after a loop that did "
                "not run it to its end. Call it after that loop, when the gradients are those of "
                "the whole batch. A zip stops at its first argument, so write "
                "zip(step.micro_batches(), other)."
            )
        if (followed := closures.follow(call, self.host, self._before_update)) is None:
            self._before_update(optimizer)
        return followed

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.reducer.trained.note_update(optimizer)
        if self._step and self._step._stage == "reduced":
            self._confirm_gradients()
        if self._mark:
            self.host.updating(self.parts.optimizers)
            self._mark.void()

    def _confirm_gradients(self) -> None:
        """The script may have reduced more, say to clip. Once a step, even with no update."""
        if not self._updating:
            self._updating = True
            self.host.confirm()

    def _capture(self, step: int) -> Snapshot:
        self.mesh.reshard()
        parts, tensors = self.parts.capture()
        if self.mesh.sharded:
            self.parts.require_reshardable(tensors)
            wrappers = list(filter(shards.is_sharded, tensors.values()))
            held, boxes = shards.split(tensors)
            boxes |= self.parts.mark_as_partitioned(held) if self.mesh.partitioned else {}
            return Snapshot(self._head(step, parts), held, boxes, wrappers)
        return Snapshot(self._head(step, parts), tensors)

    def _head(self, step: int, parts: dict[str, Any]) -> Head:
        return Head(
            step=step,
            run=self._run,
            schedule=self.data.layout,
            positions=self.data.positions,
            parts=parts,
            values=self.values.mark(),
            logged=self.host.logged_up_to(step),
        )
