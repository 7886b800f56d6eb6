"""One scheduling cycle: from a snapshot of a shared cluster to a plan with reasons."""

from regrow.core.common.units import count
from regrow.core.scheduler import actions, elastic_growth, queue_report
from regrow.core.scheduler.admission_queue import AdmissionQueue
from regrow.core.scheduler.cycle_state import BY_EVICTION, CycleState, TeamState
from regrow.core.scheduler.preemption import TentativeTotals, admit_or_preempt, fewest_victims
from regrow.core.scheduler.snapshot import ClusterSnapshot, SchedulerMemory, SchedulingPlan

# An eviction can free more than was needed, so admission is repeated until nothing changes.
_MAX_ROUNDS = 16


def plan(snapshot: ClusterSnapshot) -> SchedulingPlan:
    """Decide every tenant's size, and return the moves that lead there from the snapshot."""
    cycle = CycleState(snapshot)
    queue = AdmissionQueue(cycle, snapshot)
    _admit_running(cycle)
    _enforce_limits(cycle)
    _replace_lost_nodes(cycle)
    _keep_promises(cycle, snapshot.memory)
    for _ in range(_MAX_ROUNDS):
        changes = cycle.changes
        _cover_quotas(cycle)
        _admit(cycle, queue)
        if cycle.changes == changes:
            break
    room = elastic_growth.assign_sizes(cycle)
    due = actions.due_times(cycle, snapshot)
    granted = actions.count_grants(cycle, snapshot, due)
    promised = {entry.tenant.name: time for entry, time in due.items() if entry not in granted}
    return SchedulingPlan(
        grants=actions.grants(granted, snapshot),
        revocations=actions.revocations(cycle, snapshot.now),
        suspensions=actions.suspensions(cycle, snapshot.now),
        waits=queue_report.waits(cycle, granted, room),
        teams=queue_report.teams(cycle, granted),
        memory=SchedulerMemory(promised, queue.heads(), queue.unserved_since()),
    )


def _admit_running(cycle: CycleState) -> None:
    for entry in cycle.entries:
        if entry.running:
            cycle.admit(entry)


def _enforce_limits(cycle: CycleState) -> None:
    """Evict jobs of teams above their limits, which only a changed cluster file can cause."""
    for team in cycle.teams:
        if team.base <= team.ceiling:
            continue
        why = f"the jobs of {team.label} need {team.base} nodes, and its limit is {team.ceiling}"
        for entry in sorted(team.admitted, key=BY_EVICTION):
            if team.base > team.ceiling and not entry.tenant.claim:
                cycle.evict(entry, why)


def _replace_lost_nodes(cycle: CycleState) -> None:
    """Put tenants below their minimum first in line, whether or not others can be preempted."""
    if cycle.base <= cycle.capacity:
        return
    short = [entry for entry in cycle.entries if entry.admitted and entry.kept < entry.min_nodes]
    for entry in short:
        cycle.set_base(entry, entry.kept)
    for entry in short:
        if entry.admitted and not admit_or_preempt(cycle, entry):
            cycle.admit(entry)


def _keep_promises(cycle: CycleState, memory: SchedulerMemory) -> None:
    """Admit the tenants for which nodes were freed, unless a fault has taken those nodes."""
    for name in sorted(memory.promised, key=lambda name: (memory.promised[name], name)):
        entry = cycle.by_name.get(name)
        if entry and not entry.running:
            room = min(cycle.capacity - cycle.base, entry.team.ceiling - entry.team.base)
            if entry.min_nodes <= room:
                cycle.admit(entry)


def _cover_quotas(cycle: CycleState) -> None:
    """Evict borrowers from nodes that owners grow into or do not lend.

    This uses the cluster's full size, so that a node under repair suspends no job for these.
    """
    for team in cycle.teams:
        cycle.set_footprint(team, elastic_growth.footprint(team))
    if (over := cycle.reserved - cycle.nodes) <= 0:
        return
    totals, borrowers = TentativeTotals(cycle), list(cycle.borrowers())
    victims = fewest_victims(totals, lambda: totals.reserved - cycle.nodes, borrowers)
    for entry in borrowers if victims is None else victims:
        cycle.evict(
            entry,
            f"the lenders want {count(over, 'node')} of their quotas back, and {entry.team.label} "
            f"borrows beyond its {entry.team.quota}",
        )


def _admit(cycle: CycleState, queue: AdmissionQueue) -> None:
    """Admit each waiting tenant whose whole minimum fits. One that does not blocks no other."""
    refused: dict[TeamState, tuple[int, int, int]] = {}
    for entry in queue.waiting():
        changes, rank, min_nodes = refused.get(entry.team, (-1, 0, 0))
        overtaken_by = queue.overtaken_by(entry)
        # A teammate that ranks higher and needs no more was just refused.
        hopeless = changes == cycle.changes and entry.rank > rank and entry.min_nodes >= min_nodes
        if hopeless and not overtaken_by:
            queue.note_blocked(entry)
        elif admit_or_preempt(cycle, entry, overtaken_by):
            queue.note_admitted(entry)
        else:
            queue.note_blocked(entry)
            if not entry.tenant.claim:
                refused[entry.team] = (cycle.changes, entry.rank, entry.min_nodes)
