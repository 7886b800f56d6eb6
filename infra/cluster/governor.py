"""The governor, which schedules a shared cluster's jobs onto its pool of nodes."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from regrow.core.common.units import format_seconds
from regrow.core.job import events as ev
from regrow.core.job import fault_signs
from regrow.core.recovery import scaling
from regrow.core.scheduler import fair_share, scheduler
from regrow.core.scheduler.allocations import Allocations, ReclaimNotice, TenantAllocation
from regrow.core.scheduler.feasibility import rejections
from regrow.core.scheduler.records import ClusterStatus, Submission
from regrow.core.scheduler.snapshot import (
    ClusterSnapshot,
    Grant,
    Revocation,
    SchedulingPlan,
    Suspension,
)
from regrow.infra.cluster.job_processes import JobProcesses
from regrow.infra.cluster.job_queue import CLAIM_PREFIX, JobQueue
from regrow.infra.cluster.node_binder import NodeBinder
from regrow.infra.cluster.pool import open_pool, to_retire
from regrow.infra.providers.pooled.governor_socket import GovernorServer
from regrow.infra.state.cluster_store import ClusterStore

_POLL_SECONDS = 0.05
# With nothing new, only the time can change a plan.
_REPLAN_SECONDS = 10.0


def describe(move: Grant | Revocation | Suspension) -> str:
    """Return a scheduling move as one line of text."""
    if isinstance(move, Suspension):
        return f"{move.tenant} is to be suspended: {move.reason}"
    verb = "gets" if isinstance(move, Grant) else "is to give back"
    return f"{move.tenant} {verb} {', '.join(move.nodes)}: {move.reason}"


class Governor:
    """Owns a cluster's pool, queue and allocations. All its methods run in one thread."""

    def __init__(self, cluster_file: Path) -> None:
        self._store = store = ClusterStore()
        last = store.allocations.read() or Allocations()
        record, self.pool, self._lock = open_pool(cluster_file, store)
        self.cluster, epoch = record.cluster, self.pool.state.run_epoch
        self._allocations = (
            last
            if last.epoch == epoch and self.pool.taken_over
            else Allocations(epoch=epoch, usage=last.usage)
        )
        self._size = self.pool.spec.nodes
        self._written = ""
        self._wakeup = threading.Event()
        self._queue = JobQueue(self.cluster, self._allocations)
        self._binder = NodeBinder(self.pool, self._allocations, self._wakeup.set)
        self._processes = JobProcesses(store, self.pool.environment)
        self._jobs: dict[str, Submission] = {}
        jobs = [name for name in self._allocations.holdings if not name.startswith(CLAIM_PREFIX)]
        jobs += [binding.job for binding in self._allocations.bindings.values()]
        self._started = {*jobs, *filter(self._processes.is_alive, store.queue.all())}
        self._snapshot, self._plan = (
            ClusterSnapshot(self.cluster, time.time(), [], []),
            SchedulingPlan(),
        )
        self._status: ClusterStatus | None = None
        self._server = GovernorServer(self._wakeup.set)

    def wait(self) -> None:
        """Sleep until a job or a node has news, or the poll interval has passed."""
        self._wakeup.wait(_POLL_SECONDS)
        self._wakeup.clear()

    def review(self) -> SchedulingPlan:
        """Read what has changed and return the current plan, whose moves are for `carry_out`."""
        self._read_queue()
        self._reap_ended_jobs()
        self._binder.release_finished(self._server.connections)
        self._binder.clean_nodes()
        self._limit_node_requests()
        before, snapshot = self._snapshot, self._take_snapshot()
        unchanged = snapshot == replace(before, now=snapshot.now, memory=snapshot.memory)
        if not unchanged or self._plan.moves or snapshot.now > before.now + _REPLAN_SECONDS:
            self._allocations.usage = fair_share.advance(before, snapshot.now - before.now)
            self._snapshot = replace(snapshot, usage=self._allocations.usage)
            self._plan = scheduler.plan(self._snapshot)
        return self._plan

    def carry_out(self, plan: SchedulingPlan) -> None:
        """Store a plan's moves in the allocations. `serve` then acts on them."""
        self._allocations.record_plan(plan)
        self._write_allocations()
        for move in plan.moves:
            self._notify(describe(move))

    def serve(self) -> None:
        """Start jobs and agents as the allocations say, and tell each job what it has."""
        connections = dict(self._server.connections)
        for job, connection in connections.items():
            self._binder.assign(job, connection)
        self._write_allocations()
        self.pool.lent = self._allocations.in_use
        for job, allocation in self._allocations.holdings.items():
            due = job in self._jobs and job not in self._started and not allocation.suspension
            if due and self._processes.start(job):
                self._started.add(job)
        self._binder.start_agents(connections)
        waits = {wait.tenant: wait.reason for wait in self._plan.waits}
        for job, connection in connections.items():
            connection.send_supply(self._binder.supply_for(job, waits.get(job)))
        status = self._queue.status(self._snapshot, self._plan, self.pool.state)
        if status != self._status:
            with contextlib.suppress(OSError):  # no decision rests on it
                self._store.status.write(status)
                self._status = status

    def _read_queue(self) -> None:
        """Read the queue.

        A job that is withdrawn while it runs keeps its nodes until it has saved.
        """
        queued = self._store.queue.all()
        for job, submission in list(queued.items()):
            if job not in self._started and self._jobs.get(job) is not submission:
                self._admit(job, submission)
                if not self._store.queue.has(job):
                    del queued[job]
        self._jobs = queued | {job: self._jobs[job] for job in self._started & self._jobs.keys()}

    def _admit(self, job: str, submission: Submission) -> None:
        """Drop a job that ended while there was no governor, or that the cluster now rejects."""
        spec, smallest = submission.spec, scaling.sizes(submission.spec)[0]
        if outcome := self._processes.settle(job, submission, ran=False):
            self._notify(outcome)
        elif problems := rejections(self.cluster, team=spec.team, priority=None, smallest=smallest):
            self._store.drop(job, "refused", problems[0])
            self._notify(f"{job} refused: {problems[0]}")

    def _reap_ended_jobs(self) -> None:
        for job in [job for job in self._started if not self._processes.is_alive(job)]:
            self._started.remove(job)
            connection = self._server.connections.pop(job, None)
            killed = not (connection and connection.demand.closed)
            self._binder.release_job(job, save_seconds=self.cluster.grace if killed else 0.0)
            self._allocations.holdings.pop(job, None)
            ran, queued = self._jobs.pop(job, None), self._store.queue.all().get(job)
            submitted_anew = ran and queued and queued.time != ran.time
            if outcome := self._processes.settle(job, queued, ran=not submitted_anew):
                self._notify(outcome)

    def _limit_node_requests(self) -> None:
        """Stop requesting machines for a while if new ones keep failing to join."""
        pool, state = self.pool, self.pool.state
        backing_off = scaling.is_growth_suspended(state, pool.spec, time.time())
        size = min(len(state.nodes_with("admitted")), self._size) if backing_off else self._size
        if size < pool.spec.nodes == self._size:
            failures, pause = (
                state.membership.join_failures,
                format_seconds(scaling.GROWTH_SUSPENSION_SECONDS),
            )
            self._notify(
                f"{len(failures)} nodes in a row could not join, so no more are asked for in the "
                f"next {pause}: {fault_signs.describe(failures[-1])}"
            )
        if size != pool.spec.nodes:
            pool.spec = pool.spec.model_copy(update={"nodes": size})

    def _take_snapshot(self) -> ClusterSnapshot:
        allocations, now, state = self._allocations, time.time(), self.pool.state
        usable = [node.id for node in state.nodes_with("admitted") if not node.warning]
        allocations.reclaim_unusable(set(usable))
        tenants = self._queue.claims(self._store, now)
        for job, submission in self._jobs.items():
            demand = (
                connection.demand if (connection := self._server.connections.get(job)) else None
            )
            # A job whose controller has died must not restart while its old nodes still save.
            if not (demand and demand.closed) and not self._binder.is_saving(job):
                tenants.append(self._queue.job(submission, demand))
        # A job that is off the queue and still saves must keep its deadline.
        present = {tenant.name for tenant in tenants} | {
            binding.job for binding in allocations.bindings.values()
        }
        for name, allocation in list(allocations.holdings.items()):
            if name not in present or (allocation.suspension and name not in self._started):
                del allocations.holdings[name]
        taken, dirty = allocations.in_use, self._binder.dirty
        free = [node for node in state.nodes if node not in taken and node not in dirty]
        self.pool.decide(lambda now: to_retire(now, self._size, free))
        held = {node for tenant in tenants for node in tenant.nodes}
        usable = [node for node in usable if self.pool.state.nodes[node].status == "admitted"]
        busy = (taken | dirty) - held
        return ClusterSnapshot(
            cluster=self.cluster,
            now=now,
            idle=[node for node in usable if node not in held and node not in busy],
            tenants=tenants,
            returning=[node for node in usable if node in busy],
            usage=allocations.usage,
            memory=self._plan.memory,
        )

    def _write_allocations(self) -> None:
        if (text := self._allocations.model_dump_json()) != self._written:
            self._store.allocations.write(self._allocations)
            self._written = text

    def _notify(self, text: str) -> None:
        self.pool.record(ev.Notice(reason=text))

    @property
    def is_in_use(self) -> bool:
        return bool(self._started or self._allocations.in_use)

    def suspend_all(self, forced: Callable[[], bool]) -> None:
        """Suspend every job, and return when all have saved and ended. They stay queued."""
        allocations, deadline = self._allocations, time.time() + self.cluster.grace
        while self._started:
            if forced() or ((stop := self.pool.state.stop) and stop.force):
                deadline = min(deadline, time.time())
            notice = ReclaimNotice(reason="the cluster is stopping", deadline=deadline)
            allocations.holdings = {
                job: TenantAllocation(suspension=notice) for job in self._started
            }
            self._binder.release_finished(self._server.connections)
            self._binder.clean_nodes()
            self.serve()
            self.wait()
            self._reap_ended_jobs()
        allocations.holdings = {}
        self._write_allocations()

    def close(self, *, release: bool) -> None:
        """Stop governing. Without `release`, the nodes and jobs go on for the next governor."""
        if self.pool.closed.is_set():
            return
        self._server.close()
        if release:
            stop = self.pool.state.stop
            reason = stop.reason if stop else "its governor has left, and nothing was running"
            self.pool.record(ev.JobEnded(outcome="stopped", reason=reason))
        self.pool.close(release=release)
        self._lock.close()
