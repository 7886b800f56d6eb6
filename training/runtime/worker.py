"""A worker process under `regrow run`. It enters the user's function once for each generation."""

import contextlib
import gc
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from regrow.core.common.adapters import AdapterTraits
from regrow.core.common.units import format_seconds
from regrow.core.job import events as ev
from regrow.core.job import fault_signs
from regrow.core.protocol import failure_reports
from regrow.core.protocol import messages as msg
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.disk.sharded_snapshot import newest_in_memory
from regrow.training.distributed import nccl
from regrow.training.distributed.process_group import RankInfo
from regrow.training.health import watchdog
from regrow.training.health.audits import AuditSchedule
from regrow.training.health.stuck_collective import StuckCollectiveDetector
from regrow.training.runtime.interrupts import Interrupted, interrupt_script_collectives
from regrow.training.runtime.supervised_session import SupervisedSession
from regrow.training.state import shards
from regrow.training.state.snapshot import Snapshot
from regrow.training.util import devices, sigterm
from regrow.training.util.agent_link import AgentLink
from regrow.training.util.seeds import RngState

_log = logging.getLogger(__name__)

_DISCONNECT_AGAIN_SECONDS = 0.02
# A rank that is not blocked gets this long to finish its step, before NCCL is aborted.
_ABORT_AFTER_SECONDS = 0.25
# After returning, a rank keeps its connections this long for peers that are still reading.
_LINGER_SECONDS = 2.0


