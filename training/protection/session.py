"""The `Session` of a protected worker, which serves one generation and hands its state over."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from regrow.core.checkpoint.layout import is_milestone
from regrow.core.common.errors import BadInput
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.training.app_state.validation import StateMismatch
from regrow.training.checkpoint.restore_sources import DiskSource, ReplicaSource
from regrow.training.distributed import control_group, nccl, transfer
from regrow.training.health import watchdog
from regrow.training.health.audits import Auditor
from regrow.training.protection.rank_state import found_by_rank
from regrow.training.reduction.step_totals import StepFlags
from regrow.training.runtime.interrupts import Interrupted
from regrow.training.runtime.registered_state import RegisteredState
from regrow.training.runtime.supervised_session import SupervisedSession
from regrow.training.state.encoding import Tensors
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata, SnapshotRef

# So long is the main thread given to pass a barrier that the other ranks may have passed.
_BARRIER_SECONDS = 0.05
_LARGE = ("model.", "optimizer.")


class ProtectedSession(SupervisedSession):
    """Restores a script's objects in place, counts its steps, and gives up the last whole one.

    Another thread may call `hand_over` at any time. From then on the main thread blocks before it
    changes a weight or counts a step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        checks = self.plan.checks.model_copy(update={"audit_budget": 0.0})
        self.auditor = Auditor(checks)  # an audit replays a batch, which only `run.steps` can
        self.world_size = self.plan.rendezvous.nodes * self.plan.rendezvous.procs_per_node
        self.flushes = False  # a checkpoint under way is to be finished before the hand-over
        self.is_between_loops = False  # the last step is saved, and no update has followed it
        self._has_progress = False  # that the next generation could not make from the script
        self._saved_ref: SnapshotRef | None = None  # to the copy that `save_result` has made
        self._in_barrier = threading.Lock()
        self._gather = transfer.StepBarrier()
        self._device = torch.device("cpu")
        self._own: Tensors = {}

    @property
    def is_in_loop(self) -> bool:
        """Whether a step is under way, at whose end the ranks can agree to pause."""
        return self._manager is not None and not self.is_between_loops

    def connect(self) -> SnapshotMetadata | None:
        """Meet the other ranks, and return the metadata of the state that they agree on."""
        address = self.plan.rendezvous.store
        with self.collective():
            store = dist.TCPStore(
                address.host, address.port, is_master=False, timeout=control_group.FOREVER
            )
            control_group.form(store, self.rank, self.world_size)
            self.start = self.find_state(store)
        self.reporter.history = self.start.metadata.logged if self.start else {}
        return self.start.metadata if self.start else None

    def load(
        self, state: RegisteredState, device: torch.device, own: Tensors, then: Callable[[], None]
    ) -> None:
        """Load any saved state in place, with this rank's `own` tensors, and then call `then`."""
        self._own = own
        self._device = device
        if start := self.start:
            try:
                with self.collective():
                    tensors = state.read(start, self.leave_if_interrupted, is_new=False)
                tensors = self._with_own(tensors)
                metadata = _with_found(start.metadata, start.metadata.ranks)
                changes = state.load(metadata, tensors, new_run=self.resumes_earlier_run)
            except StateMismatch as mismatch:
                raise BadInput(self._explain_mismatch(str(mismatch))) from None
            del tensors  # or an optimizer's state may be in memory twice
            then()
            for change in changes:
                self.notice(change)
        state.find_finite_weights(self.collective)
        self._refer_to(state)

    def load_again(self, state: RegisteredState, then: Callable[[], None]) -> None:
        """Undo what the script's code has done to the objects since `load`. Every rank calls."""
        assert self.start
        assert self.state_ref
        loaded, is_intact = self.state_ref.captured, self.state_ref.snapshot() is not None
        with self.collective():
            is_intact = all(transfer.from_all(is_intact))
        with self._releasing:
            self.state_ref = None
        tensors = loaded.tensors
        if state.layout.sharded or not is_intact:
            with self.collective():
                read = state.read(self.start, self.leave_if_interrupted, is_new=False)
            kept = {} if state.layout.sharded else tensors
            tensors = self._with_own(read) | {
                p: one for p, one in kept.items() if not p.startswith(_LARGE)
            }
        state.load(loaded.metadata, tensors, new_run=False)
        then()

    def begin_loop(self, state: RegisteredState, total: int) -> None:
        """Take the objects as they are now for the state that the first step starts from."""
        snapshot = self._refer_to(state)
        start, self.start = self.start or ReplicaSource(snapshot), None
        self._on_restored(state, start, total)
        assert self._manager
        self._manager.snapshotter.never_overlap()

    def begin_step(self, step: int) -> None:
        self.leave_if_interrupted()
        self.step = step
        with self.collective():
            self._gather.expect()

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        if self.state_ref is not self._saved_ref:  # which is a copy
            super().before_update(optimizers)
        self.is_between_loops = False

    @contextlib.contextmanager
    def meeting(self, step: int, message: Any) -> Iterator[tuple[list[Any], StepFlags]]:
        """Wait for every rank at the end of a step, and yield their messages and joint flags."""
        self.lap("other")
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.leave_if_interrupted()  # an abort of NCCL may have left garbage in the weights
        with self._in_barrier:
            with self.collective():
                gathered = self._gather.gather([self.flags(step), message])
            self.lap("waiting")
            flags = StepFlags(*map(any, zip(*(votes for votes, _ in gathered), strict=True)))
            yield [one for _, one in gathered], flags

    def count(self, state_ref: SnapshotRef) -> None:
        """Inside `meeting`: make this the state that is handed over."""
        with self._releasing:
            self.state_ref, self._has_progress = state_ref, True

    def after_count(self, flags: StepFlags, loss: float | None, *, last: bool) -> None:
        """Take the snapshots and checkpoints that are due. Raises `Interrupted` for a pause."""
        assert self.state_ref
        with self._releasing:
            self.flags_agreed(self.state_ref.captured.step, flags._replace(stop=False))
            self._on_step_counted(self.state_ref, loss)
        if last or flags.stop:
            with self.collective():
                self._gather.flush()
        if last:
            self.save_result()
        elif flags.stop:
            self.paused = True
            # A worker that is killed too early would take the barrier from a slower one.
            with contextlib.suppress(Interrupted), self.collective():
                transfer.from_all(None)
            raise Interrupted

    def save_result(self) -> None:
        """Store the last step, and wait until that is done. The script may go on to change it."""
        with self._releasing:
            self.save()
            self._saved_ref, self.is_between_loops = self.state_ref, True
        self.writer.wait()

    def ask_for_save(self) -> None:
        """Have the controller save a step that was handed over as the script exited its loop."""
        error = "the script has exited from inside its loop"
        step = self.reporter.progress.step if self.reporter.progress else 0  # only rank 0 has it
        if step > (self.writer.newest_step or self.plan.checkpoint.latest_step):
            self._link.send(ev.CheckpointFailed(step=step, error=error))

    def hand_over(self) -> int | None:
        """Put the last step that counts in the node's snapshot store, and return its number."""
        self.interrupted = True
        self._in_barrier.acquire(timeout=_BARRIER_SECONDS)
        self._releasing.acquire()  # for good
        if self._has_progress and self._free_gpu():
            self._store_last_step()
        if self._manager:
            self._manager.snapshotter.close()
        newest, policy = self.writer.newest_step, self.plan.checkpoint.spec
        if self.flushes or (newest is not None and is_milestone(policy, newest)):
            self.writer.wait()
        return self.step_in_store or (self._manager.snapshotter.step if self._manager else None)

    def _with_own(self, tensors: Tensors) -> Tensors:
        return tensors | {path: one for path, one in self._own.items() if path in tensors}

    def _store_last_step(self) -> None:
        if not (ref := self.state_ref):
            return
        snapshot = ref.freeze()
        is_intact: Callable[[], bool] = lambda: ref.snapshot() is not None  # noqa: E731
        if snapshot is None:
            snapshot, is_intact = self._undo_update(), lambda: True
        if snapshot is None:
            return
        layout = self._manager.snapshotter.layout if self._manager else None
        if self._manager and layout and (layout.sharded or layout.parts == 1):
            snapshotter, whole = self._manager.snapshotter, False
        elif snapshot.shards or not claim(f"handover-{snapshot.step}"):
            return
        else:  # the node's other ranks may be gone, or be unable to give their parts
            snapshotter, whole = self._make_snapshotter(ParallelLayout(), self._device, None), True
        with watchdog.long_section():
            snapshotter.store_on_exit(snapshot, broke=False, whole=whole, is_intact=is_intact)
        self.step_in_store = snapshotter.step

    def _free_gpu(self) -> bool:
        """Abort NCCL, behind whose kernels a copy would wait. False if the GPU stays busy."""
        if self._device.type != "cuda" or not (dist.is_initialized() and nccl.is_in_use()):
            return True
        communicators = nccl.Communicators(self._device)
        if self.paused or self.is_between_loops:
            return True
        communicators.abort()
        return communicators.wait_until_drained()

    def _refer_to(self, state: RegisteredState) -> Snapshot:
        saved = self.start.metadata if self.start else None
        snapshot = state.capture(saved.step if saved else 0)
        if saved:
            kept = {"run": saved.run, "schedule": saved.schedule, "values": saved.values}
            snapshot = snapshot.with_metadata(ranks=saved.ranks, **kept)
        with self._releasing:
            self.state_ref = SnapshotRef(snapshot)
            # A checkpoint is still there for the next generation, and a node's memory may not be.
            self._has_progress = saved is not None and not isinstance(self.start, DiskSource)
        return snapshot


def claim(name: str) -> bool:
    """Return True in the first process of this node and generation that asks for `name`."""
    try:
        os.close(os.open(f"{os.environ[msg.MAILBOX_VARIABLE]}.{name}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    except OSError:  # the disk probe reports a disk that is unfit
        pass
    return True


def _with_found(metadata: SnapshotMetadata, rows: Sequence[dict[str, Any]]) -> SnapshotMetadata:
    """Put the ranks' own values where `AppState` looks for them."""
    script = metadata.parts["script"] | {"ranks": found_by_rank(rows)}
    return metadata.model_copy(update={"parts": metadata.parts | {"script": script}})
