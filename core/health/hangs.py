"""Detects a rank that hangs, and decides whether its node or the job is to blame."""

import math
from collections.abc import Sequence

from regrow.core.common.units import count, format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.vitals import RankVitals

_LEAST_SECONDS = 10.0
_TIMEOUT_STEPS = 10
# A stalled GPU is no pause of the script's, and the link probes take more time after it.
_GPU_TIMEOUT_STEPS = 2
_WINDOW_SECONDS = 3600.0
_FRESH_SECONDS = 1.0  # until then, a report may still be of the last generation
# The multiple of the timeout for a rank that may be working, is in its own code or blocks nobody.
LONG_TIMEOUT_FACTOR = 30
_GROWTH = 6


def _timeout(
    state: JobState, spec: JobSpec, ranks: Sequence[RankVitals], step_seconds: float, steps: int
) -> float:
    """An unprotected script is timed by its collectives, unless its steps are quicker."""
    step = step_seconds
    if not state.adapter.reports_steps:  # its pauses are among those gaps
        step = min(max(one.gap for one in ranks), step_seconds or math.inf)
    return spec.health.hang_timeout or max(_LEAST_SECONDS, steps * step)


def judge(
    state: JobState, spec: JobSpec, ranks: Sequence[RankVitals], step_seconds: float
) -> ev.Event | None:
    """Return a hang, if there is one, from the latest vitals of the unfinished ranks."""
    if not (ranks and state.running) or state.generation.signs:
        return None
    if state.closing and not (state.adapter.keeps_state and any(one.waiting for one in ranks)):
        return None
    if stopped := [one for one in ranks if one.stopped > spec.recovery.heartbeat_timeout]:
        how = f"has been stopped by a signal for {format_seconds(stopped[0].stopped)}"
        return _hang(state, stopped, how, place="")
    if not all(one.watchdog and not one.stopped for one in ranks):
        return None
    limit = _timeout(state, spec, ranks, step_seconds, _GPU_TIMEOUT_STEPS)
    if found := _judge_gpus(state, ranks, limit):
        return found
    limit = _timeout(state, spec, ranks, step_seconds, _TIMEOUT_STEPS)
    if late := [one for one in ranks if not one.waiting]:
        return _judge_late(state, spec, late, len(ranks) - len(late), limit)
    if (seconds := min(one.unmoved for one in ranks)) > LONG_TIMEOUT_FACTOR * limit:
        how = f"has waited in a collective for {format_seconds(seconds)}, like every other rank"
        return _hang_of_all(state, ranks, how, gpu=state.membership.gpus_per_node > 0)
    return None


def _judge_gpus(
    state: JobState, ranks: Sequence[RankVitals], limit: float
) -> ev.WorkerFailed | None:
    """The Python stack says nothing about a GPU, so these hangs have no location in the script."""
    if failed := [one for one in ranks if one.gpu == "failed" and one.stalled > _FRESH_SECONDS]:
        return _hang_of_all(
            state, failed, "was told by NCCL that a connection has failed", gpu=True
        )
    if late := [one for one in ranks if not one.waiting]:
        seconds = min(one.idle for one in late)
        if seconds <= limit or any(one.gpu != "stalled" for one in late):
            return None
        how = f"has a GPU that has made no progress for {format_seconds(seconds)}"
        found = _hang(state, late, how, place="").model_copy(update={"gpu": True})
        # torch's record can be out of date. An abort shows which of several GPUs do hang.
        return found if is_on_one_node(state, found) else _hang_of_all(state, late, how, gpu=True)
    started = [one for one in ranks if one.gpu == "in_collective"]
    # Any other rank may be at work inside torch, say starting a communicator or unpickling.
    finished = [
        one for one in ranks if one.gpu == "finished" and one.watchdog and one.watchdog.looping
    ]
    seconds = min(one.unmoved for one in ranks)
    if started and len(started) + len(finished) == len(ranks) and seconds > limit:
        how = f"has waited for NCCL for {format_seconds(seconds)}, and every other rank waits too"
        return _hang_of_all(state, started, how, gpu=True)
    return None