class Worker:
    """Carries out its agent's commands, and calls `function` with each generation's session."""

    def __init__(
        self,
        link: AgentLink,
        adapter: AdapterTraits,
        function: Callable[[SupervisedSession, RankInfo], Any],
    ) -> None:
        self._link = link
        self._adapter = adapter
        self._function = function
        self._commands: queue.SimpleQueue[msg.WorkerCommand] = queue.SimpleQueue()
        self._pause = threading.Event()
        self._ended_generation = 0
        self._session: SupervisedSession | None = None
        self._freeing: SupervisedSession | None = None
        self._returned_from: SupervisedSession | None = None
        self._writer: AsyncCheckpointWriter | None = None
        self._rng_state: RngState | None = None
        self._held: Snapshot | None = None
        self._step_in_store: int | None = None
        self._plan: msg.GenerationPlan | None = None
        self._audit_schedule = AuditSchedule()
        self._commands_done = 0
        self._result: Any = None

    def serve(self) -> Any:
        """Run until the job ends, and return the function's result."""
        self._link.listen(self._on_command)
        watchdog.status.looping = False
        watchdog.start()
        devices.warm_up()
        # What is loaded by now is not searched for garbage again, which keeps a recovery short.
        gc.collect()
        gc.freeze()
        with self._stopping_on_sigterm():
            while True:
                held = self._held.step if self._held else self._step_in_store
                self._link.send(msg.Idle(commands_done=self._commands_done, held_step=held))
                match self._next_command():
                    case msg.Join() as join:
                        self._run_generation(join)
                    case msg.Save() as save:
                        self._save(save)
                    case msg.Pause(flush=True) if self._writer:
                        self._writer.wait()
                    case msg.Dismiss() if self._returned_from:
                        self._returned_from.all_returned()
                        self._save_unfinished_loop(self._returned_from)
                        self._close_group()
                        return self._result
                    case msg.Halt():
                        self._close_group()
                        sys.exit(0)

    def _next_command(self) -> msg.WorkerCommand:
        self._commands_done += 1
        with contextlib.suppress(queue.Empty):
            return self._commands.get(timeout=_LINGER_SECONDS)
        self._close_group()  # which frees a rank that still waits for this one
        return self._commands.get()

    def _save(self, command: msg.Save) -> None:
        if not (self._writer and self._plan):
            return
        save: Callable[..., None] = self._writer.save
        if command.final:
            save = partial(self._writer.save_final, retry=command.retry)
        if self._held:
            save(self._held)
        elif snapshots := newest_in_memory(self._plan, command):
            save(snapshots)
        self._writer.wait()

    def _save_unfinished_loop(self, session: SupervisedSession) -> None:
        """Save for a function that returned in mid-step, or kept the loop's iterator open."""
        holds = self._held or self._step_in_store
        if holds and session.rank == 0 and self._writer and not self._writer.has_result:
            self._save(msg.Save(rank=0))

    def _on_command(self, command: msg.WorkerCommand) -> None:
        """Runs in the link's thread, while the main thread may be anywhere in the user's code."""
        if isinstance(command, msg.Interrupt):
            self._interrupt(command.generation)
            return
        if isinstance(command, msg.Join):
            self._interrupt(command.plan.generation - 1)
            self._pause.clear()
        elif isinstance(command, msg.Halt):
            self._interrupt(sys.maxsize)
        elif isinstance(command, msg.Pause):
            self._pause.set()
        self._commands.put(command)

    def _interrupt(self, generation: int) -> None:
        self._ended_generation = max(self._ended_generation, generation)
        session = self._session or self._freeing
        if session and session.plan.generation <= generation and not session.interrupted:
            session.interrupted = True
            threading.Thread(target=self._unblock, args=[session], daemon=True).start()

    def _unblock(self, session: SupervisedSession) -> None:
        """Make the main thread's collectives fail, until it has left the session.

        No exception is ever injected into that thread, so the optimizer is never cut short.
        """
        began, detector = time.monotonic(), StuckCollectiveDetector()
        while session in (self._session, self._freeing):  # the rank may yet open more connections
            session.group.disconnect()
            waited = time.monotonic() - began
            if waited > _ABORT_AFTER_SECONDS:
                session.group.abort()
            communicators = session.group.communicators
            stuck = detector.is_stuck(
                freeing=self._freeing is session, over_nccl=communicators is not None
            )
            if (communicators and communicators.has_hung_gpu) or (
                stuck and (not communicators or communicators.is_drained)
            ):
                self._rescue_and_exit(session)
            time.sleep(min(_DISCONNECT_AGAIN_SECONDS + waited / 10, 1))

    def _rescue_and_exit(self, session: SupervisedSession) -> NoReturn:
        """Give up a stuck process. The next worker finds its state in the snapshot store."""
        communicators = session.group.communicators
        hung = communicators is not None and not communicators.is_drained
        try:
            if hung:
                self._link.send(_hung_gpu(session))
            session.rescue(self._held, gpu_works=not hung)
        finally:
            if hung or not session.interrupted:
                devices.exit_unusable("NCCL was aborted, and did not let go of it")
            os._exit(failure_reports.STUCK_COLLECTIVE)

    def _run_generation(self, join: msg.Join) -> None:
        self._close_group()
        self._returned_from, plan = None, join.plan
        self._plan = plan
        _log.debug("rank %d enters generation %d", join.rank, plan.generation)
        session = self._session = SupervisedSession(
            join, self._link, self._adapter, self._writer, self._audit_schedule, self._pause
        )
        self._writer = session.writer
        os.environ.update(join.environment)
        returned = plan.generation > self._ended_generation and self._enter(session)
        session.close()
        self._returned_from = session if returned else None
        if returned:
            self._writer.wait()
            self._link.send(ev.WorkerReturned(generation=plan.generation, rank=join.rank))
        elif not session.paused:  # or a peer may still be reading the last step's sum
            self._close_group()
        self._keep_state(session)
        held = self._held.step if self._held else self._step_in_store
        _log.debug("rank %d left generation %d, holding step %s", join.rank, plan.generation, held)

    def _enter(self, session: SupervisedSession) -> bool:
        """Join the generation and call the function. True if that returned."""
        plan = session.plan
        try:
            world_size = plan.rendezvous.nodes * plan.rendezvous.procs_per_node
            rank_info = RankInfo(session.rank, world_size, devices.claim_device())
            session.join(rank_info, self._held)
            self._held = self._step_in_store = None
            # Set-up draws the same numbers at each entry, say for a random split of the data.
            self._rng_state = self._rng_state or RngState(rank_info.device)
            self._rng_state.restore()
            with interrupt_script_collectives():
                self._call(session, rank_info)
            session.returned()
        except Interrupted as interrupt:
            if interrupt.__cause__:
                self._report(interrupt.__cause__, session)
        except Exception as error:  # noqa: BLE001 - the controller decides what follows
            self._report(error, session)
        else:
            return True
        return False

    def _call(self, session: SupervisedSession, rank_info: RankInfo) -> None:
        self._result = None
        try:
            self._result = self._function(session, rank_info)
        except SystemExit as request:
            if request.code:
                raise
            self._result = request  # carried out once every rank has returned

    def _report(self, error: BaseException, session: SupervisedSession) -> None:
        if session.group.aborted:
            return  # an aborted collective leaves garbage, from which any error can follow
        report = failure_reports.from_exception(error, session.plan.generation, session.step)
        if not fault_signs.is_victim(report):
            print(report.traceback or report.error, file=sys.stderr, flush=True)
        elif session.interrupted:
            return
        self._link.send(report)

    def _close_group(self) -> None:
        if session := self._session:
            with devices.exiting_if_broken():
                if not session.group.close():
                    self._rescue_and_exit(session)
            self._session = None

    def _keep_state(self, session: SupervisedSession) -> None:
        """Keep the last complete step, and free the old model."""
        with devices.exiting_if_broken():
            had_state = session.state_ref is not None
            snapshot = session.release_state()
            self._step_in_store = session.step_in_store or self._step_in_store
            self._held, self._freeing = snapshot if had_state else self._held, session
            if session.interrupted:
                threading.Thread(target=self._unblock, args=[session], daemon=True).start()
            shards.clear_mesh_caches()
            gc.collect()  # first, so that a tensor is freed as soon as it has been copied
            self._freeing = None
            if snapshot:
                _copy_to_host(snapshot)
            devices.release_memory()

    @contextlib.contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        guarded = sigterm.guard(self._link)
        try:
            yield
        finally:
            if guarded:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _hung_gpu(session: SupervisedSession) -> ev.WorkerFailed:
    seconds = format_seconds(nccl.RELEASE_SECONDS)
    return ev.WorkerFailed(
        generation=session.plan.generation,
        how="hang",
        error=f"has a GPU that still runs a kernel {seconds} after NCCL was aborted",
        ranks=[session.rank],
        gpu=True,
    )


def _copy_to_host(snapshot: Snapshot) -> None:
    """Move a snapshot to host memory, as a copy where it may be shared with a live model.

    A model that outlives the function is overwritten by DDP's constructor.
    """
    tensors = snapshot.tensors
    for path in tensors:
        tensors[path] = tensors[path].to("cpu", copy=not path.startswith("optimizer."))
