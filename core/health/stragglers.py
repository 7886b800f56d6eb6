"""Finds the rank that slows the job down, and whether the slowness follows its node."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from regrow.core.common.units import format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.vitals import StepTiming

# A pace is measured over this many windows, each of at least one step and one second.
WINDOWS = 15
WINDOW_SECONDS = 1.0
# A swap must save at least this share of a step.
_WORTHWHILE = 0.15


class TimingWindow(NamedTuple):
    """A rank's mean times over a window of steps."""

    batches: float
    batch_seconds: float  # for all of them
    other_seconds: float


class _Slow(NamedTuple):
    rank: int
    ratio: float
    seconds: float


def timing_of(windows: Sequence[TimingWindow]) -> StepTiming:
    """Summarize a rank's windows."""
    totals = sorted(one.batch_seconds + one.other_seconds for one in windows)
    each = [one.batch_seconds / one.batches for one in windows if one.batches]
    return StepTiming(
        batches=max(one.batches for one in windows),
        batch_seconds=median(each or [0.0]),
        other_seconds=median(one.other_seconds for one in windows),
        best_seconds=totals[len(totals) // 5],
    )


def judge(
    state: JobState, spec: JobSpec, paces: Mapping[int, StepTiming], step_seconds: float
) -> ev.Event | None:
    """Suspect a slow node, or follow up on the current suspect."""
    limit, suspected = spec.health.straggler_ratio, state.health.straggler
    steady = state.phase == "training" and not (
        state.incidents.current or state.elasticity.resize or state.closing
    )
    if not (limit and steady and len(paces) == state.world_size):
        return None
    slow = _slowest(state, paces, step_seconds)
    if suspected:
        # Halfway to the limit, so that a node near it is not suspected and cleared by turns.
        return _follow_up(state, suspected, slow if slow and slow.ratio > (1 + limit) / 2 else None)
    if not slow or slow.ratio < limit * state.health.slow_ranks.get(slow.rank, 1.0):
        return None
    node = state.node_of(slow.rank)
    outcome = (
        "a spare takes its place" if state.usable_nodes() else "it stays until there is a spare"
    )
    suspected = ev.Suspected(
        node=node, rank=slow.rank, reason=f"{_describe(state, slow)}; {outcome}"
    )
    return None if state.nodes[node].warning else suspected


def _slowest(state: JobState, paces: Mapping[int, StepTiming], step_seconds: float) -> _Slow | None:
    """Compare a rank's best time with the others' median, so that a change in all blames none."""
    rank = max(paces, key=lambda one: paces[one].best_seconds)
    own = state.ranks_of(state.node_of(rank))
    pace, others = paces[rank], [paces[one] for one in paces if one not in own]
    batches = [one.batch_seconds for one in others if one.batches]
    if not batches:
        return None
    expected = pace.batches * median(batches) + median(one.other_seconds for one in others)
    if pace.best_seconds - expected < _WORTHWHILE * step_seconds or not expected:
        return None
    return _Slow(rank, pace.best_seconds / expected, pace.best_seconds)


def _follow_up(state: JobState, suspected: ev.Suspected, slow: _Slow | None) -> ev.Event | None:
    node, rank = suspected.node, suspected.rank
    still = slow is not None and state.node_of(slow.rank) == node
    if node in state.members:
        if not (slow and still):
            return ev.Cleared(cause="straggler", reason=f"{node} is no longer slow")
        reason = f"is slow with rank {slow.rank} too, as it was with rank {rank}"
        moved = rank not in state.ranks_of(node)
        return ev.NodeWarned(node=node, repair="reboot", reason=reason) if moved else None
    if slow and slow.rank == rank:
        reason = f"{_describe(state, slow)}, as on {node}: the job gives that rank more to do"
        return ev.Cleared(cause="straggler", slowness=slow.ratio, reason=reason)
    if rank >= state.world_size:
        return ev.Cleared(cause="straggler", reason=f"the job has no rank {rank} any more")
    reason = f"was slow with rank {rank}, which keeps pace on {state.node_of(rank)}"
    return ev.NodeLost(node=node, how="faulty", cause="straggler", repair="reboot", reason=reason)


def _describe(state: JobState, slow: _Slow) -> str:
    return (
        f"rank {slow.rank} on {state.node_of(slow.rank)} works {format_seconds(slow.seconds)} on a "
        f"step, {slow.ratio:.1f} times what other ranks need for as many micro-batches"
    )
