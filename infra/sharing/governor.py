"""One shared cluster: its pool, its queue and its book. All of it is done in one thread."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from regrow.core import events as ev
from regrow.core import fault_signs, scaling
from regrow.core.sharing import fair_share, scheduler
from regrow.core.sharing.book import Book, Holding, Summons
from regrow.core.sharing.records import Picture, Submission
from regrow.core.sharing.refusals import refusals
from regrow.core.sharing.snapshot import Grant, Plan, Revocation, Snapshot, Suspension
from regrow.core.units import format_seconds
from regrow.infra.sharing.desk import Desk
from regrow.infra.sharing.members import Members
from regrow.infra.sharing.office import Office
from regrow.infra.sharing.pool import open_pool, to_retire
from regrow.infra.sharing.roll import CLAIM, Roll
from regrow.infra.sharing.seats import Seats

_POLL_SECONDS = 0.05
# With nothing new, only the time can change a plan.
_REPLAN_SECONDS = 10.0


def describe(move: Grant | Revocation | Suspension) -> str:
    if isinstance(move, Suspension):
        return f"{move.tenant} is to be suspended: {move.reason}"
    verb = "gets" if isinstance(move, Grant) else "is to give back"
    return f"{move.tenant} {verb} {', '.join(move.nodes)}: {move.reason}"


class Governor:
    def __init__(self, cluster_file: Path) -> None:
        self._office = office = Office()
        last = office.book.read() or Book()
        charter, self.pool, self._lock = open_pool(cluster_file, office)
        self.cluster, epoch = charter.cluster, self.pool.state.epoch
        self._book = (
            last
            if last.epoch == epoch and self.pool.taken_over
            else Book(epoch=epoch, usage=last.usage)
        )
        self._size = self.pool.spec.nodes
        self._written = ""
        self._news = threading.Event()
        self._roll = Roll(self.cluster, self._book)
        self._seats = Seats(self.pool, self._book, self._news.set)
        self._members = Members(office, self.pool.environment)
        self._jobs: dict[str, Submission] = {}
        jobs = [name for name in self._book.holdings if not name.startswith(CLAIM)]
        jobs += [seat.job for seat in self._book.seats.values()]
        self._started = {*jobs, *filter(self._members.is_alive, office.queue.all())}
        self._snapshot, self._plan = Snapshot(self.cluster, time.time(), [], []), Plan()
        self._picture: Picture | None = None
        self._desk = Desk(self._news.set)

    def wait(self) -> None:
        self._news.wait(_POLL_SECONDS)
        self._news.clear()

    def review(self) -> Plan:
        """Takes in what has happened. Any moves in the plan are for `carry_out`."""
        self._read_queue()
        self._see_off_the_ended()
        self._seats.end_what_is_over(self._desk.callers)
        self._seats.clear()
        self._limit_purchases()
        before, snapshot = self._snapshot, self._take_snapshot()
        unchanged = snapshot == replace(before, now=snapshot.now, memory=snapshot.memory)
        if not unchanged or self._plan.moves or snapshot.now > before.now + _REPLAN_SECONDS:
            self._book.usage = fair_share.advance(before, snapshot.now - before.now)
            self._snapshot = replace(snapshot, usage=self._book.usage)
            self._plan = scheduler.plan(self._snapshot)
        return self._plan

    def carry_out(self, plan: Plan) -> None:
        self._book.enter(plan)
        self._write_book()
        for move in plan.moves:
            self._say(describe(move))

    def serve(self) -> None:
        """Brings the jobs and the nodes in line with the book."""
        callers = dict(self._desk.callers)
        for job, caller in callers.items():
            self._seats.assign(job, caller)
        self._write_book()
        self.pool.lent = self._book.in_use
        for job, holding in self._book.holdings.items():
            due = job in self._jobs and job not in self._started and not holding.suspension
            if due and self._members.start(job):
                self._started.add(job)
        self._seats.lodge(callers)
        waits = {wait.tenant: wait.reason for wait in self._plan.waits}
        for job, caller in callers.items():
            caller.tell(self._seats.supply_for(job, waits.get(job)))
        picture = self._roll.picture(self._snapshot, self._plan, self.pool.state)
        if picture != self._picture:
            with contextlib.suppress(OSError):  # no decision rests on it
                self._office.picture.write(picture)
                self._picture = picture

    def _read_queue(self) -> None:
        """A job that is withdrawn as it runs keeps its nodes until it has saved."""
        queued = self._office.queue.all()
        for job, submission in list(queued.items()):
            if job not in self._started and self._jobs.get(job) is not submission:
                self._admit(job, submission)
                if not self._office.queue.has(job):
                    del queued[job]
        self._jobs = queued | {job: self._jobs[job] for job in self._started & self._jobs.keys()}

    def _admit(self, job: str, submission: Submission) -> None:
        """It may have ended while there was no governor, or the cluster file may have changed."""
        spec, smallest = submission.spec, scaling.sizes(submission.spec)[0]
        if news := self._members.settle(job, submission, ran=False):
            self._say(news)
        elif unfit := refusals(self.cluster, team=spec.team, priority=None, smallest=smallest):
            self._office.drop(job, "refused", unfit[0])
            self._say(f"{job} refused: {unfit[0]}")

    def _see_off_the_ended(self) -> None:
        for job in [job for job in self._started if not self._members.is_alive(job)]:
            self._started.remove(job)
            caller = self._desk.callers.pop(job, None)
            killed = not (caller and caller.demand.closed)
            self._seats.vacate(job, save_seconds=self.cluster.grace if killed else 0.0)
            self._book.holdings.pop(job, None)
            ran, queued = self._jobs.pop(job, None), self._office.queue.all().get(job)
            submitted_anew = ran and queued and queued.time != ran.time
            if news := self._members.settle(job, queued, ran=not submitted_anew):
                self._say(news)

    def _limit_purchases(self) -> None:
        """Machines that cannot join are not bought without end."""
        pool, state = self.pool, self.pool.state
        wary = scaling.is_wary(state, pool.spec, time.time())
        size = min(len(state.having("admitted")), self._size) if wary else self._size
        if size < pool.spec.nodes == self._size:
            failures, pause = state.membership.join_failures, format_seconds(scaling.WARY_SECONDS)
            self._say(
                f"{len(failures)} nodes in a row could not join, so no more are asked for in the "
                f"next {pause}: {fault_signs.describe(failures[-1])}"
            )
        if size != pool.spec.nodes:
            pool.spec = pool.spec.model_copy(update={"nodes": size})

    def _take_snapshot(self) -> Snapshot:
        book, now, state = self._book, time.time(), self.pool.state
        fit = [node.id for node in state.having("admitted") if not node.warning]
        book.keep_only(set(fit))
        tenants = self._roll.claims(self._office, now)
        for job, submission in self._jobs.items():
            demand = caller.demand if (caller := self._desk.callers.get(job)) else None
            # One whose controller has died must not start anew while its old nodes still save.
            if not (demand and demand.closed) and not self._seats.is_saving(job):
                tenants.append(self._roll.job(submission, demand))
        # One that is off the queue and still saves must keep its deadline.
        present = {tenant.name for tenant in tenants} | {seat.job for seat in book.seats.values()}
        for name, holding in list(book.holdings.items()):
            if name not in present or (holding.suspension and name not in self._started):
                del book.holdings[name]
        taken, uncleared = book.in_use, self._seats.uncleared
        free = [node for node in state.nodes if node not in taken and node not in uncleared]
        self.pool.decide(lambda now: to_retire(now, self._size, free))
        held = {node for tenant in tenants for node in tenant.nodes}
        fit = [node for node in fit if self.pool.state.nodes[node].status == "admitted"]
        busy = (taken | uncleared) - held
        return Snapshot(
            cluster=self.cluster,
            now=now,
            idle=[node for node in fit if node not in held and node not in busy],
            tenants=tenants,
            returning=[node for node in fit if node in busy],
            usage=book.usage,
            memory=self._plan.memory,
        )

    def _write_book(self) -> None:
        if (text := self._book.model_dump_json()) != self._written:
            self._office.book.write(self._book)
            self._written = text

    def _say(self, text: str) -> None:
        self.pool.record(ev.Notice(reason=text))

    @property
    def is_in_use(self) -> bool:
        return bool(self._started or self._book.in_use)

    def suspend_all(self, forced: Callable[[], bool]) -> None:
        """Returns when every job has saved and ended. They stay in the queue."""
        book, deadline = self._book, time.time() + self.cluster.grace
        while self._started:
            if forced() or ((stop := self.pool.state.stop) and stop.force):
                deadline = min(deadline, time.time())
            summons = Summons(reason="the cluster is stopping", deadline=deadline)
            book.holdings = {job: Holding(suspension=summons) for job in self._started}
            self._seats.end_what_is_over(self._desk.callers)
            self._seats.clear()
            self.serve()
            self.wait()
            self._see_off_the_ended()
        book.holdings = {}
        self._write_book()

    def close(self, *, release: bool) -> None:
        """Without `release` the nodes and their jobs go on, for the next governor."""
        if self.pool.closed.is_set():
            return
        self._desk.close()
        if release:
            stop = self.pool.state.stop
            reason = stop.reason if stop else "its governor has left, and nothing was running"
            self.pool.record(ev.JobEnded(outcome="stopped", reason=reason))
        self.pool.close(release=release)
        self._lock.close()
