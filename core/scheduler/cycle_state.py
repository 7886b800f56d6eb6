"""The working state of one scheduling cycle, counted in nodes.

Admission counts only minimum sizes. Elastic jobs then grow into what is left, which is why a job
shrinks before any is suspended.
"""

from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.snapshot import ClusterSnapshot, Tenant

BY_RANK = attrgetter("rank")
BY_EVICTION = attrgetter("eviction_order")


@dataclass(eq=False, slots=True)
class TeamState:
    """A team's limits, and what the cycle has assigned to it so far."""

    name: str | None
    quota: int
    ceiling: int  # its quota and all that it may borrow
    lends: bool
    weight: float
    usage: float
    demand: int = 0  # no choice of its tenants could use more of the quota than this
    base: int = 0  # the sum of its admitted tenants' minimum sizes
    footprint: int = 0  # `base`, plus the extra nodes that its quota covers
    claimed: int = 0
    admitted: list["TenantEntry"] = field(default_factory=list)  # by rank

    @property
    def label(self) -> str:
        return self.name or "the share with no team"

    def reserved(self, footprint: int) -> int:
        """Return how many nodes no other team may borrow, given this team's footprint."""
        return footprint if self.lends else max(footprint, self.quota)


@dataclass(eq=False, slots=True)
class TenantEntry:
    """A tenant, and what the cycle has decided for it so far."""

    tenant: Tenant
    team: TeamState
    rank: int  # by priority, then by age; 0 is the first
    priority: int
    min_nodes: int
    kept: int  # the nodes that it holds and has not been told to give back
    running: bool
    eviction_order: int = 0  # the lowest is suspended first
    admitted: bool = False
    base: int = 0
    size: int = 0  # `base`, plus its extra nodes
    borrows: bool = False  # its minimum is not covered by the quota
    eviction_reason: str = ""


def largest_size(sizes: Sequence[int], limit: int) -> int:
    """Return the largest of `sizes` up to `limit`, or 0."""
    index = bisect_right(sizes, limit)
    return sizes[index - 1] if index else 0


def next_size(sizes: Sequence[int], size: int) -> int | None:
    """Return the smallest of `sizes` above `size`, if there is one."""
    index = bisect_right(sizes, size)
    return sizes[index] if index < len(sizes) else None


def _team(cluster: ClusterSpec, name: str | None, usage: float) -> TeamState:
    spec = cluster.team(name)
    limit = cluster.nodes if spec.may_borrow is None else spec.may_borrow
    return TeamState(name, spec.quota, spec.quota + limit, spec.lends, spec.weight, usage)


class CycleState:
    """Every team and tenant of one scheduling cycle, with cluster-wide totals."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        cluster = snapshot.cluster
        teams = {
            name: _team(cluster, name, snapshot.usage.get(name or "", 0.0))
            for name in (*cluster.teams, None)
        }
        self.teams = list(teams.values())
        self.nodes = cluster.nodes
        self.held = sum(len(tenant.nodes) for tenant in snapshot.tenants)
        self.capacity = min(self.nodes, self.held + len(snapshot.idle) + len(snapshot.returning))
        self.base = self.footprint = 0
        self.reserved = sum(team.reserved(0) for team in self.teams)
        self.changes = 0
        self._borrowers: list[TenantEntry] = []
        self._stale: dict[TeamState, None] = {}
        ranked = sorted(snapshot.tenants, key=lambda t: (-t.priority, t.submitted, t.name))
        # A team may have left the cluster file while its jobs ran.
        self.entries = [_entry(t, teams.get(t.team, teams[None]), n) for n, t in enumerate(ranked)]
        self.by_name = {entry.tenant.name: entry for entry in self.entries}
        by_eviction = sorted(
            self.entries, key=lambda entry: (entry.priority, entry.running, -entry.rank)
        )
        for place, entry in enumerate(by_eviction):
            entry.eviction_order, team = place, entry.team
            team.demand = min(
                team.quota, team.demand + largest_size(entry.tenant.sizes, team.quota)
            )

    def admit(self, entry: TenantEntry) -> None:
        """Count a tenant's minimum size against the cluster and its team."""
        if not entry.admitted:
            entry.admitted = True
            insort(entry.team.admitted, entry, key=BY_RANK)
            self._stale[entry.team] = None
        self.set_base(entry, entry.min_nodes)

    def evict(self, entry: TenantEntry, why: str) -> None:
        """Undo a tenant's admission."""
        entry.admitted, entry.eviction_reason = False, why
        entry.team.admitted.remove(entry)
        if entry.borrows:
            self._set_borrows(entry, False)
        else:
            self._stale[entry.team] = None
        self.set_base(entry, 0)

    def set_base(self, entry: TenantEntry, base: int) -> None:
        """Set how many nodes a tenant is guaranteed, and update the totals."""
        team, more = entry.team, base - entry.base
        entry.base = base
        team.base += more
        team.claimed += more * entry.tenant.claim
        self.base += more
        self.changes += 1
        # An upper bound, until the team's extra nodes are next computed.
        self.set_footprint(team, max(team.base, team.demand))

    def set_footprint(self, team: TeamState, footprint: int) -> None:
        """Set a team's footprint, and update the totals."""
        self.footprint += footprint - team.footprint
        self.reserved += team.reserved(footprint) - team.reserved(team.footprint)
        team.footprint = footprint

    def borrowers(self) -> list[TenantEntry]:
        """Return the admitted jobs that their teams' quotas do not cover, in eviction order."""
        for team in self._stale:
            left = team.quota - team.claimed
            for entry in team.admitted:
                borrows = entry.min_nodes > left
                if entry.tenant.claim:
                    continue
                if not borrows:
                    left -= entry.min_nodes
                if borrows != entry.borrows:
                    self._set_borrows(entry, borrows)
        self._stale.clear()
        return self._borrowers

    def _set_borrows(self, entry: TenantEntry, borrows: bool) -> None:
        entry.borrows = borrows
        if borrows:
            insort(self._borrowers, entry, key=BY_EVICTION)
        else:
            self._borrowers.remove(entry)


def _entry(tenant: Tenant, team: TeamState, rank: int) -> TenantEntry:
    running = (tenant.running or bool(tenant.nodes)) and not tenant.suspending
    kept = sum(node not in tenant.leaving for node in tenant.nodes) if running else 0
    return TenantEntry(tenant, team, rank, tenant.priority, tenant.sizes[0], kept, running)
