"""Describes the queued jobs and open claims for the scheduler and for `regrow queue`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from regrow.core.job.state import JobState
from regrow.core.recovery import scaling
from regrow.core.scheduler.allocations import Allocations, TenantAllocation
from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.feasibility import claim_rejections, priority_of
from regrow.core.scheduler.governor_messages import Demand
from regrow.core.scheduler.records import ClusterStatus, QueueRow, Submission
from regrow.core.scheduler.snapshot import ClusterSnapshot, SchedulingPlan, Shortfall, Tenant
from regrow.infra.cluster import claim_windows
from regrow.infra.state.cluster_store import ClusterStore

CLAIM_PREFIX = "the claim "  # no job's name has a space, so the two cannot collide


class JobQueue(NamedTuple):
    """Builds tenants and status rows from submissions, claims and current allocations."""

    cluster: ClusterSpec
    allocations: Allocations

    def job(self, submission: Submission, demand: Demand | None) -> Tenant:
        """Return the tenant for a submitted job."""
        spec = submission.spec
        # A job that shrinks by itself chooses which nodes go, so none is taken from it meanwhile.
        bound = (
            sum(binding.job == spec.name for binding in self.allocations.bindings.values())
            if demand
            else 0
        )
        usable = demand.sizes if demand and demand.sizes else scaling.sizes(spec)
        most = max(demand.most if demand else spec.nodes, bound, usable[0])
        sizes = [size for size in usable[: self.cluster.nodes] if size <= most]
        grace = spec.elastic.grace if spec.elastic else self.cluster.grace
        tenant = Tenant(spec.name, spec.team, submission.priority, submission.time, sizes, grace)
        return self._with_allocation(tenant)

    def claims(self, store: ClusterStore, now: float) -> list[Tenant]:
        """Return a tenant for each claim whose time window is open."""
        cluster, asked = self.cluster, [(0.0, claim) for claim in self.cluster.claims]
        asked += [(one.time, one.claim) for one in store.claims.all().values()]
        tenants = {}
        for time, claim in asked:
            name, usable = CLAIM_PREFIX + claim.name, not claim_rejections(cluster, claim)
            # A claim keeps its nodes even if a changed cluster file would now reject it.
            if claim_windows.is_open(claim, now) and (usable or name in self.allocations.holdings):
                priority = priority_of(cluster, claim.priority if usable else None, claim=True)
                tenant = Tenant(name, claim.team, priority, time, [claim.nodes], 0.0, claim=True)
                tenants[name] = self._with_allocation(tenant)
        return list(tenants.values())

    def _with_allocation(self, tenant: Tenant) -> Tenant:
        if not (allocation := self.allocations.holdings.get(tenant.name)):
            return tenant
        suspending = allocation.suspension is not None
        return replace(
            tenant,
            nodes=tuple(allocation.nodes),
            leaving=frozenset(allocation.nodes if suspending else allocation.leaving),
            suspending=suspending,
            running=not suspending,
        )

    def status(
        self, snapshot: ClusterSnapshot, plan: SchedulingPlan, pool: JobState
    ) -> ClusterStatus:
        """Return what `regrow queue` shows after this plan."""
        waits = {wait.tenant: wait for wait in plan.waits}
        ranked = sorted(snapshot.tenants, key=lambda one: (-one.priority, one.submitted))
        rows = [self._row(tenant, waits, pool) for tenant in ranked]
        return ClusterStatus(
            cluster=self.cluster.name,
            nodes=self.cluster.nodes,
            spares=self.cluster.spares,
            ready=len(pool.nodes_with("admitted")),
            idle=len(set(snapshot.idle) - self.allocations.in_use),
            teams=list(plan.teams),
            jobs=[row for row in rows if row.kind == "job"],
            claims=[row for row in rows if row.kind == "claim"],
        )

    def _row(self, tenant: Tenant, waits: Mapping[str, Shortfall], pool: JobState) -> QueueRow:
        held, wait = self.allocations.holdings.get(tenant.name), waits.get(tenant.name)
        nodes = [pool.nodes[node] for node in (held or TenantAllocation()).nodes]
        stop = held and held.suspension
        return QueueRow(
            name=tenant.name.removeprefix(CLAIM_PREFIX),
            kind="claim" if tenant.claim else "job",
            team=tenant.team,
            priority=tenant.priority,
            state="suspending" if stop else "running" if held else "queued",
            nodes=[node.id for node in nodes],
            machines=[node.machine or node.host for node in nodes],
            lacks=wait.lacks if wait else 0,
            reason=stop.reason if stop else wait.reason if wait else None,
        )
