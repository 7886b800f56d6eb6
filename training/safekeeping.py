"""A rank's snapshots and checkpoints in one generation. Every rank calls alike, and rank 0 writes.

A replica is saved from a copy in rank 0's memory, and a sharded model from the nodes' vaults.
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
    plan: GenerationPlan
    rank: int
    keeper: Keeper
    writer: Writer
    tiers: Tiers
    report: Callable[[ev.Report], None]
    is_interrupted: Callable[[], bool]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.sharded = self.keeper.layout.sharded
        self.broke_at: int | None = None  # the step after which the loop was left early
        self._broken_off: Snapshot | SetKey | None = None
        self._spoiled: str | None = None

    def restored(self, snapshot: Snapshot, rung: ev.Rung) -> None:
        plan = self.plan
        if plan.restore.start_from:
            self.start_history_at(snapshot, "is undone by --from", snapshot.step)
        elif rung in ("in-process", "memory") and is_milestone(plan.checkpoint.spec, snapshot.step):
            self._save(self._set_apart(snapshot))  # a lost rank 0 may not have

    def flags(self, step: int, flags: Flags) -> Flags:
        save = self.sharded and self.rank == 0 and self.writer.is_due(step)
        return self.keeper.flags(flags)._replace(save=save)

    def stepped(self, snapshot: Snapshot, flags: Flags) -> None:
        self.keeper.stepped(snapshot, flags)
        if self.rank != 0:
            return
        if not self.sharded:
            self.writer.after_step(snapshot)
        elif flags.save:
            self.writer.save_due(self._scattered(self.keeper.key(snapshot.step)))
        if self.writer.spoiled and self.sharded:
            raise Diverged.in_update(self.writer.spoiled, snapshot.step)
        if self.writer.spoiled:  # and yet the gradients are finite, as behind a ReLU
            self._require_finite(self._find_spoiled(snapshot), snapshot.step)

    def finished(self, snapshot: Snapshot) -> Snapshot | None:
        """Returns a copy that later code cannot change, unless the vault has one."""
        self._require_finite(self._find_spoiled(snapshot), snapshot.step)
        kept = self.keeper.finished(snapshot) if self.sharded else snapshot.on_host(copy=True)
        self._keep_result(kept)
        return kept if isinstance(kept, Snapshot) else None

    def left(self, snapshot: Snapshot) -> None:
        """Nothing can be raised here, as Python is closing the loop."""
        self.broke_at, self._spoiled = snapshot.step, self._find_spoiled(snapshot)
        if self.sharded:
            self._broken_off = self.keeper.hand_in(snapshot, broke=True)
        elif self.rank == 0:
            self._broken_off = snapshot.on_host(copy=True)

    def returned(self) -> None:
        self._require_finite(self._spoiled, self.broke_at or 0)

    def dismissed(self) -> None:
        """Every rank has returned, so a loop that was left early was left by `break`.

        One rank's return does not show that: the script may have swallowed a fault's error.
        """
        if self._broken_off:
            self._keep_result(self._broken_off)

    def start_history_at(self, snapshot: Snapshot, why: str, first_undone: int) -> None:
        """A later resume must find this step, and none that it has undone."""
        kept = self.keeper.finished(snapshot) if self.sharded else snapshot
        if self.rank != 0:
            return
        self.writer.wait()
        self.tiers.undo(first_undone, why, self.plan.restore.start_from, self.report)
        self._save(kept)
        self.writer.wait()
        self.tiers.flush()

    def _set_apart(self, snapshot: Snapshot) -> Snapshot | SetKey:
        if self.sharded:
            return self.keeper.finished(snapshot)
        return snapshot.on_host(copy=self.rank == 0)

    def _save(self, kept: Snapshot | SetKey) -> None:
        if self.rank == 0:
            self.writer.save(kept if isinstance(kept, Snapshot) else self._scattered(kept))

    def _keep_result(self, kept: Snapshot | SetKey) -> None:
        if self.rank == 0:
            contents = kept if isinstance(kept, Snapshot) else self._scattered(kept)
            self.writer.save_last(contents, is_abandoned=self.is_interrupted)
        if self.rank == 0 and self.plan.retraining.export:
            whole = kept if isinstance(kept, Snapshot) else self._gather_weights(kept)
            weights.export(whole, Path(self.plan.output_dir))

    def _gather_weights(self, key: SetKey) -> Snapshot:
        scattered = self._scattered(key)
        with pulse.long_section(), scattered.lines:
            head = scattered.head
            forms = {p: form for p, form in head.tensors.items() if not p.startswith("optimizer.")}
            whole = Snapshot.allocate(head.model_copy(update={"tensors": forms}))
            scattered.fill({p: (Box.whole(one.shape), one) for p, one in whole.tensors.items()})
        return whole

    def _scattered(self, key: SetKey) -> Scattered:
        plan = self.plan
        scattered = Scattered(
            key, plan.restore.vault_key, plan.restore.vaults, is_abandoned=self.is_interrupted
        )
        scattered.hold(self.while_waiting)
        return scattered

    def _find_spoiled(self, snapshot: Snapshot) -> str | None:
        looks = self.sharded or self.rank == 0
        return numbers.spoiled(snapshot.tensors, self.writer.weights) if looks else None

    @staticmethod
    def _require_finite(spoiled: str | None, step: int) -> None:
        if spoiled:
            raise Diverged.in_update(spoiled, step)
