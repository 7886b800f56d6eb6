"""The recovery ladder: state from a live peer, from memory, from storage, or else a new job."""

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
from regrow.training.starts import Held, InMemory, OnDisk, Start
from regrow.training.tiers import Tiers
from regrow.training.vaults import Lines
from regrow.training.writer import Writer


class Found(NamedTuple):
    start: Start | None
    rung: ev.Rung
    source: str
    why: str = ""  # no higher rung was of use


class _InVaults(Model):
    copies: list[Copy] = []
    head: Head | None = None
    why_not: str = ""


class _Tried(Model):
    folder: str = ""
    marker: layout.Marker | None = None
    head: Head | None = None
    damage: str = ""


class _Offers(Model):
    offers: list[layout.Offer]


@dataclass
class Ladder:
    """Every rank climbs down it together, and all end with the same state."""

    plan: GenerationPlan
    board: transfer.Board
    writer: Writer
    tiers: Tiers
    report: Callable[[ev.Report], None]
    while_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.rank = self.board.rank

    def find_state(self, held: Snapshot | None, held_steps: Sequence[int | None]) -> Found:
        if holders := healing.holders(held_steps):
            return self._from_peers(held, holders)
        if self.plan.retraining.score_only:
            return Found(None, "new", "the script")
        return self.from_tiers()

    def from_tiers(self) -> Found:
        own = self._look_in_vaults().model_dump_json() if self.rank == 0 else None
        found = _InVaults.model_validate_json(self.board.from_rank(0, own))
        if found.head is None:
            return self._from_storage()._replace(why=found.why_not)
        start = InMemory(found.head, found.copies, self.plan, self.rank)
        if memory.is_live(found.copies) and start.step >= self.plan.restore.recorded_step - 1:
            return Found(start, "in-process", "the shards of live ranks")
        return Found(start, "memory", "the snapshots in memory", "no worker held a whole step")

    def _from_peers(self, held: Snapshot | None, holders: list[int]) -> Found:
        snapshot = transfer.spread(held, holders)
        return Found(Held(snapshot), "in-process", f"the live replica on rank {holders[0]}")

    def _look_in_vaults(self) -> _InVaults:
        plan = self.plan
        if plan.restore.start_from or not plan.rendezvous.attempt:
            return _InVaults()
        with pulse.long_section(), Lines(plan.restore.vault_key) as lines:
            try:
                copies = lines.copies_at(
                    plan.restore.vaults, plan.restore.donors, self.while_waiting
                )
                chosen = memory.newest_set(copies, plan.restore.trusted_from)
                if not chosen:
                    return _InVaults(why_not="no worker held a whole step, nor did the snapshots")
                step, saved = chosen[0].label.key.step, plan.checkpoint.latest_step
                if step < saved:
                    return _InVaults(why_not=f"the newest whole snapshot is of step {step}")
                first = min(chosen, key=lambda one: one.label.rank)
                head = pulling.manifest_of(lines, first).head
            except OSError as error:
                raise dist.DistNetworkError(f"the snapshots could not be listed: {error}") from None
        return _InVaults(copies=chosen, head=head)

    def _from_storage(self) -> Found:
        plan = self.plan
        if plan.restore.start_from:
            offer = layout.Offer(0, 0, plan.restore.start_from, None)
            if (tried := self._try(offer)).damage:
                raise BadInput(
                    f"--from {plan.restore.start_from}: {tried.damage}. Name a whole one."
                )
            return self._found(offer, tried)
        damaged: list[tuple[layout.Offer, str]] = []
        for offer in self._offers():
            if not (tried := self._try(offer)).damage:
                self._set_aside(damaged, offer.step)
                return self._found(offer, tried)
            damaged.append((offer, tried.damage))
        if damaged or plan.restore.recorded_step:
            raise StateLost(_explain_loss(plan, damaged))
        return Found(None, "new", "the script")

    def _offers(self) -> list[layout.Offer]:
        """Each node may have a disk of its own."""
        self.writer.wait()
        own = (
            self.tiers.on_disk(self.rank)
            if self.rank % self.plan.rendezvous.procs_per_node == 0
            else []
        )
        offers = self._gather(own)
        if self.plan.checkpoint.upload_to:
            in_s3 = self.tiers.in_s3(patient=not offers) if self.rank == 0 else []
            offers += self._gather(in_s3)
        return layout.in_order(offers, self.plan.run_id)

    def _gather(self, own: list[layout.Offer]) -> list[layout.Offer]:
        told = self.board.from_all(_Offers(offers=own).model_dump_json())
        return [offer for line in told for offer in _Offers.model_validate_json(line).offers]

    def _try(self, offer: layout.Offer) -> _Tried:
        tried = None
        if self.rank == offer.rank:
            try:
                folder = self.tiers.fetch(offer.place)
                with pulse.long_section():
                    marker, head = store.verify(folder), store.read_head(folder)
                tried = _Tried(folder=str(folder), marker=marker, head=head)
            except store.Damaged as damage:
                tried = _Tried(damage=str(damage))
        text = self.board.from_rank(offer.rank, tried.model_dump_json() if tried else None)
        return _Tried.model_validate_json(text)

    def _found(self, offer: layout.Offer, tried: _Tried) -> Found:
        assert tried.head
        assert tried.marker
        start = OnDisk(tried.head, Path(tried.folder), tried.marker, self.plan, offer.rank)
        node = self.plan.restore.vaults[offer.rank // self.plan.rendezvous.procs_per_node].node
        where = f" on {node}'s disk" if offer.rank else ""
        return Found(start, "storage", f"the checkpoint {offer.place}{where}")

    def _set_aside(self, damaged: Sequence[tuple[layout.Offer, str]], used: int) -> None:
        for offer, why in damaged:
            if offer.rank == self.rank:
                name, moved = Path(offer.place).name, self.tiers.set_aside(offer.place)
                reason = f"{name} is damaged ({why}), so step {used} is used; it is now {moved}"
                self.report(ev.CheckpointSkipped(path=offer.place, reason=reason))


def _explain_loss(plan: GenerationPlan, damaged: Sequence[tuple[layout.Offer, str]]) -> str:
    root = plan.checkpoint.upload_to or plan.checkpoint.spec.path
    found = "; ".join(f"{Path(offer.place).name}: {why}" for offer, why in damaged)
    where = f"every checkpoint in {root} is damaged ({found})" if found else f"{root} has none"
    reached = (
        f"the job had reached step {plan.restore.recorded_step}, but "
        if plan.restore.recorded_step
        else ""
    )
    return (
        f"no state to resume from: {reached}no worker holds it, and of checkpoints, {where}. "
        "Run again with --from CHECKPOINT, or with --fresh to start from step 0."
    )
