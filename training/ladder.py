"""Chooses where a generation's state is restored from.

The tiers are tried in order:

1. A live worker that still holds the newest step.
2. The snapshots in the nodes' memory.
3. The newest intact checkpoint, on a disk or in S3.
4. Nothing, in a new job.

The result is a `RestoreSource`, which reads the tensors once the model's sharding is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from regrow.core import checkpoint as layout
from regrow.core import events as ev
from regrow.core import healing, memory
from regrow.core.errors import BadInput, StateLost
from regrow.core.memory import Copy
from regrow.core.messages import GenerationPlan
from regrow.core.model import Model
from regrow.training import pulling, pulse, store, transfer
from regrow.training.snapshot import Head, Snapshot
from regrow.training.starts import Held, InMemory, OnDisk, Start, vault_of
from regrow.training.tiers import Tiers
from regrow.training.vaults import Lines
from regrow.training.writer import Writer


class Found(NamedTuple):
    """The state that a generation starts from, with its tier and a description for the user."""

    start: Start | None
    tier: ev.Rung
    source: str
    why: str = ""  # no faster tier was of use


class _InMemory(Model):
    copies: list[Copy] = []
    metadata: Head | None = None
    why_not: str = ""


class _Verified(Model):
    folder: str = ""
    marker: layout.Marker | None = None
    metadata: Head | None = None
    damage: str = ""


class _Candidates(Model):
    candidates: list[layout.Offer]


@dataclass
class Ladder:
    """Finds the newest usable state. All ranks call it together, and get the same answer."""

    plan: GenerationPlan
    board: transfer.Board
    writer: Writer
    tiers: Tiers
    report: Callable[[ev.Report], None]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.rank = self.board.rank

    def find_state(self, held: Snapshot | None, held_steps: Sequence[int | None]) -> Found:
        """Tries every tier. `held` is this rank's live state, and `held_steps` each rank's step."""
        if holders := healing.holders(held_steps):
            return self._from_peers(held, holders)
        if self.plan.retraining.score_only:
            return Found(None, "new", "the script")
        return self.from_tiers()

    def from_tiers(self) -> Found:
        """Tries the snapshots in memory, and then the checkpoints."""
        own = self._find_in_memory().model_dump_json() if self.rank == 0 else None
        found = _InMemory.model_validate_json(self.board.from_rank(0, own))
        if found.metadata is None:
            return self._from_storage()._replace(why=found.why_not)
        start = InMemory(found.metadata, found.copies, self.plan, self.rank)
        if memory.is_live(found.copies) and start.step >= self.plan.restore.recorded_step - 1:
            return Found(start, "in-process", "the shards of live ranks")
        return Found(start, "memory", "the snapshots in memory", "no worker held a whole step")

    def _from_peers(self, held: Snapshot | None, holders: list[int]) -> Found:
        snapshot = transfer.spread(held, holders)
        return Found(Held(snapshot), "in-process", f"the live replica on rank {holders[0]}")

    def _find_in_memory(self) -> _InMemory:
        plan = self.plan
        if plan.restore.start_from or not plan.rendezvous.attempt:
            return _InMemory()
        with pulse.long_section(), Lines(plan.restore.snapshot_key) as client:
            try:
                copies = client.copies_at(
                    plan.restore.snapshot_addresses, plan.restore.donors, self.while_waiting
                )
                chosen = memory.newest_set(copies, plan.restore.trusted_from)
                if not chosen:
                    return _InMemory(why_not="no worker held a whole step, nor did the snapshots")
                step, saved = chosen[0].label.key.step, plan.checkpoint.latest_step
                if step < saved:
                    return _InMemory(why_not=f"the newest whole snapshot is of step {step}")
                first = min(chosen, key=lambda one: one.label.rank)
                metadata = pulling.manifest_of(client, first).metadata
            except OSError as error:
                raise dist.DistNetworkError(f"the snapshots could not be listed: {error}") from None
        return _InMemory(copies=chosen, metadata=metadata)

    def _from_storage(self) -> Found:
        plan = self.plan
        if plan.restore.start_from:
            candidate = layout.Offer(0, 0, plan.restore.start_from, None)
            if (verified := self._verify(candidate)).damage:
                raise BadInput(
                    f"--from {plan.restore.start_from}: {verified.damage}. Name a whole one."
                )
            return self._found(candidate, verified)
        damaged: list[tuple[layout.Offer, str]] = []
        for candidate in self._candidates():
            if not (verified := self._verify(candidate)).damage:
                self._archive_damaged(damaged, candidate.step)
                return self._found(candidate, verified)
            damaged.append((candidate, verified.damage))
        if damaged or plan.restore.recorded_step:
            raise StateLost(_explain_loss(plan, damaged))
        return Found(None, "new", "the script")

    def _candidates(self) -> list[layout.Offer]:
        """Collects the checkpoints that any node sees, as each may have a disk of its own."""
        self.writer.wait()
        is_first_on_node = self.rank % self.plan.rendezvous.procs_per_node == 0
        candidates = self._gather(self.tiers.on_disk(self.rank) if is_first_on_node else [])
        if self.plan.checkpoint.upload_to:
            in_s3 = self.tiers.in_s3(retry=not candidates) if self.rank == 0 else []
            candidates += self._gather(in_s3)
        return layout.in_order(candidates, self.plan.run_id)

    def _gather(self, own: list[layout.Offer]) -> list[layout.Offer]:
        gathered = self.board.from_all(_Candidates(candidates=own).model_dump_json())
        return [
            one for text in gathered for one in _Candidates.model_validate_json(text).candidates
        ]

    def _verify(self, candidate: layout.Offer) -> _Verified:
        verified = None
        if self.rank == candidate.rank:
            try:
                folder = self.tiers.fetch(candidate.location)
                with pulse.long_section():
                    marker, metadata = store.verify(folder), store.read_head(folder)
                verified = _Verified(folder=str(folder), marker=marker, metadata=metadata)
            except store.Damaged as damage:
                verified = _Verified(damage=str(damage))
        text = self.board.from_rank(
            candidate.rank, verified.model_dump_json() if verified else None
        )
        return _Verified.model_validate_json(text)

    def _found(self, candidate: layout.Offer, verified: _Verified) -> Found:
        assert verified.metadata
        assert verified.marker
        start = OnDisk(
            verified.metadata, Path(verified.folder), verified.marker, self.plan, candidate.rank
        )
        node = vault_of(self.plan, candidate.rank).node
        where = f" on {node}'s disk" if candidate.rank else ""
        return Found(start, "storage", f"the checkpoint {candidate.location}{where}")

    def _archive_damaged(self, damaged: Sequence[tuple[layout.Offer, str]], used: int) -> None:
        for candidate, why in damaged:
            if candidate.rank == self.rank:
                name = Path(candidate.location).name
                moved = self.tiers.set_aside(candidate.location)
                reason = f"{name} is damaged ({why}), so step {used} is used; it is now {moved}"
                self.report(ev.CheckpointSkipped(path=candidate.location, reason=reason))


def _explain_loss(plan: GenerationPlan, damaged: Sequence[tuple[layout.Offer, str]]) -> str:
    root = plan.checkpoint.upload_to or plan.checkpoint.spec.path
    found = "; ".join(f"{Path(candidate.location).name}: {why}" for candidate, why in damaged)
    where = f"every checkpoint in {root} is damaged ({found})" if found else f"{root} has none"
    step = plan.restore.recorded_step
    reached = f"the job had reached step {step}, but " if step else ""
    return (
        f"no state to resume from: {reached}no worker holds it, and of checkpoints, {where}. "
        "Run again with --from CHECKPOINT, or with --fresh to start from step 0."
    )
