"""Distributes extra nodes: those that elastic jobs hold above their minimum sizes.

Each cycle distributes them afresh, regardless of the time and of who holds them now. So sizes
change only when the tenants or the healthy machines do.
"""

from heapq import heapify, heappop, heappush

from regrow.core.scheduler.cycle_state import CycleState, TeamState, TenantEntry, next_size

_Step = tuple[int, int, int, int, TenantEntry]  # -priority, extras so far, rank, the next size


def _step(entry: TenantEntry) -> list[_Step]:
    size = next_size(entry.tenant.sizes, entry.size)
    return (
        [(-entry.priority, entry.size - entry.min_nodes, entry.rank, size, entry)] if size else []
    )


def _fill(teams: list[TeamState], room: int, *, borrow: bool) -> int:
    """Grow jobs one size at a time, by priority and then by weight. Return the nodes left."""
    used = {team: sum(entry.size for entry in team.admitted) for team in teams}
    steps = {team: [step for entry in team.admitted for step in _step(entry)] for team in teams}
    heap: list[tuple[int, float, int, TeamState]] = []

    def enqueue(team: TeamState) -> None:
        if steps[team]:
            priority, _, rank, size, entry = steps[team][0]
            share = (used[team] + size - entry.size - team.quota) / team.weight
            heappush(heap, (priority, share, rank, team))

    for team in teams:
        heapify(steps[team])
        enqueue(team)
    while heap and room > 0:
        team = heappop(heap)[-1]
        *_, size, entry = heappop(steps[team])
        more = size - entry.size
        if more <= min(room, (team.ceiling if borrow else team.quota) - used[team]):
            entry.size, room = size, room - more
            used[team] += more
            for step in _step(entry):
                heappush(steps[team], step)
        enqueue(team)
    return room


def _reset(team: TeamState) -> None:
    for entry in team.admitted:
        entry.size = entry.base


def footprint(team: TeamState) -> int:
    """Return the team's minimum sizes plus the extra nodes that fit into the rest of its quota."""
    if team.base >= team.demand:
        return team.base
    _reset(team)
    return team.quota - _fill([team], team.quota - team.base, borrow=False)


def assign_sizes(cycle: CycleState) -> int:
    """Set every tenant's size, and return how many nodes could still be borrowed.

    Jobs within their team's quota grow first, and then those that borrow.
    """
    for entry in cycle.entries:
        entry.size = entry.base
    owners = [team for team in cycle.teams if team.base < team.quota]
    room = _fill(owners, cycle.capacity - cycle.base, borrow=False)
    reserved = sum(
        team.reserved(sum(entry.size for entry in team.admitted)) for team in cycle.teams
    )
    room = _fill(cycle.teams, min(room, cycle.nodes - reserved), borrow=True)
    return _keep_leftover_nodes(cycle, room)


def _keep_leftover_nodes(cycle: CycleState, room: int) -> int:
    """Let a job that a fault left between two sizes keep its leftover nodes, if they are free."""
    for entry in cycle.entries:
        leftover, team = entry.kept - entry.size, entry.team
        if not (entry.admitted and 0 < leftover <= room and entry.kept < entry.tenant.sizes[-1]):
            continue
        if sum(other.size for other in team.admitted) + leftover <= team.ceiling:
            entry.size, room = entry.kept, room - leftover
    return room
