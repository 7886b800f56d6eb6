"""Explains a cycle's result for `regrow queue`: what each team uses, and why each tenant waits."""

from collections import Counter

from regrow.core.common.units import count
from regrow.core.scheduler.cycle_state import CycleState, TeamState, TenantEntry, next_size
from regrow.core.scheduler.snapshot import Shortfall, TeamUse


def waits(cycle: CycleState, granted: Counter[TenantEntry], room: int) -> tuple[Shortfall, ...]:
    """Return what each tenant lacks, by priority and age.

    `room` is what could still be borrowed.
    """
    used = {team: sum(entry.size for entry in team.admitted) for team in cycle.teams}
    missing = cycle.nodes - cycle.capacity
    note = f"; the cluster is short of {count(missing, 'healthy node')}" if missing else ""
    found = []
    for entry in cycle.entries:
        has = min(entry.kept, entry.size) + granted[entry]
        size = next_size(entry.tenant.sizes, has)
        if size is None:
            continue
        if not entry.admitted:
            lacks, why = _why_blocked(cycle, entry)
        elif size <= entry.size:
            lacks, why = size - has, _why_pending(entry, has, size)
        else:
            lacks, why = _why_capped(entry.team, used[entry.team], size - entry.size, room)
            why = f"has {has} of up to {entry.tenant.sizes[-1]} nodes, and for {size} {why}"
        found.append(Shortfall(entry.tenant.name, lacks, why + note))
    return tuple(found)


def _limit(team: TeamState) -> str:
    borrow = team.ceiling - team.quota
    return f"a quota of {team.quota} and may " + (f"borrow {borrow}" if borrow else "not borrow")


def _why_blocked(cycle: CycleState, entry: TenantEntry) -> tuple[int, str]:
    team, needs = entry.team, f"needs {count(entry.min_nodes, 'node')}"
    if entry.tenant.claim and (over := team.claimed + entry.min_nodes - team.quota) > 0:
        claims = f"other claims hold {team.claimed} of the quota of {team.quota}"
        return over, f"{needs} and lacks {over}: {claims}, and a claim cannot borrow"
    free = cycle.capacity - cycle.base
    if team.base + entry.min_nodes > team.quota:
        unused = min(cycle.capacity - cycle.footprint, cycle.nodes - cycle.reserved)
        free = unused + team.footprint - team.base
    lacks = max(1, entry.min_nodes - max(0, free))
    if (over := team.base + entry.min_nodes - team.ceiling) >= lacks and team.ceiling < cycle.nodes:
        return over, f"{needs} and lacks {over}: {team.label} uses {team.base}, with {_limit(team)}"
    return lacks, (
        f"{needs} and lacks {lacks}: {entry.min_nodes - lacks} can be had without suspending a "
        f"job, and {team.label} needs {team.base} for its other tenants, "
        f"with a quota of {team.quota}"
    )


def _why_pending(entry: TenantEntry, has: int, size: int) -> str:
    nodes = count(size - has, "node")
    if entry.tenant.suspending:
        return f"is being suspended, and then resumes on {nodes}"
    if entry.running and has < entry.min_nodes:
        return f"has {has} of the {size} that it needs, and is first in line for {nodes}"
    return f"waits for {nodes} to be handed over"


def _why_capped(team: TeamState, used: int, more: int, room: int) -> tuple[int, str]:
    lacks = max(1, more - max(0, room))
    if (over := used + more - team.ceiling) >= lacks:
        return over, f"it lacks {over}: {team.label} uses {used}, with {_limit(team)}"
    return lacks, f"it lacks {lacks}: the rest are in use, or not lent"


def teams(cycle: CycleState, granted: Counter[TenantEntry]) -> tuple[TeamUse, ...]:
    """Return each team's use of the cluster.

    Nodes outside all quotas count as lent first, then those of the teams with the most idle.
    """
    used: Counter[TeamState] = Counter()
    for entry in cycle.entries:
        used[entry.team] += len(entry.tenant.nodes) + granted[entry]
    borrowed = {team: max(0, used[team] - team.quota) for team in cycle.teams}
    left, lent = sum(borrowed.values()), {}
    for team in sorted(cycle.teams, key=lambda team: (bool(team.name), used[team] - team.quota)):
        lent[team] = min(left, max(0, team.quota - used[team])) if team.lends else 0
        left -= lent[team]
    return tuple(
        TeamUse(team.name, team.quota, used[team], borrowed[team], lent[team])
        for team in cycle.teams
        if team.name or team.quota or used[team]
    )
