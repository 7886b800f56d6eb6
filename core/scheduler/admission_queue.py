"""Orders the waiting tenants for admission."""

from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import groupby

from regrow.core.scheduler.cycle_state import CycleState, TeamState, TenantEntry
from regrow.core.scheduler.snapshot import ClusterSnapshot, QueueHead

# Backfill counts as usage, so fair share alone could keep a team's large job from the queue's head.
OVERDUE_SECONDS = 24 * 3600.0
# Nodes held now count as they would within an hour, so one team cannot take all that come free.
_LOOK_AHEAD = 0.1


class AdmissionQueue:
    """The waiting tenants of one cycle, by priority and then by fair share.

    At each priority, the first job that does not fit is the head until it starts. Others may
    overtake it as backfill, but it preempts those as soon as that makes it fit.
    """

    def __init__(self, cycle: CycleState, snapshot: ClusterSnapshot) -> None:
        self._ledger, self._now = cycle, snapshot.now
        self._unserved = dict(snapshot.memory.unserved_since)
        self._heads: dict[int, tuple[TenantEntry, set[str]]] = {}
        for head in snapshot.memory.heads:
            if (entry := cycle.by_name.get(head.tenant)) and not entry.running:
                self._heads[entry.priority] = (entry, cycle.by_name.keys() & head.overtaken_by)

    def waiting(self) -> Iterator[TenantEntry]:
        """Yield the tenants to try next. It is lazy, as each admission changes a team's share."""
        entries = [entry for entry in self._ledger.entries if not entry.admitted]
        for priority, group in groupby(entries, key=lambda entry: entry.priority):
            first = self._heads[priority][0] if priority in self._heads else None
            if first and not first.admitted:
                yield first
            peers = [entry for entry in group if entry is not first]
            # These were evicted in this cycle. If they fit after all, they keep running.
            yield from (entry for entry in peers if entry.running)
            yield from self._by_share([entry for entry in peers if not entry.running])

    def _by_share(self, entries: list[TenantEntry]) -> Iterator[TenantEntry]:
        queues: dict[TeamState, deque[TenantEntry]] = {}
        for entry in entries:
            queues.setdefault(entry.team, deque()).append(entry)
        fronts: list[tuple[tuple[bool, float, float, int], TenantEntry]] = []
        for queue in queues.values():
            heappush(fronts, (self._sort_key(queue[0]), queue.popleft()))
        while fronts:
            entry = heappop(fronts)[1]
            yield entry
            if queue := queues[entry.team]:
                heappush(fronts, (self._sort_key(queue[0]), queue.popleft()))

    def _sort_key(self, entry: TenantEntry) -> tuple[bool, float, float, int]:
        team = entry.team
        since = self._unserved.get(team.name or "", self._now)
        share = (team.usage + _LOOK_AHEAD * max(0, team.base - team.quota)) / team.weight
        borrows = team.base + entry.min_nodes > team.quota
        return borrows, min(since, self._now - OVERDUE_SECONDS), share, entry.rank

    def overtaken_by(self, entry: TenantEntry) -> set[str]:
        """Return the jobs that started ahead of this tenant while it was the head."""
        first, overtakers = self._heads.get(entry.priority, (None, set()))
        return overtakers if first is entry else set()

    def note_admitted(self, entry: TenantEntry) -> None:
        """Record an admission that overtakes the head of its priority."""
        first, overtakers = self._heads.get(entry.priority, (None, set()))
        if first and not first.admitted and not entry.running:
            overtakers.add(entry.tenant.name)

    def note_blocked(self, entry: TenantEntry) -> None:
        """Make a job that does not fit the head of its priority, unless there is one."""
        first = self._heads[entry.priority][0] if entry.priority in self._heads else None
        if (first and not first.admitted) or entry.tenant.claim:
            return
        # The head may preempt other teams' jobs, which is no use to one at its own team's limit.
        if _fits_team_limit(entry, self._ledger.nodes):
            self._heads[entry.priority] = (entry, set())
            self._unserved[entry.team.name or ""] = self._now

    def heads(self) -> tuple[QueueHead, ...]:
        """Return the heads that still wait, for the next cycle."""
        return tuple(
            QueueHead(first.tenant.name, tuple(sorted(overtakers)))
            for _, (first, overtakers) in sorted(self._heads.items())
            if not first.admitted
        )

    def unserved_since(self) -> dict[str, float]:
        """Return when each team with waiting jobs began to wait or last had the head."""
        teams = sorted(
            {entry.team.name or "" for entry in self._ledger.entries if not entry.admitted}
        )
        return {team: self._unserved.get(team, self._now) for team in teams}


def _fits_team_limit(entry: TenantEntry, nodes: int) -> bool:
    team = entry.team
    if team.ceiling >= nodes or team.base + entry.min_nodes <= team.ceiling:
        return True
    ahead = sum([other.base for other in team.admitted if other.rank < entry.rank])
    return ahead + entry.min_nodes <= team.ceiling
