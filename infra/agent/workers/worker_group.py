"""Starts a node's workers, passes commands to them, and reports their failures and exits."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

from regrow.core.common.units import format_seconds
from regrow.core.job import events as ev
from regrow.core.protocol import failure_reports
from regrow.core.protocol import messages as msg
from regrow.core.protocol.vitals import WatchdogReport
from regrow.core.recovery import batch_size, generation_plan
from regrow.infra.agent.workers import code_pinning
from regrow.infra.agent.workers.oom import OomMonitor
from regrow.infra.agent.workers.preload import ScriptTraits
from regrow.infra.agent.workers.scratch import NodeScratch
from regrow.infra.agent.workers.worker_monitor import WorkerMonitor
from regrow.infra.agent.workers.worker_process import WorkerFactory, WorkerProcess
from regrow.infra.system import processes

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# By then a worker has recovered, and has touched most of the pages that it ever will.
_SUCCESSOR_SECONDS = 1.0
_LOG = logging.getLogger(__name__)


class WorkerGroup:
    """The workers of one node, across generations."""

    def __init__(
        self,
        factory: WorkerFactory,
        script: ScriptTraits,
        scratch: NodeScratch,
        monitor: WorkerMonitor,
        send: Callable[[msg.NodeMessage], None],
        ask_store: Callable[[msg.StoreRequest], Awaitable[msg.StoreReply]],
    ) -> None:
        self.rejoin_seconds = 0.0
        self.assignment: msg.Assign | None = None
        self._factory = factory
        self._script = script
        self._scratch = scratch
        self._monitor = monitor
        self._send = send
        self._ask_store = ask_store
        self._store_request: asyncio.Task[None] | None = None
        self._workers: dict[int, WorkerProcess] = {}
        self._exiting: list[WorkerProcess] = []
        self._oom = OomMonitor()
        self._pinned: int | None = None  # as last reported
        self._expects_protection = False  # as reported for this generation
        self._handed_over: dict[int, int] = {}  # the step by rank, of the last workers that did
        self._handed_over_in = 0  # their generation
        self._changed = asyncio.Event()

    def warm(self, command: msg.Warm) -> None:
        """Have a spare's workers load the script before they have ranks."""
        if self._script.reads_rank_on_import:
            error = "the script reads RANK as it is imported, and a spare has no rank yet"
            self._send(ev.WarmingFailed(node="", error=error))
            return
        for local_rank in set(range(command.procs_per_node)) - self._workers.keys():
            environment = generation_plan.standby_environment(
                command.nodes, command.procs_per_node, local_rank
            )
            self._fork(local_rank, environment, standby=True)

    async def assign(self, command: msg.Assign) -> None:
        """Give the workers their ranks in a new generation, forking those that are missing."""
        if self._generation >= command.plan.generation:
            return
        before, self.assignment = self.assignment, command
        self._factory.attempt = command.plan.rendezvous.attempt
        # A suspect node swaps ranks with a neighbour. A script that has read RANK would not notice.
        shifted = (
            before
            and before.plan.rendezvous.nodes == command.plan.rendezvous.nodes
            and before.node_rank != command.node_rank
        )
        has_stale_rank = shifted and self._script.reads_rank_on_import
        self._oom.reset()
        for local_rank in range(command.plan.rendezvous.procs_per_node):
            worker = self._workers.get(local_rank)
            if worker and (has_stale_rank or not (worker.takes_commands or worker.on_standby)):
                self._end(worker, signal.SIGKILL)  # its variables are another generation's
            self._assign_rank(command, local_rank)
        if self._script.batch == "by rank" and not self._script.looks_resilient:
            self._report_pin()  # or the job might grow before the script's first step
        self._expects_protection = self._script.looks_protected
        await self.report_started(
            reports_steps=self._script.looks_resilient or self._script.looks_protected
        )

    def _report_pin(self) -> None:
        """Tell the controller whether the script's batch size pins the job to its current size."""
        command = self.assignment
        if (
            not command
            or command.node_rank
            or command.plan.first_batch is None
            or self._pinned == 0
        ):
            return
        if self._has_flag("listening"):
            nodes = 0
        elif self._script.batch in ("by rank", "unknown"):
            nodes = command.plan.rendezvous.nodes
        else:
            return
        if nodes != self._pinned:
            self._pinned = nodes
            self._send(batch_size.pin(nodes, provisional=self._script.looks_protected))

    async def report_started(self, *, reports_steps: bool) -> None:
        """Report the workers' pids to the controller."""
        generation = self._generation
        pids = [await worker.child.pid for _, worker in sorted(self._workers.items())]
        self._send(
            ev.WorkersStarted(
                generation=generation, node="", pids=pids, reports_steps=reports_steps
            )
        )

    @property
    def serving(self) -> bool:
        return any(worker.serving for worker in self._workers.values())

    @property
    def protected(self) -> bool:
        return any(worker.protected for worker in self._workers.values())

    def interrupt(self, command: msg.Interrupt) -> None:
        """End the generation: kill the ranks that hang, and have the others leave their loop."""
        for worker in [one for one in self._workers.values() if one.rank in command.kill]:
            self._end(worker, signal.SIGKILL)
        is_protected = self.assignment and self.assignment.plan.protected
        for worker in list(self._workers.values()):  # one that is still loading reads it later
            worker.child.send(command)
            asyncio.get_running_loop().call_later(
                self.rejoin_seconds, self._end_if_stuck, worker, worker.commands_sent
            )
            self._recall(worker, now=True)
            if is_protected and not worker.protected:  # it has no state yet, and its peers are gone
                self._end(worker, signal.SIGKILL)

    def dismiss(self) -> None:
        """Let the workers return from the `@regrow.resilient` function and run the rest of the
        script.
        """
        for worker in self._taking_commands():
            worker.send(msg.Dismiss())
            worker.dismissed = True

    async def pause(self, command: msg.Pause) -> dict[int, int]:
        """Have the workers leave their loop, and return the step that each rank holds."""
        # A worker that is still loading has peers that wait for it, so it is told as well.
        workers = [one for one in self._workers.values() if one.protected or not one.dismissed]
        for worker in workers:
            self._recall(worker, now=command.final or command.flush)
        await self._send_and_wait(workers, command)
        await _exits([one for one in self._exiting if one.protected])  # which frees their GPUs
        return self._handed_over | {
            worker.rank: worker.held_step
            for worker in self._taking_commands()
            if worker.rank is not None and worker.held_step is not None
        }

    async def save(self, command: msg.Save) -> None:
        """Have the rank that the command names save a checkpoint."""
        await self._send_and_wait(
            [one for one in self._taking_commands() if one.rank == command.rank], command
        )

    def request_exit(self) -> asyncio.Future[list[int]]:
        """Ask an unprotected script to save and exit, and return its workers' exit codes.

        One that polls `elastic_event_detected` may finish or fail first, and that counts.
        """
        workers = list(self._workers.values())
        self._scratch.set_flag(self._generation, "raised")
        if not self._listens:
            for worker in workers:
                self._end(worker, signal.SIGTERM)
        return _exits(workers + self._exiting)

    def halt(self, command: msg.Halt) -> asyncio.Future[list[int]]:
        """Ask the workers to exit, kill them after the grace period, and return the codes."""
        notified = command.save_first and self._listens
        if command.save_first:
            self._scratch.set_flag(self._generation, "raised")
        # Regrow's own handler would keep it alive, with no peer left to save with.
        stop_signal = signal.SIGKILL if self._has_flag("guarded") else signal.SIGTERM
        for worker in list(self._workers.values()):
            if worker.takes_commands or worker.protected:
                worker.send(command)
            exits_itself = worker.takes_commands or (notified and not worker.on_standby)
            self._end(worker, None if exits_itself or worker.protected else stop_signal)
            self._recall(worker, now=True)
        for worker in self._exiting:
            grace = command.grace_seconds
            if worker.protected and not command.final:  # its state is needed, however large
                grace = max(grace, self.rejoin_seconds)
            asyncio.get_running_loop().call_later(grace, worker.child.signal, signal.SIGKILL)
        return _exits(self._exiting)

    @property
    def has_listened(self) -> bool:
        """Whether the script has called `elastic_event_detected`.

        A handler of SIGTERM proves nothing: Lightning has one, and saves nothing.
        """
        return self._has_flag("listening")

    @property
    def _listens(self) -> bool:
        """Whether to ask by `elastic_event_detected`.

        A script may name the function and never call it, and count on SIGTERM instead.
        """
        pids = [one.child.pid.result() for one in self._workers.values() if one.child.pid.done()]
        by_signal = any(processes.handles(pid, signal.SIGTERM) for pid in pids)
        return self._has_flag("listening") or (self._script.listens and not by_signal)

    def _has_flag(self, flag: msg.Flag) -> bool:
        return self._scratch.has_flag(self._generation, flag)

    @property
    def _generation(self) -> int:
        return self.assignment.plan.generation if self.assignment else 0

    def _taking_commands(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers.values() if worker.takes_commands]

    async def _send_and_wait(
        self, workers: list[WorkerProcess], command: msg.WorkerCommand
    ) -> None:
        for worker in workers:
            worker.send(command)
        while any(
            one.commands_done < one.commands_sent
            and not ((one.dismissed and not one.protected) or one.child.exit_code.done())
            for one in workers
        ):
            self._changed.clear()
            await self._changed.wait()

    def _assign_rank(self, command: msg.Assign, local_rank: int) -> None:
        environment = generation_plan.environment(command.plan, command.node_rank, local_rank)
        environment |= self._factory.launcher_variables(local_rank)
        if command.plan.first_batch and self._script.batch == "divided":
            environment[msg.FIRST_BATCH_VARIABLE] = "{}:{}".format(*command.plan.first_batch)
        worker = self._workers.get(local_rank) or self._fork(local_rank, environment, standby=False)
        worker.generation = command.plan.generation
        worker.rank = int(environment["RANK"])
        worker.commands_before_join = worker.commands_sent
        self._monitor.add_worker(command.plan.generation, worker.rank, worker.child)
        worker.send(msg.Join(plan=command.plan, rank=worker.rank, environment=environment))

    def _fork(
        self, local_rank: int, environment: dict[str, str], *, standby: bool
    ) -> WorkerProcess:
        patching = code_pinning.ANY_PROCESS if self._script.hooks_frameworks else ""
        environment = environment | {code_pinning.FRAMEWORKS_VARIABLE: patching}
        plan = self.assignment and self.assignment.plan
        # The allocator of an unprotected script is left as torchrun would leave it.
        worker = self._factory.fork(
            self._generation,
            local_rank,
            environment,
            standby=standby,
            huge_heap=self._script.looks_resilient or self._script.looks_protected,
            seed=plan.run_id if plan and self._script.looks_protected else "",
        )
        worker.child.on_message = lambda message: self._on_message(worker, message)
        worker.child.on_exit = lambda code: self._on_exit(worker, code)
        worker.child.on_lines = lambda lines: self._send(worker.output(lines))
        self._workers[local_rank] = worker
        return worker

    def _end(self, worker: WorkerProcess, number: signal.Signals | None) -> None:
        _LOG.debug("Ending rank %s with %s", worker.rank, number.name if number else "no signal")
        worker.ending = True
        self._exiting.append(self._workers.pop(worker.local_rank))
        if number:
            worker.child.signal(number)

    def _recall(self, worker: WorkerProcess, *, now: bool) -> None:
        worker.recalled = "now" if now or worker.recalled == "now" else "after a step"
        self._kill_if_handed_over(worker)

    def _kill_if_handed_over(self, worker: WorkerProcess) -> None:
        """No exit is clean: a shell script would go on to its next command."""
        if not worker.can_be_killed or worker.child.exit_code.done():
            return
        if worker.ending:
            worker.child.signal(signal.SIGKILL)
        else:
            self._end(worker, signal.SIGKILL)

    def _end_if_stuck(self, worker: WorkerProcess, commands: int) -> None:
        is_awaited = worker.takes_commands or (
            worker.protected and not worker.child.exit_code.done()
        )
        if worker.commands_done < commands and is_awaited and not worker.ending:
            waited = f"{format_seconds(self.rejoin_seconds)} (recovery.rejoin_timeout)"
            reason = f"rank {worker.rank} did not come back within {waited}, so it is killed"
            self._send(ev.Notice(reason=reason))
            worker.child.signal(signal.SIGKILL)

    def _on_message(self, worker: WorkerProcess, message: msg.WorkerMessage) -> None:
        if isinstance(message, WatchdogReport):
            joined = not worker.is_leaving_last_generation
            self._monitor.on_watchdog_report(worker.rank, worker.child, message, joined=joined)
        elif isinstance(message, msg.StepsSeen):
            self._on_steps(worker, message)
        elif isinstance(message, msg.Idle):
            worker.commands_done, worker.held_step = message.commands_done, message.held_step
            if not worker.serving and not worker.ending:
                self._on_loaded(worker)
            self._changed.set()
        elif isinstance(message, msg.Attached | msg.HandedOver):
            self._on_protected(worker, message)
        elif isinstance(message, ev.WorkerFailed):
            self._on_failure(worker, message)
        elif isinstance(message, msg.StoreRequest):
            self._on_store_request(worker, message)
        elif isinstance(message, ev.StopRequested) and worker.ending:
            pass  # the SIGTERM was this agent's
        elif not isinstance(message, msg.ProbeResults | msg.ChildPayload):
            self._send(message)

    def _on_protected(self, worker: WorkerProcess, message: msg.Attached | msg.HandedOver) -> None:
        assert worker.rank is not None
        if isinstance(message, msg.Attached):
            worker.protected = True
            loop = asyncio.get_running_loop()
            loop.call_later(_SUCCESSOR_SECONDS, self._factory.fork_successor, worker)
            if worker.rank == 0:
                seconds = time.monotonic() - worker.began
                self._send(ev.ScriptLoaded(node="", pids=[], seconds=seconds, protected=True))
            return
        if message.step is not None:
            if worker.generation != self._handed_over_in:
                self._handed_over, self._handed_over_in = {}, worker.generation
            self._handed_over[worker.rank] = message.step
        worker.handed_over = message
        self._kill_if_handed_over(worker)

    def _on_steps(self, worker: WorkerProcess, seen: msg.StepsSeen) -> None:
        if not (worker.ending or worker.serving):
            self._correct_guess()
            self._report_pin()
        self._send(seen.model_copy(update={"generation": worker.generation}))

    def _correct_guess(self) -> None:
        """Report that a script which looked protected makes its steps without protection."""
        if self._expects_protection:
            self._expects_protection = False
            started = [one.child.pid for _, one in sorted(self._workers.items())]
            pids = [pid.result() for pid in started if pid.done()]
            self._send(
                ev.WorkersStarted(
                    generation=self._generation, node="", pids=pids, reports_steps=False
                )
            )

    def _on_failure(self, worker: WorkerProcess, report: ev.WorkerFailed) -> None:
        if not report.generation:  # from outside the function, so the process is ending
            worker.fatal_error = report = report.model_copy(update={"generation": self._generation})
            worker.dismissed = True
        if not worker.on_standby:
            self._report_failure(worker, report)

    def _on_store_request(self, worker: WorkerProcess, request: msg.StoreRequest) -> None:
        if self._store_request:  # only rank 0 asks, so whoever asked before has stopped waiting
            self._store_request.cancel()
        self._store_request = asyncio.create_task(self._answer_store_request(worker, request))

    async def _answer_store_request(self, worker: WorkerProcess, request: msg.StoreRequest) -> None:
        reply = await self._ask_store(request)
        worker.child.send(reply.model_copy(update={"id": request.id}))

    def _on_loaded(self, worker: WorkerProcess) -> None:
        worker.serving = True
        workers = [one for _, one in sorted(self._workers.items())]
        if all(one.serving and one.child.pid.done() for one in workers):
            pids = [one.child.pid.result() for one in workers]
            self._send(ev.ScriptLoaded(node="", pids=pids, seconds=time.monotonic() - worker.began))

    def _on_exit(self, worker: WorkerProcess, code: int) -> None:
        _LOG.debug("Rank %s has exited with code %d", worker.rank, code)
        self._changed.set()
        if worker.ending:
            self._exiting.remove(worker)
            return
        del self._workers[worker.local_rank]
        tail = "\n".join(worker.child.tail)
        handled = partial(self._scratch.has_handled, self._generation)
        signalled = self._script.is_program or any(map(handled, _STOPPING))
        report = failure_reports.from_exit(
            code, self._generation, tail, memory_ran_out=self._oom.fired(), signalled=signalled
        )
        if worker.on_standby or worker.rank is None:
            self._on_standby_exit(worker, worker.fatal_error or report)
        elif worker.serving and code == failure_reports.STUCK_COLLECTIVE:
            self._replace_stuck(worker)
        elif worker.is_leaving_last_generation:
            # It was still leaving the last generation, so this must not count against the new one.
            self._send(ev.Notice(reason=f"rank {worker.rank} {report.error} before it rejoined"))
            self._fork_again(worker)
        elif code == 0 and self._has_flag("seen"):
            pass  # it has saved for a resize, and is not finished
        elif code == 0:
            self._send(
                ev.WorkerFinished(
                    generation=self._generation,
                    rank=worker.rank,
                    guarded=self._has_flag("guarded"),
                    terminated=self._scratch.has_handled(self._generation, signal.SIGTERM),
                )
            )
        elif not worker.fatal_error:
            self._report_failure(worker, report)
            needed_again = report.how == "signal" or code == failure_reports.DEVICE_UNUSABLE
            if worker.serving and not worker.dismissed and needed_again:
                self._fork_ahead(worker.local_rank)

    def _replace_stuck(self, worker: WorkerProcess) -> None:
        """Replace a survivor that was stuck in a collective. It is not at fault."""
        reason = f"rank {worker.rank} was stuck in a message that the fault cut short"
        self._send(ev.Notice(reason=f"{reason}, so a new worker takes over its state"))
        if worker.is_leaving_last_generation:
            self._fork_again(worker)
        else:
            self._fork_ahead(worker.local_rank)

    def _fork_ahead(self, local_rank: int) -> None:
        """Fork the next worker now, so that it loads the script while the controller decides."""
        assert self.assignment
        environment = generation_plan.environment(
            self.assignment.plan, self.assignment.node_rank, local_rank
        )
        self._fork(local_rank, generation_plan.stable_environment(environment), standby=True)

    def _on_standby_exit(self, worker: WorkerProcess, report: ev.WorkerFailed) -> None:
        """Report a failure to warm up. It is no fault, as the script may need a rank to load."""
        again = report.how == "signal"
        self._send(ev.WarmingFailed(node="", error=report.error, try_again=again))
        self._fork_again(worker)

    def _fork_again(self, worker: WorkerProcess) -> None:
        if worker.rank is not None and self.assignment:
            self._assign_rank(self.assignment, worker.local_rank)
            started = self.report_started(reports_steps=True)
            self._reporting = asyncio.create_task(started)

    def _report_failure(self, worker: WorkerProcess, report: ev.WorkerFailed) -> None:
        if worker.rank is None or worker.ending:
            return
        if self._has_flag(
            "seen"
        ):  # it is restarted anyway, and some scripts leave with an error code
            self._send(ev.Notice(reason=f"rank {worker.rank}, told to save: {report.error}"))
        else:
            self._send(report.model_copy(update={"rank": worker.rank}))


def _exits(workers: list[WorkerProcess]) -> asyncio.Future[list[int]]:
    return asyncio.gather(*(asyncio.shield(worker.child.exit_code) for worker in workers))
