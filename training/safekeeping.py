"""Takes a rank's snapshots and checkpoints in one generation.

A replica is saved from a copy in rank 0's memory, and a sharded model from the nodes' snapshot
stores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from regrow.core import events as ev
from regrow.core.boxes import Box
from regrow.core.checkpoint import is_milestone
from regrow.core.errors import Diverged
from regrow.core.memory import SetKey
from regrow.core.messages import GenerationPlan
from regrow.training import numbers, pulse, weights
from regrow.training.keeper import Keeper
from regrow.training.ledger import Flags
from regrow.training.scattered import Scattered
from regrow.training.snapshot import Snapshot
from regrow.training.tiers import Tiers
from regrow.training.writer import Writer


@dataclass
class Safekeeping:
    """Saves state at each point of the training loop. All ranks call alike; rank 0 writes."""

    plan: GenerationPlan
    rank: int
    snapshotter: Keeper
    writer: Writer
    tiers: Tiers
    report: Callable[[ev.Report], None]
    is_interrupted: Callable[[], bool]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.sharded = self.snapshotter.layout.sharded
        self.broke_at: int | None = None  # the step after which the loop was left early
        self._state_at_break: Snapshot | SetKey | None = None
        self._non_finite: str | None = None

    def restored(self, snapshot: Snapshot, tier: ev.Rung) -> None:
        """Saves the restored state if it comes from `--from`, or is a milestone from memory."""
        plan = self.plan
        if plan.restore.start_from:
            self.start_history_at(snapshot, "is undone by --from", snapshot.step)
        elif tier in ("in-process", "memory") and is_milestone(plan.checkpoint.spec, snapshot.step):
            self._save(self._detach(snapshot))  # a lost rank 0 may not have saved it

    def flags(self, step: int, flags: Flags) -> Flags:
        """Adds this rank's snapshot status, and whether a checkpoint is due, to a step's flags."""
        save = self.sharded and self.rank == 0 and self.writer.is_due(step)
        return self.snapshotter.flags(flags)._replace(save=save)

    def stepped(self, snapshot: Snapshot, flags: Flags) -> None:
        """Takes the snapshot and the checkpoint that are due after a step."""
        self.snapshotter.stepped(snapshot, flags)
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

    def finished(self, snapshot: Snapshot) -> Snapshot | None:
        """Saves the final state when the loop has run to its end.

        Returns a copy that later code cannot change, unless the snapshot store has one.
        """
        self._require_finite(self._find_non_finite(snapshot), snapshot.step)
        kept = self.snapshotter.finished(snapshot) if self.sharded else snapshot.on_host(copy=True)
        self._save_result(kept)
        return kept if isinstance(kept, Snapshot) else None

    def left(self, snapshot: Snapshot) -> None:
        """Keeps the state of a loop that was left early.

        It cannot raise, as Python is closing that.
        """
        self.broke_at, self._non_finite = snapshot.step, self._find_non_finite(snapshot)
        if self.sharded:
            self._state_at_break = self.snapshotter.hand_in(snapshot, broke=True)
        elif self.rank == 0:
            self._state_at_break = snapshot.on_host(copy=True)

    def returned(self) -> None:
        """Raises if the state with which the loop was left early is not finite."""
        self._require_finite(self._non_finite, self.broke_at or 0)

    def dismissed(self) -> None:
        """Saves the state of a loop that was left early, once every rank has returned.

        Only then is it known to have been a `break`: on one rank, the script may have swallowed a
        fault's error.
        """
        if self._state_at_break:
            self._save_result(self._state_at_break)

    def start_history_at(self, snapshot: Snapshot, why: str, first_undone: int) -> None:
        """Saves this step and archives those that it undoes, so a later resume finds this one."""
        kept = self.snapshotter.finished(snapshot) if self.sharded else snapshot
        if self.rank != 0:
            return
        self.writer.wait()
        self.tiers.undo(first_undone, why, self.plan.restore.start_from, self.report)
        self._save(kept)
        self.writer.wait()
        self.tiers.flush()

    def _detach(self, snapshot: Snapshot) -> Snapshot | SetKey:
        if self.sharded:
            return self.snapshotter.finished(snapshot)
        return snapshot.on_host(copy=self.rank == 0)

    def _save(self, kept: Snapshot | SetKey) -> None:
        if self.rank == 0:
            self.writer.save(kept if isinstance(kept, Snapshot) else self._sharded_snapshot(kept))

    def _save_result(self, kept: Snapshot | SetKey) -> None:
        if self.rank == 0:
            contents = kept if isinstance(kept, Snapshot) else self._sharded_snapshot(kept)
            self.writer.save_last(contents, is_abandoned=self.is_interrupted)
        if self.rank == 0 and self.plan.retraining.export:
            whole = kept if isinstance(kept, Snapshot) else self._gather_weights(kept)
            weights.export(whole, Path(self.plan.output_dir))

    def _gather_weights(self, key: SetKey) -> Snapshot:
        shards = self._sharded_snapshot(key)
        with pulse.long_section(), shards.client:
            metadata = shards.metadata
            specs = {
                p: spec for p, spec in metadata.tensors.items() if not p.startswith("optimizer.")
            }
            whole = Snapshot.allocate(metadata.model_copy(update={"tensors": specs}))
            shards.fill({p: (Box.whole(one.shape), one) for p, one in whole.tensors.items()})
        return whole

    def _sharded_snapshot(self, key: SetKey) -> Scattered:
        plan = self.plan
        shards = Scattered(
            key,
            plan.restore.snapshot_key,
            plan.restore.snapshot_addresses,
            is_abandoned=self.is_interrupted,
        )
        shards.pin(self.while_waiting)
        return shards

    def _find_non_finite(self, snapshot: Snapshot) -> str | None:
        checks = self.sharded or self.rank == 0
        return numbers.spoiled(snapshot.tensors, self.writer.weights) if checks else None

    @staticmethod
    def _require_finite(path: str | None, step: int) -> None:
        if path:
            raise Diverged.in_update(path, step)
