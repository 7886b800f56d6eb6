"""Writes checkpoints in the background, so that slow or absent storage never holds up a step."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from regrow.core.checkpoint import layout, snapshot_policy, snapshot_protocol
from regrow.core.job import events as ev
from regrow.core.protocol.messages import GenerationPlan, Save
from regrow.training.checkpoint.disk import final_save
from regrow.training.checkpoint.disk.checkpoint_folder import CheckpointFolder, Saveable
from regrow.training.checkpoint.disk.sharded_snapshot import NonFiniteState, ShardedSnapshot
from regrow.training.health import watchdog
from regrow.training.state import numerics
from regrow.training.state.snapshot import Snapshot

_ATTEMPTS = 2
# Each waiting checkpoint is a whole copy of the state in memory.
_MAX_WAITING = 2


class _FinalSave(NamedTuple):
    """A final save, which no later one will make up for."""

    contents: Saveable
    seconds: float
    is_abandoned: Callable[[], bool]


class AsyncCheckpointWriter:
    """A worker's queue of checkpoints to write.

    It outlives generations, and reports each outcome.
    """

    def __init__(self, plan: GenerationPlan, report: Callable[[ev.AgentReport], None]) -> None:
        self.store = CheckpointFolder.of(plan)
        self.weights: frozenset[str] = frozenset()  # the paths of those that must be finite
        self.non_finite: str | None = None  # a tensor for which a checkpoint has been refused
        self._plan = plan
        self._saves = not plan.retraining.score_only
        self._report = report
        self._fence = layout.Fence()
        self._waiting: deque[Saveable | None] = deque()  # None only raises the fence
        self._busy = False
        self._changed = threading.Condition()
        self._newest: int | None = None
        self._stored: int | None = None
        self._final: _FinalSave | None = None  # until its turn comes
        self.has_result = False  # a final save has been asked for in this generation
        self._given_up: int | None = None
        self._last_time = plan.checkpoint.latest_time
        self._save_seconds: float | None = None
        self._stall_seconds = 0.0
        if plan.restore.began_fresh:
            with contextlib.suppress(OSError):  # another of the node's ranks is doing the same
                for was, now in self.store.archive_other_runs():
                    reason = f"{was.name} is from before --fresh; it is now {now}"
                    report(ev.CheckpointSkipped(path=str(was), reason=reason))
        threading.Thread(target=self._work, name="regrow-checkpoints", daemon=True).start()

    def enter(self, plan: GenerationPlan, *, fence_off_others: bool) -> None:
        """Begins a generation. With `fence_off_others`, older writers are locked out at once."""
        self._fence = layout.Fence(epoch=plan.run_epoch, generation=plan.generation)
        self._plan, self.non_finite = plan, None
        self._final, self._given_up, self.has_result = None, None, False
        # Another rank may have been writing the checkpoints until now.
        own = None if self._newest is None else self._last_time
        self._last_time = max(filter(None, [own, plan.checkpoint.latest_time]), default=None)
        if fence_off_others:
            self._enqueue(None)

    @property
    def newest_step(self) -> int | None:
        """The step of the last checkpoint that this worker has written, or is writing."""
        return self._newest

    def is_due(self, step: int) -> bool:
        """Whether to save after this step. It always is while the job has no checkpoint."""
        if self._last_time is None:
            return self._saves
        since, auto = time.time() - self._last_time, self._auto_seconds() or layout.AUTO_SECONDS
        return self._saves and layout.is_due(self.store.policy, step, since, auto)

    def after_step(self, snapshot: Snapshot) -> None:
        """Saves `snapshot` if a checkpoint is due. It may share memory with the model."""
        if self.is_due(snapshot.step):
            began = time.monotonic()
            kept = snapshot if self._last_time is None else snapshot.on_host(copy=True)
            self._stall_seconds = time.monotonic() - began
            self.save_due(kept)

    def save_due(self, contents: Saveable) -> None:
        """Saves a checkpoint that is due, and waits for it if it is the job's first."""
        # Until there is one checkpoint, the loss of every replica would be the end of the job.
        is_first = self._last_time is None
        self.save(contents)
        if is_first:
            self.wait()

    def save(self, contents: Saveable) -> None:
        """Queues a checkpoint. `contents` must not change until it is written."""
        if self._saves and contents.step != self._newest:
            self._newest, self._last_time = contents.step, time.time()
            self._enqueue(contents)
        else:
            _release(contents)

    def save_final(
        self,
        contents: Saveable,
        *,
        retry: bool = True,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        """As `save`, but it retries while the storage fails. `wait` waits for that too."""
        if not self._saves:
            _release(contents)
            return
        plan, self.has_result = self._plan, True
        self._newest, self._last_time = contents.step, time.time()
        self._final = _FinalSave(
            contents,
            plan.checkpoint.final_save_seconds if retry else 0.0,
            lambda: self._plan is not plan or is_abandoned(),
        )
        self._enqueue(contents)

    def wait(self) -> None:
        """Waits until every queued checkpoint is written or has failed."""
        with watchdog.long_section(), self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._busy)

    def _enqueue(self, snapshot: Saveable | None) -> None:
        with self._changed:
            if snapshot:
                self._drop_superseded()
            self._waiting.append(snapshot)
            self._changed.notify_all()

    def _drop_superseded(self) -> None:
        """A newer checkpoint replaces one that has not been started, except a milestone."""
        policy = self.store.policy
        kept = [one for one in self._waiting if one and layout.is_milestone(policy, one.step)]
        for lost in kept[_MAX_WAITING - 1 :]:
            error = "the store is too slow for checkpoints.keep_every"
            self._report(ev.CheckpointFailed(step=lost.step, error=error))
        staying = kept[: _MAX_WAITING - 1]
        for one in self._waiting:
            if not any(one is other for other in staying):
                _release(one)
        self._waiting = deque(staying)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                snapshot, self._busy = self._waiting.popleft(), True
            if snapshot:
                self._process(snapshot)
                _release(snapshot)
            else:
                with contextlib.suppress(OSError, layout.Fenced):  # the next write reports it
                    self.store.raise_fence(self._fence)
            del snapshot

    def _process(self, contents: Saveable) -> None:
        final, step = self._final, contents.step
        if not (final and final.contents is contents):
            outcome = self._write(contents)
        else:
            self._final = None if self._final is final else self._final
            folder = self.store.root / layout.folder_name(step)
            is_stored = step == self._stored and os.path.isdir(folder)  # noqa: PTH112 - never raises
            if is_stored or step == self._given_up:
                return
            attempt, plan = partial(self._attempt, contents), self._plan
            outcome = final_save.save_with_fallback(
                attempt, contents, plan, final.seconds, self._report, final.is_abandoned
            )
        if isinstance(outcome, ev.CheckpointSaved):
            self._stored = step
        else:
            self._newest = None if self._newest == step else self._newest
            self._given_up = step if outcome.stage == "given_up" else self._given_up
        self._report(outcome)

    def _write(self, contents: Saveable) -> ev.CheckpointSaved | ev.CheckpointFailed:
        problem = ""
        for _ in range(_ATTEMPTS):
            try:
                return self._attempt(contents)
            except Exception as error:  # noqa: BLE001 - reported, and training must go on
                problem = f"{type(error).__name__}: {error}"
        return ev.CheckpointFailed(step=contents.step, error=problem)

    def _attempt(self, contents: Saveable) -> ev.CheckpointSaved:
        began = time.monotonic()
        try:
            path = self._store(contents)
        except NonFiniteState as error:
            self.non_finite = error.path
            raise
        seconds = self._save_seconds = self._stall_seconds + time.monotonic() - began
        return ev.CheckpointSaved(
            step=contents.step,
            path=str(path),
            seconds=seconds,
            stall_seconds=self._stall_seconds or None,
            auto_seconds=None if self.store.policy.every else self._auto_seconds(),
        )

    def _store(self, contents: Saveable) -> Path:
        self.store.weights = self.weights
        if isinstance(contents, ShardedSnapshot):
            contents.weights = self.weights
        elif bad := numerics.find_non_finite(contents.tensors, self.weights):
            raise NonFiniteState(bad)
        path = self.store.save(contents, lambda: self._fence)
        if isinstance(contents, ShardedSnapshot) and not self._plan.checkpoint.upload_to:
            self._store_second_copy(contents)
        return path

    def _store_second_copy(self, contents: ShardedSnapshot) -> None:
        """Has another node write a copy if this disk would be lost with this node."""
        other = contents.addresses[snapshot_policy.second_copy_node(len(contents.addresses))]
        if other.node not in contents.with_own_disk:
            return
        save = Save(rank=0, snapshot_addresses=list(contents.addresses))
        request = snapshot_protocol.WriteAll(plan=self._plan, save=save, key=contents.key)
        try:
            contents.client.request(other, request)
        except OSError as error:
            reason = f"step {contents.step} is on one node's disk only, as its copy failed: {error}"
            self._report(ev.Notice(reason=reason))

    def _auto_seconds(self) -> float | None:
        plan = self._plan
        if (cost := self._save_seconds or plan.checkpoint.latest_seconds) is None:
            return None
        rate = layout.failure_rate(
            plan.rendezvous.nodes,
            plan.checkpoint.incidents,
            time.time() - plan.checkpoint.run_began,
        )
        return layout.young_daly(cost, rate)


def _release(contents: Saveable | None) -> None:
    if isinstance(contents, ShardedSnapshot):
        contents.close()
