"""One rank's part in the memory tier, for one generation: when it takes a snapshot, and of what."""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from regrow.core.checkpoint import snapshot_policy, snapshot_protocol
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint.memory.manifest import SnapshotManifest, entries_of, lay_out
from regrow.training.checkpoint.memory.stager import Reservation, Stager
from regrow.training.health import watchdog
from regrow.training.reduction.step_totals import StepFlags
from regrow.training.state.encoding import Tensors
from regrow.training.state.snapshot import Snapshot, SnapshotRef, paths_of_part

_POLL_SECONDS = 0.02


class Snapshotter:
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
        restored_from: SnapshotSetKey | None,
        while_waiting: Callable[[], None],
    ) -> None:
        node_rank = rank // plan.rendezvous.procs_per_node
        buddy = (
            snapshot_policy.buddy_of(node_rank, plan.rendezvous.nodes) if layout.sharded else None
        )
        self.step: int | None = None  # of its newest snapshot
        self._plan, self._rank, self.layout, self._device = plan, rank, layout, device
        self._every = "never" if plan.retraining.score_only else plan.checkpoint.spec.snapshot_every
        self._buddy = (
            None
            if buddy is None or self._every == "never"
            else plan.restore.snapshot_addresses[buddy]
        )
        self._address = plan.restore.snapshot_addresses[node_rank]
        self._stager = Stager(self._address, plan.restore.snapshot_key, device)
        self._while_waiting = while_waiting
        self._progress = snapshot_policy.SnapshotProgress(restored_from)
        self._reservation: Future[Reservation] | None = None  # for the step that is ending
        self._commit: Future[float] | None = None
        self._failed = False
        self._next = 0.0
        self._stall = (0.0, 0.0)  # when the last one ended, and how long it was
        self._overlap: bool | None = None  # whether the weights stay as they are until the update
        self._division: tuple[list[str], list[str]] = ([], [])

    def flags(self, flags: StepFlags) -> StepFlags:
        """Adds whether this rank's last snapshot is under way, has failed or is too recent."""
        busy = bool(self._commit and not self._commit.done())
        if not busy:
            self._note_outcome()
        over_budget = time.monotonic() < self._next
        return flags._replace(busy=busy, failed=self._failed, over_budget=over_budget)

    def on_reduced(self, step: int, flags: StepFlags, before: SnapshotRef | None) -> None:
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

    def never_overlap(self) -> None:
        """Has every copy end before the next step, for a loop whose reduction Regrow cannot see."""
        self._overlap = False

    def on_step_end(self, snapshot: Snapshot, flags: StepFlags) -> None:
        """Takes the snapshot, if one is due.

        A copy that overlaps the next step may have to be dropped, so one for a checkpoint does not.
        """
        if self._reservation:
            reservation, self._reservation = self._reservation, None
            self._take(snapshot, reservation, overlap=bool(self._overlap) and not flags.save)

    def take_now(self, snapshot: Snapshot) -> SnapshotSetKey:
        """Takes a snapshot whatever the budget, as a checkpoint will be written from it."""
        key = self.key(snapshot.step)
        self._take(snapshot, self._reserve(snapshot, key, optional=False), overlap=False)
        return key

    def store_on_exit(
        self,
        snapshot: Snapshot,
        *,
        broke: bool,
        undone: bool = False,
        whole: bool = False,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> SnapshotSetKey:
        """Stores the state with which the rank leaves its function. It waits for no peer.

        `is_intact` is asked after the copy, in case another thread has written to the tensors.
        """
        key = self.key(snapshot.step, broke=broke)._replace(undone=undone, whole=whole)
        self._stager.close()
        self._stager = Stager(self._address, self._plan.restore.snapshot_key, self._device)
        self._buddy, self._commit, self._while_waiting = None, None, lambda: None
        reserved = self._reserve(snapshot, key, optional=False, live=True)
        self._take(snapshot, reserved, overlap=False, is_intact=is_intact)
        if self._commit:
            wait([self._commit])
        return key

    def close(self) -> None:
        """Waits for the last snapshot to be committed, and unmaps the buffers."""
        self._stager.close()

    def key(self, step: int, *, broke: bool = False) -> SnapshotSetKey:
        """Returns the key of this generation's set for a step."""
        return SnapshotSetKey(self._plan.generation, step, broke)

    def _is_due(self, step: int, flags: StepFlags) -> bool:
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
            self._division = paths, paths_of_part(tensors, layout.part, layout.parts)
        return {path: tensors[path] for path in self._division[1]}

    def _reserve(
        self, snapshot: Snapshot, key: SnapshotSetKey, *, optional: bool, live: bool = False
    ) -> Future[Reservation]:
        own = self._own(snapshot)
        part, parts, sharded = self.layout.part, self.layout.parts, self.layout.sharded
        label = SnapshotLabel(
            key=key, rank=self._rank, live=live, part=part, parts=parts, sharded=sharded
        )
        size, keep = lay_out(own)[1], self._progress.keep
        return self._stager.reserve(
            snapshot_protocol.Reserve(label=label, size=size, keep=keep, optional=optional), own
        )

    def _take(
        self,
        snapshot: Snapshot,
        reserved: Future[Reservation],
        *,
        overlap: bool,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> None:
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
        if reservation.buffer:
            self._stager.fill(reservation, own, overlap=overlap)
            if not is_intact():
                return
            describe = functools.partial(_describe, snapshot, own)
            self._commit = self._stager.commit(reservation, describe, self._buddy)
            self._stall = time.monotonic(), time.monotonic() - began
        self.step = snapshot.step

    def _wait(self, reservation: Future[Reservation]) -> Future[Reservation]:
        with watchdog.long_section() if not reservation.done() else contextlib.nullcontext():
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
            budget = (
                snapshot_policy.BUDGET if self.layout.sharded else snapshot_policy.REPLICA_BUDGET
            )
            self._next = ended + snapshot_policy.cooldown_seconds(self._every, cost, budget)

    def _fail(self) -> None:
        self._failed, self._next = True, time.monotonic() + snapshot_policy.RETRY_SECONDS


def _describe(snapshot: Snapshot, own: Tensors) -> str:
    metadata, entries = snapshot.described(), entries_of(snapshot, own)
    return SnapshotManifest.model_construct(metadata=metadata, entries=entries).model_dump_json()