def _judge_late(
    state: JobState, spec: JobSpec, late: list[RankVitals], waiting: int, limit: float
) -> ev.Event | None:
    """A rank that sleeps may be polling for one that works, so all must be over the limit."""
    first = late[0].watchdog
    assert first
    idle, unmoved = min(one.idle for one in late), min(one.unmoved for one in late)
    in_training = min(one.idle_in_training for one in late) > limit
    # The script's own code may wait for an upload, unless the job file says how long a rank may.
    overdue = in_training or (idle > limit and bool(spec.health.hang_timeout))
    alike = [one for one in state.health.hangs if first.place and one.place == first.place]
    finished = len(state.generation.finished)
    if all(one.watchdog and one.watchdog.exiting for one in late):
        hung = idle > limit
    elif waiting:
        hung = unmoved > LONG_TIMEOUT_FACTOR * limit or (overdue and bool(first.looping or alike))
    elif state.adapter.reports_steps and first.looping:
        hung = unmoved > LONG_TIMEOUT_FACTOR * limit
    elif finished and first.looping and in_training:
        hung = True
    else:
        hung = bool(state.adapter.reports_steps or finished) and idle > LONG_TIMEOUT_FACTOR * limit
    if not hung:
        return None
    how = f"has been idle for {format_seconds(idle)}"
    if idle <= limit:
        how = f"has shown no sign of work but CPU use or a little I/O for {format_seconds(unmoved)}"
    how += f", while {count(waiting, 'rank')} waited for it in a collective" if waiting else ""
    how += f", after {count(finished, 'rank')} had finished" if finished and not waiting else ""
    found = _hang(state, late, how, first.place)
    if not alike or earlier_hang(state, found):
        return found
    had_long = idle > limit and not overdue
    longer = LONG_TIMEOUT_FACTOR * limit * _GROWTH ** (len(alike) - 1 + had_long)
    if first.place not in state.health.known_pauses:
        return ev.TimeoutLengthened(
            place=first.place,
            seconds=longer,
            reason=f"rank {found.rank} on {found.node} pauses where rank {alike[0].rank} on "
            f"{alike[0].node} did, so the pause is the job's own: at {first.place} it may last "
            f"{format_seconds(longer)}. Declare it with `regrow.long_section()`",
        )
    return found if unmoved > longer else None


def _hang(state: JobState, ranks: Sequence[RankVitals], how: str, place: str) -> ev.WorkerFailed:
    first, others = ranks[0], len(ranks) - 1
    more = f", as {'has' if others == 1 else 'have'} {count(others, 'other rank')}"
    return ev.WorkerFailed(
        generation=state.generation.number,
        node=state.node_of(first.rank),
        rank=first.rank,
        how="hang",
        error=how + (more if others and place else ""),
        traceback=first.watchdog.stack if first.watchdog else "",
        ranks=[one.rank for one in ranks],
        silent_seconds=first.stopped or first.idle,
        place=place,
    )


def _hang_of_all(
    state: JobState, ranks: Sequence[RankVitals], how: str, *, gpu: bool
) -> ev.WorkerFailed:
    """Report a hang that names no rank as its cause."""
    return _hang(state, ranks, how, place="").model_copy(update={"ranks": [], "gpu": gpu})


def is_in_nccl(hang: ev.WorkerFailed) -> bool:
    """Whether every rank is stuck in NCCL, and none is known to be the cause."""
    return hang.gpu and not hang.ranks


def is_on_one_node(state: JobState, hang: ev.WorkerFailed) -> bool:
    """Whether all ranks that hang are on the same node."""
    return len({state.node_of(rank) for rank in hang.ranks}) == 1


def is_caused_by_job(state: JobState, hang: ev.WorkerFailed) -> bool:
    """Whether the job is to blame: its ranks wait for each other, or it has hung there before."""
    again = hang.place and any(one.place == hang.place for one in state.health.hangs)
    return bool(again or not hang.ranks) or _hangs_any_gpu(state, hang)


def _hangs_any_gpu(state: JobState, hang: ev.WorkerFailed) -> bool:
    """Whether another node's GPU has hung since the last new step or, with no steps, lately."""
    seen = state.adapter.reports_steps and state.incidents.current
    since = seen.began if seen else hang.time - _WINDOW_SECONDS
    earlier = (one for one in state.health.hangs if one.gpu and one.ranks and one.time >= since)
    return hang.gpu and any(one.node != hang.node for one in earlier)


def earlier_hang(state: JobState, hang: ev.WorkerFailed) -> str | None:
    """Say when the node has hung before in a way that the script cannot explain, if it has."""
    elsewhere = {one.place for one in state.health.hangs if one.node != hang.node} - {""}
    elsewhere |= state.health.known_pauses
    if not is_on_one_node(state, hang) or hang.place in elsewhere or _hangs_any_gpu(state, hang):
        return None
    node = state.nodes[hang.node]
    for one in state.health.hangs:
        # A script may pause on one rank, or on any rank of its only node.
        moved = one.rank != hang.rank and len(state.members) > 1
        conclusive = one.place not in elsewhere and (moved or not (one.place and hang.place))
        if one.node == hang.node and len(one.ranks) <= len(state.ranks_of(node.id)) and conclusive:
            return f"in generation {one.generation}"
    past = node.history.hangs if node.history else []
    return "in an earlier job" if any(not one or one != hang.place for one in past) else None


def to_kill(state: JobState) -> list[int]:
    """Return the ranks that hang. Those that only wait leave the function with their state."""
    failures = (one for one in state.generation.signs if isinstance(one, ev.WorkerFailed))
    return [rank for one in failures if one.how == "hang" for rank in one.ranks]
