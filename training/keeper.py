"""One rank's part in the memory tier, for one generation: when it takes a snapshot, and of what."""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from regrow.core import memory
from regrow.core import vault_messages as protocol
from regrow.core.memory import Label, SetKey
from regrow.core.messages import GenerationPlan
from regrow.core.parallel_layout import ParallelLayout
from regrow.training import pulse
from regrow.training.depositor import Depositor, Room
from regrow.training.encoding import Tensors
from regrow.training.ledger import Flags
from regrow.training.manifest import Manifest, lay_out, pieces_of
from regrow.training.snapshot import Mark, Snapshot, dealt

_POLL_SECONDS = 0.02


class Keeper:
    """Takes a rank's snapshots, within a time budget that the ranks agree on.

    A shard is also copied to the buddy. A replica is on every node anyway, so a node's ranks each
    snapshot one part of it.
    """

    def __init__(
        self,
        plan: GenerationPlan,
        rank: int,
        layout: ParallelLayout,
        device: torch.device,
        restored_from: SetKey | None,
        while_waiting: Callable[[], None],
    ) -> None:
        node_rank = rank // plan.rendezvous.procs_per_node
        buddy = memory.buddy_of(node_rank, plan.rendezvous.nodes) if layout.sharded else None
        self.step: int | None = None  # of its newest snapshot
        self._plan, self._rank, self.layout, self._device = plan, rank, layout, device
        self._every = "never" if plan.retraining.score_only else plan.checkpoint.spec.snapshot_every
        self._buddy = (
            None
            if buddy is None or self._every == "never"
            else plan.restore.snapshot_addresses[buddy]
        )
        self._address = plan.restore.snapshot_addresses[node_rank]
        self._stager = Depositor(self._address, plan.restore.snapshot_key, device)
        self._while_waiting = while_waiting
        self._progress = memory.Progress(restored_from)
        self._reservation: Future[Room] | None = None  # for the step that is ending
        self._commit: Future[float] | None = None
        self._failed = False
        self._next = 0.0
        self._stall = (0.0, 0.0)  # when the last one ended, and how long it was
        self._overlap: bool | None = None  # whether the weights stay as they are until the update
        self._division: tuple[list[str], list[str]] = ([], [])

    def flags(self, flags: Flags) -> Flags:
        """Adds whether this rank's last snapshot is under way, has failed or is too recent."""
        busy = bool(self._commit and not self._commit.done())
        if not busy:
            self._note_outcome()
        over_budget = time.monotonic() < self._next
        return flags._replace(busy=busy, failed=self._failed, over_budget=over_budget)

    def reduced(self, step: int, flags: Flags, before: Mark | None) -> None:
        """Acts on all ranks' flags.

        If a snapshot is due, its buffer is prepared during the update.
        """
        self._stager.before_update()
        if self._device.type == "cuda" and self._overlap is not False:
            self._overlap = bool(before and before.snapshot())
        self._progress = self._progress.after_reduction(busy=flags.busy, failed=flags.failed)
        self._failed &= flags.busy
        if before and (flags.save or self._is_due(step, flags)):
            self._reservation = self._reserve(
                before.captured, self.key(step), optional=not flags.save
            )

    def stepped(self, snapshot: Snapshot, flags: Flags) -> None:
        """Takes the snapshot, if one is due.

        A copy that overlaps the next step may have to be dropped, so one for a checkpoint does not.
        """
        if self._reservation:
            reservation, self._reservation = self._reservation, None
            self._take(snapshot, reservation, overlap=bool(self._overlap) and not flags.save)

    def finished(self, snapshot: Snapshot) -> SetKey:
        """Takes a snapshot whatever the budget, as a checkpoint will be written from it."""
        key = self.key(snapshot.step)
        self._take(snapshot, self._reserve(snapshot, key, optional=False), overlap=False)
        return key

    def hand_in(self, snapshot: Snapshot, *, broke: bool, undone: bool = False) -> SetKey:
        """Stores the state with which the rank leaves its function. It waits for no peer."""
        key = self.key(snapshot.step, broke=broke)._replace(undone=undone)
        self._stager.close()
        self._stager = Depositor(self._address, self._plan.restore.snapshot_key, self._device)
        self._buddy, self._commit, self._while_waiting = None, None, lambda: None
        self._take(snapshot, self._reserve(snapshot, key, optional=False, live=True), overlap=False)
        if self._commit:
            wait([self._commit])
        return key

    def close(self) -> None:
        """Waits for the last snapshot to be committed, and unmaps the buffers."""
        self._stager.close()

    def key(self, step: int, *, broke: bool = False) -> SetKey:
        """Returns the key of this generation's set for a step."""
        return SetKey(self._plan.generation, step, broke)

    def _is_due(self, step: int, flags: Flags) -> bool:
        if self._every == "never":
            return False
        if (
            self.layout.sharded
            and self._progress.is_behind(self._plan.generation)
            and not flags.over_budget
        ):
            return True  # the last set has lost a node, or is of another size
        if self._every and self._every.steps:
            return step % self._every.steps == 0
        return not (flags.busy or flags.over_budget)

    def _own(self, snapshot: Snapshot) -> Tensors:
        tensors, layout = snapshot.tensors, self.layout
        if layout.sharded or layout.parts == 1:
            return tensors
        if (paths := list(tensors)) != self._division[0]:
            self._division = paths, dealt(tensors, layout.part, layout.parts)
        return {path: tensors[path] for path in self._division[1]}

    def _reserve(
        self, snapshot: Snapshot, key: SetKey, *, optional: bool, live: bool = False
    ) -> Future[Room]:
        own = self._own(snapshot)
        part, parts, sharded = self.layout.part, self.layout.parts, self.layout.sharded
        label = Label(key=key, rank=self._rank, live=live, part=part, parts=parts, sharded=sharded)
        size, keep = lay_out(own)[1], self._progress.keep
        return self._stager.reserve(
            protocol.Reserve(label=label, size=size, keep=keep, optional=optional), own
        )

    def _take(self, snapshot: Snapshot, reserved: Future[Room], *, overlap: bool) -> None:
        began, own = time.monotonic(), self._own(snapshot)
        size = lay_out(own)[1]
        self._wait(reserved)
        self._note_outcome()
        self._progress = self._progress.after_snapshot(self.key(snapshot.step))
        try:
            reservation = reserved.result()
            if (
                reservation.buffer and reservation.request.size != size
            ):  # an optimizer makes its state in step 1
                again = self._stager.reserve(
                    reservation.request.model_copy(update={"size": size}), own
                )
                reservation = self._wait(again).result()
        except OSError:  # the agent has reported it
            self._fail()
            return
        self.step = snapshot.step
        if reservation.buffer:
            self._stager.fill(reservation, own, overlap=overlap)
            describe = functools.partial(_describe, snapshot, own)
            self._commit = self._stager.commit(reservation, describe, self._buddy)
            self._stall = time.monotonic(), time.monotonic() - began

    def _wait(self, reservation: Future[Room]) -> Future[Room]:
        with pulse.long_section() if not reservation.done() else contextlib.nullcontext():
            while not wait([reservation], _POLL_SECONDS).done:
                self._while_waiting()
        return reservation

    def _note_outcome(self) -> None:
        if (commit := self._commit) is None:
            return
        self._commit, (ended, cost) = None, self._stall
        try:
            cpu_seconds = commit.result()
        except OSError:
            self._fail()
            return
        if self._every != "never":
            cost += cpu_seconds if self._device.type == "cpu" else 0  # the steps want those cores
            budget = memory.BUDGET if self.layout.sharded else memory.REPLICA_BUDGET
            self._next = ended + memory.rest_seconds(self._every, cost, budget)

    def _fail(self) -> None:
        self._failed, self._next = True, time.monotonic() + memory.RETRY_SECONDS


def _describe(snapshot: Snapshot, own: Tensors) -> str:
    metadata, entries = snapshot.described(), pieces_of(snapshot, own)
    return Manifest.model_construct(metadata=metadata, entries=entries).model_dump_json()
