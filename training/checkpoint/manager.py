"""Takes a rank's snapshots and checkpoints in one generation.

A replica is saved from a copy in rank 0's memory, and a sharded model from the nodes' snapshot
stores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.layout import is_milestone
from regrow.core.checkpoint.snapshot_policy import SnapshotSetKey
from regrow.core.common.errors import Diverged
from regrow.core.job import events as ev
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint import model_files
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.disk.sharded_snapshot import ShardedSnapshot
from regrow.training.checkpoint.memory.snapshotter import Snapshotter
from regrow.training.checkpoint.storage_tiers import StorageTiers
from regrow.training.health import watchdog
from regrow.training.reduction.step_totals import StepFlags
from regrow.training.state import numerics
from regrow.training.state.snapshot import Snapshot


@dataclass
class CheckpointManager:
    """Saves state at each point of the training loop. All ranks call alike; rank 0 writes."""

    plan: GenerationPlan
    rank: int
    snapshotter: Snapshotter
    writer: AsyncCheckpointWriter
    storage: StorageTiers
    report: Callable[[ev.AgentReport], None]
    is_interrupted: Callable[[], bool]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.sharded = self.snapshotter.layout.sharded
        self.broke_at: int | None = None  # the step after which the loop was left early
        self._state_at_break: Snapshot | SnapshotSetKey | None = None
        self._non_finite: str | None = None

    def on_restored(self, snapshot: Snapshot, tier: ev.Tier) -> None:
        """Saves the restored state if it comes from `--from`, or is a milestone from memory."""
        plan = self.plan
        if plan.restore.start_from:
            self.start_history_at(snapshot, "is undone by --from", snapshot.step)
        elif tier in ("in-process", "memory") and is_milestone(plan.checkpoint.spec, snapshot.step):
            self._save(self._detach(snapshot))  # a lost rank 0 may not have saved it

    def flags(self, step: int, flags: StepFlags) -> StepFlags:
        """Adds this rank's snapshot status, and whether a checkpoint is due, to a step's flags."""
        save = self.sharded and self.rank == 0 and self.writer.is_due(step)
        return self.snapshotter.flags(flags)._replace(save=save)

    def on_step_end(self, snapshot: Snapshot, flags: StepFlags) -> None:
        """Takes the snapshot and the checkpoint that are due after a step."""
        self.snapshotter.on_step_end(snapshot, flags)
        if self.rank != 0:
            return
        if not self.sharded:
            self.writer.after_step(snapshot)
        elif flags.save:
            self.writer.save_due(self._sharded_snapshot(self.snapshotter.key(snapshot.step)))
        if self.writer.non_finite and self.sharded:
            raise Diverged.in_update(self.writer.non_finite, snapshot.step)
        if self.writer.non_finite:  # and yet the gradients are finite, as behind a ReLU
            self._require_finite(self._find_non_finite(snapshot), snapshot.step)

    def on_loop_end(self, snapshot: Snapshot) -> Snapshot | None:
        """Saves the final state when the loop has run to its end.

        Returns a copy that later code cannot change, unless the snapshot store has one.
        """
        self._require_finite(self._find_non_finite(snapshot), snapshot.step)
        kept = self.snapshotter.take_now(snapshot) if self.sharded else snapshot.on_host(copy=True)
        self._save_result(kept)
        return kept if isinstance(kept, Snapshot) else None

    def on_early_exit(self, snapshot: Snapshot) -> None:
        """Keeps the state of a loop that was left early.

        It cannot raise, as Python is closing that.
        """
        self.broke_at, self._non_finite = snapshot.step, self._find_non_finite(snapshot)
        if self.sharded:
            self._state_at_break = self.snapshotter.store_on_exit(snapshot, broke=True)
        elif self.rank == 0:
            self._state_at_break = snapshot.on_host(copy=True)

    def on_return(self) -> None:
        """Raises if the state with which the loop was left early is not finite."""
        self._require_finite(self._non_finite, self.broke_at or 0)

    def on_all_returned(self) -> None:
        """Saves the state of a loop that was left early, once every rank has returned.

        Only then is it known to have been a `break`: on one rank, the script may have swallowed a
        fault's error.
        """
        if self._state_at_break:
            self._save_result(self._state_at_break)

    def start_history_at(self, snapshot: Snapshot, why: str, first_undone: int) -> None:
        """Saves this step and archives those that it undoes, so a later resume finds this one."""
        kept = self.snapshotter.take_now(snapshot) if self.sharded else snapshot
        if self.rank != 0:
            return
        self.writer.wait()
        self.storage.undo(first_undone, why, self.plan.restore.start_from, self.report)
        self._save(kept)
        self.writer.wait()
        self.storage.flush()

    def _detach(self, snapshot: Snapshot) -> Snapshot | SnapshotSetKey:
        if self.sharded:
            return self.snapshotter.take_now(snapshot)
        return snapshot.on_host(copy=self.rank == 0)

    def _save(self, kept: Snapshot | SnapshotSetKey) -> None:
        if self.rank == 0:
            self.writer.save(kept if isinstance(kept, Snapshot) else self._sharded_snapshot(kept))

    def _save_result(self, kept: Snapshot | SnapshotSetKey) -> None:
        if self.rank == 0:
            contents = kept if isinstance(kept, Snapshot) else self._sharded_snapshot(kept)
            self.writer.save_final(contents, is_abandoned=self.is_interrupted)
        if self.rank == 0 and self.plan.retraining.export:
            whole = kept if isinstance(kept, Snapshot) else self._gather_weights(kept)
            model_files.export(whole, Path(self.plan.output_dir))

    def _gather_weights(self, key: SnapshotSetKey) -> Snapshot:
        shards = self._sharded_snapshot(key)
        with watchdog.long_section(), shards.client:
            metadata = shards.metadata
            specs = {
                p: spec for p, spec in metadata.tensors.items() if not p.startswith("optimizer.")
            }
            whole = Snapshot.allocate(metadata.model_copy(update={"tensors": specs}))
            shards.fill({p: (Chunk.whole(one.shape), one) for p, one in whole.tensors.items()})
        return whole

    def _sharded_snapshot(self, key: SnapshotSetKey) -> ShardedSnapshot:
        plan = self.plan
        shards = ShardedSnapshot(
            key,
            plan.restore.snapshot_key,
            plan.restore.snapshot_addresses,
            is_abandoned=self.is_interrupted,
        )
        shards.pin(self.while_waiting)
        return shards

    def _find_non_finite(self, snapshot: Snapshot) -> str | None:
        checks = self.sharded or self.rank == 0
        return numerics.find_non_finite(snapshot.tensors, self.writer.weights) if checks else None

    @staticmethod
    def _require_finite(path: str | None, step: int) -> None:
        if path:
            raise Diverged.in_update(path, step)
