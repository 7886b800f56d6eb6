"""Decides whether a hardware signal evicts its node, given the signals before it."""

from regrow.core.config.signal_table import ONLY_HARDWARE
from regrow.core.health import provider_status
from regrow.core.job import events as ev
from regrow.core.job.state import JobState

# An error that an application can cause is blamed on the GPU after this many generations.
REPEATS = 3
# At most this many nodes are evicted for one cause with no new step. Then the job is to blame.
MAX_EVICTED = 2
_WINDOW_SECONDS = 3600.0


def judge(state: JobState, seen: ev.SignalSeen) -> ev.Event | None:
    """Return what follows from a signal that the state already includes."""
    if seen.action in ("ignore", "fail") or not _is_present(state, seen.node):
        return None
    if seen.action == "restart":
        times = _times_on_its_gpu(state, seen)
        return _evict(state, seen, f" on one GPU in {times} generations") if times else None
    if seen.sure:
        return _evict(state, seen)
    if _is_spreading(state, seen):
        return None
    finding = provider_status.NodeFinding(
        seen.node, seen.action, f"reports {seen.cause}: {seen.evidence}"
    )
    return provider_status.event_for_finding(state, finding, seen.time)


def after_crash(state: JobState, node: str) -> ev.Event | None:
    """Evict a node that was waiting to be replaced, now that its worker has failed."""
    if not (_is_present(state, node) and state.nodes[node].warning):
        return None
    severe = (one for one in reversed(state.health.signals) if one.action in ("reboot", "replace"))
    since = state.nodes[node].rebooted or 0
    seen = next((one for one in severe if one.node == node and one.time > since), None)
    return seen and _evict(state, seen, ", and its worker has failed")


def _is_present(state: JobState, node: str) -> bool:
    return not state.closing and state.nodes[node].status in ("joined", "admitted")


def _times_on_its_gpu(state: JobState, seen: ev.SignalSeen) -> int:
    """Count the repeats, or return 0 if they are too few or other GPUs had the error too."""
    alike = [one for one in state.health.signals if one.cause == seen.cause]
    latest = sorted({one.generation for one in alike})[-REPEATS:]
    gpus = {(one.node, one.device) for one in alike if one.generation in latest}
    gone = {one.node for one in _evicted(state, seen)}
    alone = seen.device and len(gpus) == 1 and not gone - {seen.node}
    return REPEATS if alone and len(latest) == REPEATS else 0


def _evicted(state: JobState, seen: ev.SignalSeen) -> list[ev.NodeLost]:
    if seen.cause in ONLY_HARDWARE and not (
        state.adapter.reports_steps or state.progress.sees_steps
    ):
        return []  # it shows no steps, and may have made many
    return [one for one in state.health.evicted if one.cause == seen.cause]


def _is_spreading(state: JobState, seen: ev.SignalSeen) -> bool:
    """Whether many nodes report it, as with a bad driver that new nodes would share."""
    recent = (one for one in state.health.signals if one.time > seen.time - _WINDOW_SECONDS)
    return len({one.node for one in recent if one.cause == seen.cause}) > MAX_EVICTED


def _evict(state: JobState, seen: ev.SignalSeen, how: str = "") -> ev.Event:
    if len(others := {one.node for one in _evicted(state, seen)} - {seen.node}) >= MAX_EVICTED:
        return ev.Notice(
            reason=f"{seen.node} stays: {' and '.join(sorted(others))} were given up for "
            f"{seen.cause} with no new step since, so the job is the likelier cause"
        )
    return ev.NodeLost(
        node=seen.node,
        how="faulty",
        reason=f"reports {seen.cause}{how}: {seen.evidence}",
        cause=seen.cause,
        repair="replace" if seen.action == "replace" else "reboot",
    )
