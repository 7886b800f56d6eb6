"""The `Session` of a worker under `regrow run`."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from regrow.core.checkpoint.snapshot_policy import SnapshotSetKey
from regrow.core.common.adapters import AdapterTraits
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.protocol.messages import (
    EncodedValues,
    Join,
    StepProgress,
    StoreReply,
    StoreRequest,
)
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.disk.sharded_snapshot import ShardedSnapshot
from regrow.training.checkpoint.manager import CheckpointManager
from regrow.training.checkpoint.memory.snapshotter import Snapshotter
from regrow.training.checkpoint.memory.undo import UndoCopy
from regrow.training.checkpoint.restore_sources import MemorySource, ReplicaSource, RestoreSource
from regrow.training.checkpoint.storage_tiers import StorageTiers
from regrow.training.distributed import transfer
from regrow.training.distributed.mesh import divide_snapshot
from regrow.training.distributed.process_group import GenerationGroup, RankInfo
from regrow.training.health import watchdog
from regrow.training.health.audits import Auditor, AuditSchedule
from regrow.training.health.numerics_checker import NumericsFault
from regrow.training.health.step_timer import StepTimer, TimeKind
from regrow.training.reduction.step_totals import StepFlags
from regrow.training.runtime.interrupts import Interrupted, interrupt_on_lost_peer
from regrow.training.runtime.registered_state import RegisteredState
from regrow.training.runtime.reporter import AgentReporter
from regrow.training.runtime.session import UNKNOWN_TOTAL, Session
from regrow.training.runtime.state_finder import StateFinder
from regrow.training.state.snapshot import Snapshot, SnapshotRef
from regrow.training.util.agent_link import AgentLink

_log = logging.getLogger(__name__)


class SupervisedSession(Session):
    """A session that takes snapshots and checkpoints, and that a fault or a resize can interrupt.

    A `StateFinder` finds its state, a `CheckpointManager` saves it, an `Auditor` schedules audits
    and an `AgentReporter` reports progress. A re-entrant worker passes in what outlives a
    generation: the `writer`, the `audit_schedule` and the event that asks for a `pause`.
    """

    keeps_state = True
    reporter: AgentReporter

    def __init__(
        self,
        join: Join,
        link: AgentLink,
        adapter: AdapterTraits,
        writer: AsyncCheckpointWriter | None = None,
        audit_schedule: AuditSchedule | None = None,
        pause: threading.Event | None = None,
    ) -> None:
        super().__init__()
        # A node that has lost its rank is kept waiting only for state that Regrow keeps.
        self.plan = plan = join.plan if adapter.keeps_state else join.plan.with_restore(donors=[])
        self.rank, self.run_label = join.rank, f"{plan.run_id}/{plan.run_epoch}"
        self.retraining, self.overrides = plan.retraining, plan.overrides
        self.reporter = AgentReporter(link, self.rank)
        self.auditor = Auditor(plan.checks, audit_schedule)
        self.writer = writer or AsyncCheckpointWriter(plan, link.send)
        all_paused = adapter.reentrant and plan.rendezvous.after_pause
        self.writer.enter(plan, fence_off_others=self.rank == 0 and not all_paused)
        self.storage = StorageTiers(self.writer.store, plan.checkpoint.upload_to, self._ask_agent)
        self.group = GenerationGroup(plan.rendezvous.store)  # formed only by `join`
        self.interrupted = False
        self.paused = False  # at a step that all ranks have agreed on
        self.step: int | None = None  # that is under way
        self.step_in_store: int | None = None  # of a sharded model's newest known snapshots
        self._link, self._adapter = link, adapter
        self._pause = pause or threading.Event()
        self._finder = StateFinder(plan, self.rank, adapter, self.writer, self.storage, link.send)
        self._manager: CheckpointManager | None = None  # once the state is restored
        self._undo: UndoCopy | None = None
        self._timer: StepTimer | None = None
        self._flags: StepFlags | None = None  # of the step under way, once the ranks have agreed
        self._stall_seconds = 0.0
        self._releasing = threading.Lock()

    # Finding and restoring the state.

    def join(self, rank_info: RankInfo, held: Snapshot | None) -> None:
        """Form the generation's process group, and find the state that it starts from."""
        self._device = rank_info.device
        watchdog.begin_generation()
        with self.collective():
            rendezvous = self.group.form(rank_info, held.step if held else None)
            nccl = self.group.communicators
            backend = "NCCL" if nccl else "gloo"
            _log.debug("rank %d formed a %s group of %d", self.rank, backend, rank_info.world_size)
            start = self.find_state(rendezvous.store, held, rendezvous.held_steps)
        if nccl and nccl.warning and not self.plan.rendezvous.attempt:
            self.notice(nccl.warning)
        self.start = start
        self.reporter.history = start.metadata.logged if start else {}
        self.state_ref = SnapshotRef(start.snapshot) if isinstance(start, ReplicaSource) else None
        if isinstance(start, MemorySource) and start.copies[0].label.sharded:
            self.step_in_store = start.step

    def find_state(
        self, store: dist.Store, held: Snapshot | None = None, held_steps: Sequence[int | None] = ()
    ) -> RestoreSource | None:
        """Agree on the newest state, by way of the generation's c10d store. Every rank calls."""
        return self._finder.find(store, held, held_steps, self.leave_if_interrupted)

    def report_restored(
        self, step: int, layout: ParallelLayout, batch: tuple[int, int] | None = None
    ) -> None:
        """Tell the controller which step the ranks start from, and where they found it."""
        if self.rank == 0:
            self._link.send(
                ev.StateRestored(
                    generation=self.plan.generation,
                    step=step,
                    rung=self._finder.tier,
                    reason=self._finder.explain(),
                    batch=batch,
                    sharded=layout.sharded,
                    own_loop=not self._adapter.reports_steps,
                    ranks_per_batch=layout.ranks_per_batch,
                )
            )

    def _check_sample_order(self, schedule: Mapping[str, Any]) -> None:
        saved = self.start.metadata.schedule if self.start else schedule
        if change := self._finder.compare_sample_order(saved, schedule):
            self.notice(change)

    def _explain_mismatch(self, difference: str) -> str:
        return self._finder.explain_mismatch(difference)

    def _on_restored(self, state: RegisteredState, start: RestoreSource, total: int) -> None:
        assert self.state_ref
        snapshot, plan, layout = self.state_ref.captured, self.plan, state.layout
        self.writer.weights = state.finite_weights
        # Under FSDP every layer waits for the other ranks, so a slow one looks like the rest.
        if not layout.sharded:
            self._timer = StepTimer(self._device, shared_machine=plan.checks.shared_machine)
        self.auditor.start(snapshot, layout, self.rank, total)
        with self.collective():
            divided = divide_snapshot(layout, snapshot, self.rank, plan.rendezvous.procs_per_node)
        if undo_layout := divided.for_undo(self.rank):
            self._undo = UndoCopy(undo_layout, self._device)
        came_from = start.copies[0].label.key if isinstance(start, MemorySource) else None
        self._manager = CheckpointManager(
            plan,
            self.rank,
            self._make_snapshotter(divided, self._device, came_from),
            self.writer,
            self.storage,
            self._link.send,
            lambda: self.interrupted,
            self.leave_if_interrupted,
        )
        self._manager.on_restored(snapshot, self._finder.tier)
        options = None if state.data is None else state.data.options
        batch = (options.global_batch, options.own_micro_batch) if options else None
        self.report_restored(snapshot.step, layout, batch)
        progress = StepProgress(
            generation=plan.generation,
            step=snapshot.step,
            total=None if total == UNKNOWN_TOTAL else total,
            samples_per_step=batch[0] if batch else 0,
        )
        self.reporter.begin(snapshot.metadata, progress)

    # Steps.

    def begin_step(self, step: int) -> None:
        self.leave_if_interrupted()
        self.step, self._flags = step, None
        with interrupt_on_lost_peer():
            self.group.barrier.expect()

    def flags(self, step: int) -> StepFlags:
        assert self._manager
        return self._manager.flags(
            step, StepFlags(self._pause.is_set(), self.auditor.wants_next(step))
        )

    def flags_agreed(self, step: int, flags: StepFlags) -> None:
        assert self._manager
        self._flags = flags
        with self._stalling():
            self._manager.snapshotter.on_reduced(step, flags, self.state_ref)

    def copy_for_undo(self, optimizers: Sequence[Optimizer]) -> None:
        if self._undo and self.state_ref:
            self._undo.take(self.state_ref, optimizers)

    def _meet_at_step_end(self, state: RegisteredState, step: int) -> EncodedValues:
        self.lap("other")
        nccl = self.group.communicators
        # An abort is no reason to leave by itself: this exchange is what confirms the results.
        with interrupt_on_lost_peer():
            if nccl and not nccl.is_confirmed:
                nccl.finish()
            if self._flags is None:
                votes = zip(*transfer.from_all(self.flags(step)), strict=True)
                self.flags_agreed(step, StepFlags(*map(any, votes)))
            shared = state.values.share(self.group.barrier)
        self.lap("waiting")
        return shared

    def _on_step_counted(self, state_ref: SnapshotRef, loss: float | None) -> None:
        assert self._manager
        assert self._flags
        snapshot, flags = state_ref.captured, self._flags
        if self._undo:
            self._undo.release()
        self.reporter.history = snapshot.metadata.logged
        with self._stalling():
            self._manager.on_step_end(snapshot, flags)
        self.reporter.report(self._stall_seconds, step=snapshot.step, loss=loss)
        status = watchdog.status
        status.done, status.looping = snapshot.step, True
        status.pace = (self._timer.step() or status.pace) if self._timer else None
        if flags.audit:
            self.auditor.agree_on(snapshot.step + 1)
        if flags.stop:
            self.paused = True
            raise Interrupted

    def lap(self, kind: TimeKind, batches: int = 0) -> None:
        if self._timer:
            self._timer.lap(kind, batches)

    def log(self, metrics: Mapping[str, Any]) -> None:
        super().log(metrics)
        if self._manager and self._manager.broke_at is not None:
            self.reporter.report_latest()  # the step that ended in `break` is yet to be reported
        elif self._manager and self.step is None:
            self.reporter.report()

    def report_fault(self, fault: NumericsFault) -> NoReturn:
        self.paused, error = True, fault.error
        if fault.how == "corruption":
            self.state_ref = None  # one rank's wrong gradients are in every replica by now
            if self._manager and (verified := self.auditor.schedule.verified):
                why = "may hold corrupted data"
                self._manager.start_history_at(verified, why, verified.step + 1)
                error += f", so the job goes back to step {verified.step}"
        if self.rank == 0:
            self._link.send(
                ev.WorkerFailed(
                    generation=self.plan.generation,
                    how=fault.how,
                    error=error,
                    traceback=fault.evidence,
                    step=fault.step,
                    ranks=fault.ranks,
                    steady=fault.steady,
                )
            )
        raise Interrupted

    # Collectives and interrupts.

    @contextmanager
    def collective(self) -> Iterator[None]:
        with interrupt_on_lost_peer():
            yield
        if self.group.aborted:
            raise Interrupted

    def confirm(self) -> None:
        if not (nccl := self.group.communicators):
            return
        if nccl.is_confirmed:
            nccl.join_barrier()  # no wait, so that a fault now costs this rank nothing
            return
        with self.collective():
            nccl.confirm()

    def leave_if_interrupted(self) -> None:
        if self.interrupted:
            raise Interrupted

    def is_asked_to_pause(self) -> bool:
        return self._pause.is_set()

    # Saving, and the end of the generation.

    def save(self) -> None:
        assert self._manager
        if self.state_ref and (snapshot := self.state_ref.snapshot()):
            copy = self._manager.on_loop_end(snapshot)
            self.state_ref = SnapshotRef(copy) if copy else None
        self.step, watchdog.status.looping = None, False

    def save_early_exit(self, state: RegisteredState, step: int, total: int) -> None:
        assert self._manager
        snapshot = state.capture(step).with_metadata(broke_out_of=total)
        watchdog.status.looping = False
        if not self.interrupted:  # or the function will not return
            self._manager.on_early_exit(snapshot)

    def save_snapshots(self, key: SnapshotSetKey) -> None:
        """On rank 0, write a checkpoint from snapshots that are in the nodes' snapshot stores."""
        snapshots = ShardedSnapshot(
            key, self.plan.restore.snapshot_key, self.plan.restore.snapshot_addresses
        )
        snapshots.pin()
        self.writer.save_due(snapshots)

    def returned(self) -> None:
        """Check this rank's result. The job succeeds only if every rank gets past this."""
        if nccl := self.group.communicators:
            with self.collective():
                nccl.finish()
                nccl.wait_for_barriers()
        if self._manager:
            self._manager.on_return()

    def all_returned(self) -> None:
        """Store the result of a loop that was left early, now known to be by a `break`."""
        if (manager := self._manager) and manager.broke_at is not None and self.rank == 0:
            with suppress(Interrupted):  # a forced stop
                manager.on_all_returned()
            self.reporter.report(step=manager.broke_at)
            self.writer.wait()

    def close(self) -> None:
        if self._adapter.reports_steps:
            watchdog.status.looping = False
        if self._timer:
            self._timer.close()
        if not self._adapter.reentrant:  # the writer's thread ends with the process
            self.writer.wait()

    def release_state(self) -> Snapshot | None:
        """Give up the last complete step: shards to the snapshot store, a replica to the caller."""
        with self._releasing:
            snapshot = (
                (self.state_ref.snapshot() or self._undo_update()) if self.state_ref else None
            )
            manager = self._manager
            self.state_ref = self.start = self._undo = None
            if manager and manager.sharded:
                if snapshot:
                    manager.snapshotter.store_on_exit(snapshot, broke=False)
                snapshot, self.step_in_store = None, manager.snapshotter.step or self.step_in_store
            if manager:
                manager.snapshotter.close()
            return snapshot

    def rescue(self, held: Snapshot | None, *, gpu_works: bool) -> None:
        """From another thread, put a stuck process's state in the snapshot store before it exits.

        The locks are never released, so that the main thread changes nothing from here on.
        """
        if self._manager and not gpu_works:
            return
        self._releasing.acquire()
        if snapshot := (self.state_ref.freeze() or self._undo_update()) if self.state_ref else held:
            if self._manager:
                snapshotter = self._manager.snapshotter
            else:  # until the model has been restored, the whole state is in host memory
                snapshotter = self._make_snapshotter(ParallelLayout(), torch.device("cpu"), None)
            snapshotter.store_on_exit(snapshot, broke=False)

    def _undo_update(self) -> Snapshot | None:
        """Return the last step that counts, or put this rank's part of it in the snapshot store."""
        undo = self._undo
        snapshot = undo.snapshot(self.state_ref) if undo and self.state_ref else None
        if not (undo and snapshot and undo.is_partial):
            return snapshot
        snapshotter = self._make_snapshotter(undo.layout, self._device, None)
        snapshotter.store_on_exit(snapshot, broke=False, undone=True)
        snapshotter.close()
        self.step_in_store = snapshotter.step
        return None

    def _make_snapshotter(
        self, layout: ParallelLayout, device: torch.device, came_from: SnapshotSetKey | None
    ) -> Snapshotter:
        return Snapshotter(
            self.plan, self.rank, layout, device, came_from, self.leave_if_interrupted
        )

    def _ask_agent(self, request: StoreRequest) -> StoreReply:
        def leave_if_needed_elsewhere() -> None:
            if self.interrupted or (self._pause.is_set() and not self.paused):
                raise Interrupted

        with watchdog.long_section():
            return self._link.ask(request, leave_if_needed_elsewhere)

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._stall_seconds += time.monotonic() - began
