"""A node's workers: starting them, passing orders on, and reporting what becomes of them."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from regrow.core import batches, failure, launch
from regrow.core import events as ev
from regrow.core import messages as msg
from regrow.core.units import format_seconds
from regrow.core.vitals import Pulse
from regrow.infra import processes
from regrow.infra.agent.bedside import Bedside
from regrow.infra.agent.children import Child, Template
from regrow.infra.agent.oom import OomWatch
from regrow.infra.agent.preload import Script
from regrow.infra.agent.premises import Premises
from regrow.infra.agent.relay import Piece, Relay
from regrow.infra.agent.runner import Errand

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class _Worker:
    child: Child
    local_rank: int
    rank: int | None  # None until it is given one
    forked_ahead: bool
    began: float = field(default_factory=time.monotonic)
    serving: bool = False  # it has reached the `@regrow.resilient` function, and takes orders
    dismissed: bool = False
    ending: bool = False  # at the agent's wish, so that its exit is no fault
    orders_sent: int = 0
    orders_done: int = 0
    orders_before_join: int = 0
    held_step: int | None = None
    last_words: ev.WorkerFailed | None = None
    generation: int = 0

    def order(self, order: msg.WorkerOrder) -> None:
        self.orders_sent += 1
        self.child.send(order)

    @property
    def takes_orders(self) -> bool:
        return self.serving and not self.dismissed and not self.child.exit_code.done()

    @property
    def on_standby(self) -> bool:
        return self.forked_ahead and not self.serving


class Crew:
    def __init__(
        self,
        template: Template,
        script: Script,
        premises: Premises,
        bedside: Bedside,
        send: Callable[[msg.NodeMessage], None],
        ask_store: Callable[[msg.StoreRequest], Awaitable[msg.StoreReply]],
    ) -> None:
        self.secrets: dict[str, str] = {}
        self.rejoin_seconds = 0.0
        self.assignment: msg.Assign | None = None
        self.relay: Relay | None = None
        self._template = template
        self._script = script
        self._premises = premises
        self._bedside = bedside
        self._send = send
        self._ask_store = ask_store
        self._asking: asyncio.Task[None] | None = None
        self._workers: dict[int, _Worker] = {}
        self._leaving: list[_Worker] = []
        self._oom = OomWatch()
        self._pinned: int | None = None  # as last reported
        self._changed = asyncio.Event()

    def warm(self, order: msg.Warm) -> None:
        if self._script.reads_rank_on_import:
            error = "the script reads RANK as it is imported, and a spare has no rank yet"
            self._send(ev.WarmingFailed(node="", error=error))
            return
        for local in set(range(order.procs_per_node)) - self._workers.keys():
            known = launch.standby_environment(order.nodes, order.procs_per_node, local)
            self._fork(local, known, standby=True)

    async def assign(self, order: msg.Assign) -> None:
        if self._generation >= order.plan.generation:
            return
        before, self.assignment = self.assignment, order
        # A suspect changes places with a neighbour. A script that has read RANK would not notice.
        shifted = (
            before
            and before.plan.rendezvous.nodes == order.plan.rendezvous.nodes
            and before.node_rank != order.node_rank
        )
        misled = shifted and self._script.reads_rank_on_import
        self._oom.reset()
        for local in range(order.plan.rendezvous.procs_per_node):
            worker = self._workers.get(local)
            if worker and (misled or not (worker.takes_orders or worker.on_standby)):
                self._end(worker, signal.SIGKILL)  # its variables are another generation's
            self._place(order, local)
        if self._script.batch == "by rank" and not self._script.looks_resilient:
            self._report_pin()  # or the job might grow before the script's first step
        await self.report_started(reports_steps=self._script.looks_resilient)

    def _report_pin(self) -> None:
        order = self.assignment
        if not order or order.node_rank or order.plan.first_batch is None or self._pinned == 0:
            return
        if self._has("listening"):
            nodes = 0
        elif self._script.batch in ("by rank", "unknown"):
            nodes = order.plan.rendezvous.nodes
        else:
            return
        if nodes != self._pinned:
            self._pinned = nodes
            self._send(batches.pin(nodes))

    async def report_started(self, *, reports_steps: bool) -> None:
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

    def interrupt(self, order: msg.Interrupt) -> None:
        for worker in [one for one in self._workers.values() if one.rank in order.kill]:
            self._end(worker, signal.SIGKILL)
        for worker in self._workers.values():  # one that is still loading reads it later
            worker.child.send(order)
            asyncio.get_running_loop().call_later(
                self.rejoin_seconds, self._end_if_stuck, worker, worker.orders_sent
            )

    def dismiss(self) -> None:
        for worker in self._taking_orders():
            worker.order(msg.Dismiss())
            worker.dismissed = True

    async def pause(self, order: msg.Pause) -> dict[int, int]:
        """The step that each rank holds, once all have left the loop."""
        # A worker that is still loading has peers that wait for it, so it is told as well.
        workers = [one for one in self._workers.values() if not one.dismissed]
        await self._carry_out(workers, order)
        return {
            worker.rank: worker.held_step
            for worker in self._taking_orders()
            if worker.rank is not None and worker.held_step is not None
        }

    async def save(self, order: msg.Save) -> None:
        await self._carry_out(
            [one for one in self._taking_orders() if one.rank == order.rank], order
        )

    def recall(self) -> asyncio.Future[list[int]]:
        """A script that listens may also finish or fail before it hears, and that counts."""
        workers = list(self._workers.values())
        self._premises.post(self._generation, "raised")
        if not self._listens:
            for worker in workers:
                self._end(worker, signal.SIGTERM)
        return _exits(workers + self._leaving)

    def halt(self, order: msg.Halt) -> asyncio.Future[list[int]]:
        recalled = order.recall and self._listens
        if order.recall:
            self._premises.post(self._generation, "raised")
        # Regrow's own handler would keep it alive, with no peer left to save with.
        ask = signal.SIGKILL if self._has("guarded") else signal.SIGTERM
        for worker in list(self._workers.values()):
            if worker.takes_orders:
                worker.order(order)
            hears = worker.takes_orders or (recalled and not worker.on_standby)
            self._end(worker, None if hears else ask)
        for worker in self._leaving:
            loop = asyncio.get_running_loop()
            loop.call_later(order.grace_seconds, worker.child.signal, signal.SIGKILL)
        return _exits(self._leaving)

    @property
    def has_listened(self) -> bool:
        """A handler of SIGTERM proves nothing: Lightning has one, and saves nothing."""
        return self._has("listening")

    @property
    def _listens(self) -> bool:
        """A script may name the function and never call it, and count on SIGTERM instead."""
        pids = [one.child.pid.result() for one in self._workers.values() if one.child.pid.done()]
        by_signal = any(processes.handles(pid, signal.SIGTERM) for pid in pids)
        return self._has("listening") or (self._script.listens and not by_signal)

    def _has(self, flag: msg.Flag) -> bool:
        return self._premises.has(self._generation, flag)

    @property
    def _generation(self) -> int:
        return self.assignment.plan.generation if self.assignment else 0

    def _taking_orders(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.takes_orders]

    async def _carry_out(self, workers: list[_Worker], order: msg.WorkerOrder) -> None:
        for worker in workers:
            worker.order(order)
        while any(
            one.orders_done < one.orders_sent and not (one.dismissed or one.child.exit_code.done())
            for one in workers
        ):
            self._changed.clear()
            await self._changed.wait()

    def _place(self, order: msg.Assign, local: int) -> None:
        environment = launch.environment(order.plan, order.node_rank, local)
        environment |= self._launchers_variables(local)
        if order.plan.first_batch and self._script.batch == "divided":
            environment[msg.FIRST_BATCH_VARIABLE] = "{}:{}".format(*order.plan.first_batch)
        worker = self._workers.get(local) or self._fork(local, environment, standby=False)
        worker.generation = order.plan.generation
        worker.rank = int(environment["RANK"])
        worker.orders_before_join = worker.orders_sent
        self._bedside.attend(order.plan.generation, worker.rank, worker.child)
        worker.order(msg.Join(plan=order.plan, rank=worker.rank, environment=environment))

    def _fork(self, local: int, environment: dict[str, str], *, standby: bool) -> _Worker:
        environment = self.secrets | self._premises.variables(self._generation, local) | environment
        errand = Errand(
            environment=environment | self._launchers_variables(local),
            imports=str(self._premises.imports),
            local_rank=local if self.relay else None,
        )
        child = self._template.fork(errand, split_output=bool(self.relay))
        worker = self._workers[local] = _Worker(child, local, None, standby)
        child.on_message = lambda message: self._on_message(worker, message)
        child.on_exit = lambda code: self._on_exit(worker, code)
        child.on_lines = lambda lines: self._send(
            msg.Output(lines=[(worker.rank, line) for line in lines])
        )
        if relay := self.relay:
            child.on_bytes = lambda stream, data: relay.send(
                Piece(stream, self._attempt, local, worker.rank or 0, data)
            )
        return worker

    @property
    def _attempt(self) -> int:
        return self.assignment.plan.rendezvous.attempt if self.assignment else 0

    def _launchers_variables(self, local: int) -> dict[str, str]:
        return self.relay.variables(self._attempt, local) if self.relay else {}

    def _end(self, worker: _Worker, number: signal.Signals | None) -> None:
        worker.ending = True
        self._leaving.append(self._workers.pop(worker.local_rank))
        if number:
            worker.child.signal(number)

    def _end_if_stuck(self, worker: _Worker, orders: int) -> None:
        if worker.orders_done < orders and worker.takes_orders and not worker.ending:
            waited = f"{format_seconds(self.rejoin_seconds)} (recovery.rejoin_timeout)"
            reason = f"rank {worker.rank} did not come back within {waited}, so it is killed"
            self._send(ev.Notice(reason=reason))
            worker.child.signal(signal.SIGKILL)

    def _on_message(self, worker: _Worker, message: msg.WorkerMessage) -> None:
        if isinstance(message, Pulse):
            joined = not worker.serving or worker.orders_done >= worker.orders_before_join
            self._bedside.hear(worker.rank, worker.child, message, joined=joined)
        elif isinstance(message, msg.StepsSeen):
            self._on_steps(worker, message)
        elif isinstance(message, msg.Idle):
            worker.orders_done, worker.held_step = message.orders_done, message.held_step
            if not worker.serving and not worker.ending:
                self._on_loaded(worker)
            self._changed.set()
        elif isinstance(message, ev.WorkerFailed):
            self._on_failure(worker, message)
        elif isinstance(message, msg.StoreRequest):
            if self._asking:  # only rank 0 asks, so whoever asked before has stopped waiting
                self._asking.cancel()
            self._asking = asyncio.create_task(self._answer(worker, message))
        elif isinstance(message, ev.StopRequested) and worker.ending:
            pass  # the SIGTERM was this agent's
        elif not isinstance(message, msg.Findings | msg.Dictation):
            self._send(message)

    def _on_steps(self, worker: _Worker, seen: msg.StepsSeen) -> None:
        if not (worker.ending or worker.serving):
            self._report_pin()
        self._send(seen.model_copy(update={"generation": worker.generation}))

    def _on_failure(self, worker: _Worker, report: ev.WorkerFailed) -> None:
        if not report.generation:  # from outside the function, so the process is ending
            worker.last_words = report = report.model_copy(update={"generation": self._generation})
            worker.dismissed = True
        if not worker.on_standby:
            self._report_failure(worker, report)

    async def _answer(self, worker: _Worker, request: msg.StoreRequest) -> None:
        reply = await self._ask_store(request)
        worker.child.send(reply.model_copy(update={"id": request.id}))

    def _on_loaded(self, worker: _Worker) -> None:
        worker.serving = True
        workers = [one for _, one in sorted(self._workers.items())]
        if all(one.serving and one.child.pid.done() for one in workers):
            pids = [one.child.pid.result() for one in workers]
            self._send(ev.ScriptLoaded(node="", pids=pids, seconds=time.monotonic() - worker.began))

    def _on_exit(self, worker: _Worker, code: int) -> None:
        self._changed.set()
        if worker.ending:
            self._leaving.remove(worker)
            return
        del self._workers[worker.local_rank]
        tail = "\n".join(worker.child.tail)
        handled = partial(self._premises.has_handled, self._generation)
        signalled = self._script.is_program or any(map(handled, _STOPPING))
        report = failure.from_exit(
            code, self._generation, tail, memory_ran_out=self._oom.fired(), signalled=signalled
        )
        if worker.on_standby or worker.rank is None:
            self._on_standby_exit(worker, worker.last_words or report)
        elif worker.serving and code == failure.WEDGED:
            self._replace_wedged(worker)
        elif worker.serving and worker.orders_done < worker.orders_before_join:
            # It was still leaving the last generation, so this must not count against the new one.
            self._send(ev.Notice(reason=f"rank {worker.rank} {report.error} before it rejoined"))
            self._fork_again(worker)
        elif code == 0 and self._has("seen"):
            pass  # it has saved for a resize, and is not finished
        elif code == 0:
            self._send(
                ev.WorkerFinished(
                    generation=self._generation,
                    rank=worker.rank,
                    guarded=self._has("guarded"),
                    terminated=self._premises.has_handled(self._generation, signal.SIGTERM),
                )
            )
        elif not worker.last_words:
            self._report_failure(worker, report)
            needed_again = report.how == "signal" or code == failure.DEVICE_UNUSABLE
            if worker.serving and not worker.dismissed and needed_again:
                self._fork_ahead(worker.local_rank)

    def _replace_wedged(self, worker: _Worker) -> None:
        """It is a victim of the fault, so this counts against nobody."""
        reason = f"rank {worker.rank} was stuck in a message that the fault cut short"
        self._send(ev.Notice(reason=f"{reason}, so a new worker takes over its state"))
        if worker.orders_done < worker.orders_before_join:
            self._fork_again(worker)
        else:
            self._fork_ahead(worker.local_rank)

    def _fork_ahead(self, local: int) -> None:
        """The next worker loads the script while the controller decides."""
        assert self.assignment
        known = launch.environment(self.assignment.plan, self.assignment.node_rank, local)
        self._fork(local, launch.lasting(known), standby=True)

    def _on_standby_exit(self, worker: _Worker, report: ev.WorkerFailed) -> None:
        """The script may need a rank in order to load, so this counts against nobody."""
        again = report.how == "signal"
        self._send(ev.WarmingFailed(node="", error=report.error, try_again=again))
        self._fork_again(worker)

    def _fork_again(self, worker: _Worker) -> None:
        if worker.rank is not None and self.assignment:
            self._place(self.assignment, worker.local_rank)
            started = self.report_started(reports_steps=True)
            self._reporting = asyncio.create_task(started)

    def _report_failure(self, worker: _Worker, report: ev.WorkerFailed) -> None:
        if worker.rank is None or worker.ending:
            return
        if self._has("seen"):  # it is restarted anyway, and some scripts leave with an error code
            self._send(ev.Notice(reason=f"rank {worker.rank}, told to save: {report.error}"))
        else:
            self._send(report.model_copy(update={"rank": worker.rank}))


def _exits(workers: list[_Worker]) -> asyncio.Future[list[int]]:
    return asyncio.gather(*(asyncio.shield(worker.child.exit_code) for worker in workers))
