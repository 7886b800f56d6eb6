"""Chooses which jobs to preempt so that another tenant's minimum size fits."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from regrow.core.common.units import count
from regrow.core.scheduler.cycle_state import (
    BY_EVICTION,
    BY_RANK,
    CycleState,
    TeamState,
    TenantEntry,
)

_BY_PRIORITY = attrgetter("priority")


class TentativeTotals:
    """The cycle's totals as they would be after some admissions and evictions."""

    def __init__(self, cycle: CycleState) -> None:
        self.base, self.footprint, self.reserved = cycle.base, cycle.footprint, cycle.reserved
        self._bases: dict[TeamState, int] = {}

    def base_of(self, team: TeamState) -> int:
        return self._bases.get(team, team.base)

    def add(self, team: TeamState, nodes: int) -> None:
        """Add nodes to a team's guaranteed minimums, or remove them if `nodes` is negative."""
        # What a team's quota covers stays with it: its other jobs would take that back at once.
        before = max(self._bases[team], team.demand) if team in self._bases else team.footprint
        self._bases[team] = base = self.base_of(team) + nodes
        after = max(base, team.demand)
        self.base += nodes
        self.footprint += after - before
        self.reserved += team.reserved(after) - team.reserved(before)


def fewest_victims(
    totals: TentativeTotals, lack: Callable[[], int], candidates: Iterable[TenantEntry]
) -> list[TenantEntry] | None:
    """Return the candidates to evict so that `lack()` reaches 0, or None if it cannot.

    They are taken in order, and those that a later one made needless are then put back.
    """
    taken = []
    for entry in candidates:
        if lack() <= 0:
            break
        totals.add(entry.team, -entry.base)
        taken.append(entry)
    if lack() > 0:
        return None
    victims = taken[-1:]
    for entry in reversed(taken[:-1]):
        totals.add(entry.team, entry.base)
        if lack() > 0:
            totals.add(entry.team, -entry.base)
            victims.append(entry)
    return victims


def admit_or_preempt(
    cycle: CycleState, entry: TenantEntry, overtaken_by: Collection[str] = ()
) -> bool:
    """Admit a tenant, evicting others if it must and may. On False, nothing has changed."""
    team, need = entry.team, entry.min_nodes - entry.base
    if entry.tenant.claim and team.claimed + need > team.quota:
        return False
    victims, owns = None, team.base + need <= team.quota
    if not owns:
        victims = _victims(cycle, entry, overtaken_by, owner=False)
    if victims is None and entry.min_nodes <= team.quota:
        victims, owns = _victims(cycle, entry, overtaken_by, owner=True), True
    if victims is None:
        return False
    for victim in victims:
        cycle.evict(victim, _explain(entry, victim, owns))
    cycle.admit(entry)
    return True


def _victims(
    cycle: CycleState, entry: TenantEntry, overtaken_by: Collection[str], *, owner: bool
) -> list[TenantEntry] | None:
    team = entry.team
    limit = team.quota if owner else team.ceiling
    totals = TentativeTotals(cycle)
    totals.add(team, entry.min_nodes - entry.base)

    def over_limit() -> int:
        return totals.base_of(team) - limit

    def lack() -> int:
        if owner or entry.admitted:  # a replacement comes before every extra node
            return max(over_limit(), totals.base - cycle.capacity)
        return max(over_limit(), totals.footprint - cycle.capacity, totals.reserved - cycle.nodes)

    if lack() <= 0:
        return []
    behind = team.admitted[bisect_right(team.admitted, entry.rank, key=BY_RANK) :]
    if over_limit() > 0 and sum([other.base for other in behind]) < over_limit():
        return None
    candidates = _borrowers(cycle, entry, overtaken_by, owner=owner)
    covered = [other for other in behind if not (other.borrows or other.tenant.claim)]
    candidates += sorted(covered, key=BY_EVICTION)
    if sum([other.base for other in candidates]) < lack():
        return None
    return fewest_victims(totals, lack, candidates)


def _borrowers(
    cycle: CycleState, entry: TenantEntry, overtaken_by: Collection[str], *, owner: bool
) -> list[TenantEntry]:
    """Return the borrowers that the tenant may evict. Within a team, only rank counts."""
    found, team = cycle.borrowers(), entry.team
    if owner:
        return [other for other in found if other.team is not team or other.rank > entry.rank]
    low = bisect_left(found, entry.priority, key=_BY_PRIORITY)
    high = bisect_right(found, entry.priority, key=_BY_PRIORITY)
    return found[:low] + [
        other
        for other in found[low:high]
        if (other.rank > entry.rank if other.team is team else other.tenant.name in overtaken_by)
    ]


def _explain(entry: TenantEntry, victim: TenantEntry, owns: bool) -> str:
    needs = f"{entry.tenant.name} needs {count(entry.min_nodes - entry.base, 'node')}"
    if owns and victim.team is not entry.team:
        theirs = victim.team
        return (
            f"{needs} within the quota of {entry.team.quota} of {entry.team.label}, and "
            f"{theirs.label} borrows beyond its {theirs.quota}"
        )
    if entry.tenant.claim:
        return needs
    if victim.priority < entry.priority:
        return f"{needs}, and its priority of {entry.priority} is above {victim.priority}"
    return f"{needs}, and was ahead in the queue at priority {entry.priority}"
