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

from regrow.core.checkpoint import layout, peer_transfer, snapshot_policy
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy
from regrow.core.common.errors import BadInput, StateLost
from regrow.core.common.model import Model
from regrow.core.job import events as ev
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.memory import snapshot_reader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.checkpoint.restore_sources import (
    DiskSource,
    MemorySource,
    ReplicaSource,
    RestoreSource,
    snapshot_address_of,
)
from regrow.training.checkpoint.storage_tiers import StorageTiers
from regrow.training.distributed import transfer
from regrow.training.health import watchdog
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata


class FoundState(NamedTuple):
    """The state that a generation starts from, with its tier and a description for the user."""

    source: RestoreSource | None  # None in a new job
    tier: ev.Tier
    description: str
    why: str = ""  # why no faster tier had the state, as a clause for the user


class _InMemory(Model):
    copies: list[SnapshotCopy] = []
    metadata: SnapshotMetadata | None = None
    why_not: str = ""


class _Verified(Model):
    folder: str = ""
    marker: layout.CheckpointMarker | None = None
    metadata: SnapshotMetadata | None = None
    damage: str = ""


class _Candidates(Model):
    candidates: list[layout.CheckpointCandidate]


@dataclass
class Restorer:
    """Finds the newest usable state. All ranks call it together, and get the same answer."""

    plan: GenerationPlan
    exchange: transfer.StoreExchange
    writer: AsyncCheckpointWriter
    storage: StorageTiers
    report: Callable[[ev.AgentReport], None]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.rank = self.exchange.rank

    def find_state(self, held: Snapshot | None, held_steps: Sequence[int | None]) -> FoundState:
        """Tries every tier. `held` is this rank's live state, and `held_steps` each rank's step."""
        if holders := peer_transfer.holders(held_steps):
            return self._from_peers(held, holders)
        if self.plan.retraining.score_only:
            return FoundState(None, "new", "the script")
        return self.find_saved_state()

    def find_saved_state(self) -> FoundState:
        """Tries only the snapshots in memory, and then the checkpoints."""
        own = self._find_in_memory().model_dump_json() if self.rank == 0 else None
        found = _InMemory.model_validate_json(self.exchange.from_rank(0, own))
        if found.metadata is None:
            return self._from_storage()._replace(why=found.why_not)
        source = MemorySource(found.metadata, found.copies, self.plan, self.rank)
        if (
            snapshot_policy.is_live(found.copies)
            and source.step >= self.plan.restore.recorded_step - 1
        ):
            # A protected worker hands its state over, even if that is a whole replica.
            is_replica = found.metadata.ranks and not found.copies[0].label.sharded
            what = "the replica of a live rank" if is_replica else "the shards of live ranks"
            return FoundState(source, "in-process", what)
        return FoundState(
            source, "memory", "the snapshots in memory", "no worker held a whole step"
        )

    def _from_peers(self, held: Snapshot | None, holders: list[int]) -> FoundState:
        snapshot = transfer.broadcast_snapshot(held, holders)
        return FoundState(
            ReplicaSource(snapshot), "in-process", f"the live replica on rank {holders[0]}"
        )

    def _find_in_memory(self) -> _InMemory:
        plan = self.plan
        # `--from` names a checkpoint, and a run's first generation has no snapshots yet.
        if plan.restore.start_from or not plan.rendezvous.attempt:
            return _InMemory()
        with watchdog.long_section(), SnapshotClient(plan.restore.snapshot_key) as client:
            try:
                copies = client.list_copies(
                    plan.restore.snapshot_addresses, plan.restore.donors, self.while_waiting
                )
                chosen = snapshot_policy.newest_set(copies, plan.restore.trusted_from)
                if not chosen:
                    return _InMemory(why_not="no worker held a whole step, nor did the snapshots")
                step, saved = chosen[0].label.key.step, plan.checkpoint.latest_step
                if step < saved:
                    return _InMemory(why_not=f"the newest whole snapshot is of step {step}")
                first = min(chosen, key=lambda one: one.label.rank)
                metadata = snapshot_reader.manifest_of(client, first).metadata
            except OSError as error:
                raise dist.DistNetworkError(f"the snapshots could not be listed: {error}") from None
        return _InMemory(copies=chosen, metadata=metadata)

    def _from_storage(self) -> FoundState:
        plan = self.plan
        if plan.restore.start_from:
            candidate = layout.CheckpointCandidate(0, 0, plan.restore.start_from, None)
            if (verified := self._verify(candidate)).damage:
                raise BadInput(
                    f"--from {plan.restore.start_from}: {verified.damage}. Name a whole one."
                )
            return self._found(candidate, verified)
        damaged: list[tuple[layout.CheckpointCandidate, str]] = []
        for candidate in self._candidates():
            if not (verified := self._verify(candidate)).damage:
                self._archive_damaged(damaged, candidate.step)
                return self._found(candidate, verified)
            damaged.append((candidate, verified.damage))
        if damaged or plan.restore.recorded_step:
            raise StateLost(_explain_loss(plan, damaged))
        return FoundState(None, "new", "the script")

    def _candidates(self) -> list[layout.CheckpointCandidate]:
        """Collects the checkpoints that any node sees, as each may have a disk of its own."""
        self.writer.wait()
        is_first_on_node = self.rank % self.plan.rendezvous.procs_per_node == 0
        candidates = self._gather(self.storage.on_disk(self.rank) if is_first_on_node else [])
        if self.plan.checkpoint.upload_to:
            in_s3 = self.storage.in_s3(retry=not candidates) if self.rank == 0 else []
            candidates += self._gather(in_s3)
        return layout.best_first(candidates, self.plan.run_id)

    def _gather(self, own: list[layout.CheckpointCandidate]) -> list[layout.CheckpointCandidate]:
        gathered = self.exchange.from_all(_Candidates(candidates=own).model_dump_json())
        return [
            one for text in gathered for one in _Candidates.model_validate_json(text).candidates
        ]

    def _verify(self, candidate: layout.CheckpointCandidate) -> _Verified:
        verified = None
        if self.rank == candidate.rank:
            try:
                folder = self.storage.fetch(candidate.location)
                with watchdog.long_section():
                    marker, metadata = (
                        checkpoint_folder.verify(folder),
                        checkpoint_folder.read_snapshot_metadata(folder),
                    )
                verified = _Verified(folder=str(folder), marker=marker, metadata=metadata)
            except checkpoint_folder.DamagedCheckpoint as damage:
                verified = _Verified(damage=str(damage))
        text = self.exchange.from_rank(
            candidate.rank, verified.model_dump_json() if verified else None
        )
        return _Verified.model_validate_json(text)

    def _found(self, candidate: layout.CheckpointCandidate, verified: _Verified) -> FoundState:
        assert verified.metadata
        assert verified.marker
        source = DiskSource(
            verified.metadata, Path(verified.folder), verified.marker, self.plan, candidate.rank
        )
        node = snapshot_address_of(self.plan, candidate.rank).node
        where = f" on {node}'s disk" if candidate.rank else ""
        return FoundState(source, "storage", f"the checkpoint {candidate.location}{where}")

    def _archive_damaged(
        self, damaged: Sequence[tuple[layout.CheckpointCandidate, str]], used: int
    ) -> None:
        for candidate, why in damaged:
            if candidate.rank == self.rank:
                name = Path(candidate.location).name
                moved = self.storage.archive(candidate.location)
                reason = f"{name} is damaged ({why}), so step {used} is used; it is now {moved}"
                self.report(ev.CheckpointSkipped(path=candidate.location, reason=reason))


def _explain_loss(
    plan: GenerationPlan, damaged: Sequence[tuple[layout.CheckpointCandidate, str]]
) -> str:
    root = plan.checkpoint.upload_to or plan.checkpoint.spec.path
    found = "; ".join(f"{Path(candidate.location).name}: {why}" for candidate, why in damaged)
    where = f"every checkpoint in {root} is damaged ({found})" if found else f"{root} has none"
    step = plan.restore.recorded_step
    reached = f"the job had reached step {step}, but " if step else ""
    return (
        f"no state to resume from: {reached}no worker holds it, and of checkpoints, {where}. "
        "Run again with --from CHECKPOINT, or with --fresh to start from step 0."
    )
