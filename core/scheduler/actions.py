"""Turns the sizes that a cycle has decided into grants, revocations and suspensions."""

from collections import Counter
from itertools import islice

from regrow.core.common.units import count
from regrow.core.scheduler.cycle_state import CycleState, TeamState, TenantEntry, largest_size
from regrow.core.scheduler.snapshot import ClusterSnapshot, Grant, Revocation, Suspension

_NAMES_IN_A_REASON = 3


def due_times(cycle: CycleState, snapshot: ClusterSnapshot) -> dict[TenantEntry, float]:
    """Return when each admitted tenant that has not started will have its minimum size."""
    promised = snapshot.memory.promised
    starting = [entry for entry in cycle.entries if entry.admitted and not entry.running]
    new = sum(entry.min_nodes for entry in starting if entry.tenant.name not in promised)
    owed = sum(max(0, entry.base - entry.kept) for entry in cycle.entries) - new
    lack = new - max(0, _IdleNodes(cycle, snapshot).lendable - owed)
    donors = [entry for entry in cycle.entries if entry.size < entry.kept and lack > 0]
    if lack > sum(entry.kept - entry.size for entry in donors):
        donors += [entry for entry in cycle.entries if len(entry.tenant.nodes) > entry.kept]
    due = snapshot.now + max((entry.tenant.grace for entry in donors), default=0.0)
    return {entry: promised.get(entry.tenant.name, due) for entry in starting}


class _IdleNodes:
    """Counts the nodes left to grant. A team's limit includes nodes it has yet to give back."""

    def __init__(self, cycle: CycleState, snapshot: ClusterSnapshot) -> None:
        # Idle nodes beyond the cluster's size are spares.
        self.ready = min(len(snapshot.idle), cycle.nodes - cycle.held)
        self.granted: Counter[TenantEntry] = Counter()
        self._held: Counter[TeamState] = Counter()
        for entry in cycle.entries:
            self._held[entry.team] += len(entry.tenant.nodes)
        self._unreserved = cycle.nodes - sum(
            team.reserved(self._held[team]) for team in cycle.teams
        )

    @property
    def lendable(self) -> int:
        return min(self.ready, self._unreserved)

    def available(self, team: TeamState) -> int:
        ready = self.lendable if team.lends else self.ready
        return max(0, min(ready, team.ceiling - self._held[team]))

    def give(self, entry: TenantEntry, nodes: int) -> None:
        if nodes > 0:
            self.granted[entry] += nodes
            self._held[entry.team] += nodes
            self.ready -= nodes
            self._unreserved -= nodes * entry.team.lends

    def reserve(self, entry: TenantEntry, nodes: int) -> None:
        self.ready -= nodes
        self._unreserved -= nodes * entry.team.lends


def count_grants(
    cycle: CycleState, snapshot: ClusterSnapshot, due: dict[TenantEntry, float]
) -> Counter[TenantEntry]:
    """Return how many idle nodes each tenant gets now: replacements, minimums, then extras.

    Minimums go by their due times, so that no job waits for another's slow preemption.
    """
    idle_nodes = _IdleNodes(cycle, snapshot)
    for entry in cycle.entries:
        if entry.admitted and entry.running and (lost := entry.min_nodes - entry.kept) > 0:
            idle_nodes.give(entry, min(lost, idle_nodes.available(entry.team)))
            idle_nodes.reserve(entry, lost - idle_nodes.granted[entry])
    for entry in sorted(due, key=lambda entry: (due[entry], entry.rank)):
        if not entry.tenant.suspending and idle_nodes.available(entry.team) >= entry.min_nodes:
            idle_nodes.give(entry, entry.min_nodes)
        else:
            idle_nodes.reserve(entry, entry.min_nodes)
    for entry in cycle.entries:
        has = entry.kept + idle_nodes.granted[entry]
        if entry.min_nodes <= has < entry.size and len(entry.tenant.nodes) == entry.kept:
            reach = min(entry.size, has + idle_nodes.available(entry.team))
            idle_nodes.give(entry, largest_size(entry.tenant.sizes, reach) - has)
    return idle_nodes.granted


def grants(granted: Counter[TenantEntry], snapshot: ClusterSnapshot) -> tuple[Grant, ...]:
    """Choose the idle nodes for each tenant's grant."""
    idle = iter(snapshot.idle)
    used = {team: sum(entry.size for entry in team.admitted) for team in {s.team for s in granted}}
    return tuple(
        Grant(entry.tenant.name, tuple(islice(idle, nodes)), _why(entry, nodes, used[entry.team]))
        for entry, nodes in granted.items()
    )


def _why(entry: TenantEntry, nodes: int, used: int) -> str:
    team = entry.team
    if not entry.running:
        move = f"starts on {count(nodes, 'node')}"
    elif entry.kept < entry.min_nodes:
        has = f"has {entry.kept} of the {entry.min_nodes} that it needs"
        move = f"{has}, and gets {count(nodes, 'node')}"
    else:
        move = f"grows from {entry.kept} to {entry.kept + nodes} nodes"
    return f"{move}; {team.label} is to use {used}, with a quota of {team.quota}"


def revocations(cycle: CycleState, now: float) -> tuple[Revocation, ...]:
    """Return the nodes that shrinking jobs must give back."""
    gaining = [entry for entry in cycle.entries if entry.size > entry.kept]
    gaining.sort(key=lambda entry: entry.kept >= entry.min_nodes)
    needs = [
        f"{entry.tenant.name} needs {count(entry.size - entry.kept, 'node')}"
        for entry in gaining[:_NAMES_IN_A_REASON]
    ]
    if len(gaining) > len(needs):
        needs.append(f"and {len(gaining) - len(needs)} more wait")
    found = []
    for entry in cycle.entries:
        if entry.admitted and entry.size < entry.kept:
            tenant = entry.tenant
            kept = tuple(node for node in tenant.nodes if node not in tenant.leaving)
            why = f"shrinks from {entry.kept} to {entry.size}: {_why_shrink(entry, needs)}"
            found.append(Revocation(tenant.name, kept[entry.size :], now + tenant.grace, why))
    return tuple(found)


def _why_shrink(entry: TenantEntry, needs: list[str]) -> str:
    if entry.size == entry.tenant.sizes[-1]:
        return f"it wants no more than {count(entry.size, 'node')}"
    return ", ".join(needs) or f"no more is left for {entry.team.label} within the limits"


def suspensions(cycle: CycleState, now: float) -> tuple[Suspension, ...]:
    """Return a suspension for each running tenant that the cycle has evicted."""
    return tuple(
        Suspension(
            entry.tenant.name,
            now + entry.tenant.grace,
            f"gives up {count(entry.kept, 'node')}: {entry.eviction_reason}",
        )
        for entry in cycle.entries
        if entry.running and not entry.admitted
    )
