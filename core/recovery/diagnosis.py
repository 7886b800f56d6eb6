"""Finds a fault's cause from its signs. Victims report too, often before the culprit does."""

from collections.abc import Sequence

from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.core.health import hangs, numerics
from regrow.core.job import events as ev
from regrow.core.job.fault_signs import describe, is_victim
from regrow.core.job.state import FaultSign, JobState
from regrow.core.recovery import node_pool

# An error that looks like the script's own waits this long for news of a lost node.
SETTLE_SECONDS = 0.25
_MAX_QUICK_KILLS = 25
_ENOUGH_SIGNS = 8
_CAUSES: dict[str, ev.Cause] = {"oom": "out_of_memory", "log_rule": "log_rule", "hang": "hang"}
_EVICTION_CAUSES: dict[str | None, ev.Cause] = {
    "hang": "hang",
    "nonfinite": "nonfinite",
    "corruption": "corruption",
    "partition": "node_isolated",
}


def likeliest(signs: Sequence[FaultSign]) -> FaultSign:
    """Return the sign that most likely shows the cause: the first of the strongest kind."""

    def precedence(sign: FaultSign) -> int:
        if isinstance(sign, ev.NodeLost):
            return 0
        if hangs.is_in_nccl(sign):  # before errors, which the garbage of its abort can cause
            return 3
        if sign.how in ("hang", "nonfinite", "corruption"):
            return 1
        return 2 if sign.how == "signal" else 5 if is_victim(sign) else 4

    return min(signs, key=precedence)


def is_worth_recording(signs: Sequence[FaultSign], sign: FaultSign) -> bool:
    """Whether a sign belongs in the journal. Of a thousand reports of a fault, a few do."""
    if likeliest([*signs, sign]) is sign:
        return True
    return len(signs) < _ENOUGH_SIGNS and not is_victim(sign)


def awaits_link_probes(state: JobState) -> bool:
    """Whether the links must be probed first, because all that is known is that NCCL hung or
    failed.
    """
    generation = state.generation
    if state.phase != "detecting" or state.closing or state.world_size == 1:
        return False
    sign = likeliest(generation.signs)
    if isinstance(sign, ev.NodeLost) or generation.links_probed or generation.returned:
        return False
    # The first victim to report may be one that waited for gloo.
    over_nccl = state.membership.gpus_per_node > 0 or "NCCL" in sign.error
    return hangs.is_in_nccl(sign) or (is_victim(sign) and over_nccl)


def diagnose(state: JobState, spec: JobSpec, now: float) -> ev.Diagnosed | ev.NodeLost | None:
    """Return the diagnosis, or None while it is too early to say.

    A node that is found faulty gets its `NodeLost` first.
    """
    if awaits_link_probes(state):
        return None
    sign = likeliest(state.generation.signs)
    if isinstance(sign, ev.NodeLost) and sign.how in ("faulty", "isolated"):
        reboot = node_pool.repair_for(spec, state.nodes[sign.node]) == "reboot" and spec.remote
        return ev.Diagnosed(
            cause=_EVICTION_CAUSES.get(sign.cause, "hardware"),
            action="reboot" if reboot else "replace",
            node=sign.node,
            reason=describe(sign),
            evidence="\n".join(filter(None, [_signals(state), _stack(state)])),
        )
    if isinstance(sign, ev.NodeLost):
        cause: ev.Cause = "node_silent" if sign.how == "silent" else "node_lost"
        return ev.Diagnosed(cause=cause, action="replace", node=sign.node, reason=describe(sign))
    if sign.how in ("nonfinite", "corruption"):
        return numerics.diagnose(state, spec, sign)
    if sign.how == "diverged":
        return ev.Diagnosed(cause="nonfinite", action="fail", reason=sign.error)
    if sign.how == "hang":
        return _diagnose_hang(state, spec, sign)
    if sign.how == "signal":
        return _diagnose_kill(state, sign)
    if sign.how in ("bad_input", "state_lost"):
        cause = "bad_input" if sign.how == "bad_input" else "state_lost"
        return ev.Diagnosed(cause=cause, action="fail", reason=sign.error)
    # With only victims to go on, the culprit may be a node whose heartbeats have yet to run out.
    wait_seconds = spec.recovery.heartbeat_timeout + 1 if is_victim(sign) else SETTLE_SECONDS
    if now < state.generation.signs[0].time + wait_seconds:
        return None
    return _blame_the_job(state, spec, sign)


def _diagnose_kill(state: JobState, sign: ev.WorkerFailed) -> ev.Diagnosed:
    """Restart a killed worker. That is not counted as a restart, so it needs a limit of its own."""
    kills = state.incidents.quick_kills
    endless = kills >= _MAX_QUICK_KILLS
    again = f"; giving up, as that has followed each of the last {kills} starts at once"
    return ev.Diagnosed(
        cause="worker_killed",
        action="fail" if endless else "restart",
        node=sign.node,
        rank=sign.rank,
        reason=describe(sign) + again * endless,
    )


def _diagnose_hang(
    state: JobState, spec: JobSpec, sign: ev.WorkerFailed
) -> ev.Diagnosed | ev.NodeLost:
    if when := hangs.earlier_hang(state, sign):
        reason = f"hangs again, as it did {when}: rank {sign.rank} {sign.error}"
        return ev.NodeLost(
            node=sign.node, how="faulty", cause="hang", repair="reboot", reason=reason
        )
    if hangs.is_caused_by_job(state, sign):
        return _blame_the_job(state, spec, sign)
    return ev.Diagnosed(
        cause="hang",
        action="restart",
        node=sign.node if hangs.is_on_one_node(state, sign) else None,
        rank=sign.rank,
        reason=describe(sign),
        evidence=sign.traceback,
    )


def _stack(state: JobState) -> str:
    failures = (one for one in state.generation.signs if isinstance(one, ev.WorkerFailed))
    return next((one.traceback for one in failures if one.how == "hang"), "")


def _blame_the_job(state: JobState, spec: JobSpec, sign: ev.WorkerFailed) -> ev.Diagnosed:
    limit = spec.recovery.max_restarts
    cause = _CAUSES.get(sign.how, "script_error")
    final = [one for one in state.generation.signals if one.action == "fail" and one.sure]
    what, why_fatal, evidence = describe(sign), None, sign.traceback
    if sign.how == "import_error":
        why_fatal = "a retry cannot cure an import or syntax error"
    elif final:
        why_fatal = f"{final[0].cause} fails the job (health.signals)"
    elif is_victim(sign) and state.generation.returned:
        what = f"rank {min(state.generation.returned)} returned while rank {sign.rank} needed it"
        why_fatal = "all ranks must leave the loop at one step, and make the same collective calls"
        evidence = ""  # the waiting rank's traceback points nowhere
    elif is_victim(sign):
        cause, what = "connection_error", f"{what}, and no node or worker failed"
    if not why_fatal and state.incidents.restarts >= limit:
        why_fatal = f"giving up after {count(limit, 'restart')} (recovery.max_restarts)"
    return ev.Diagnosed(
        cause=cause,
        action="fail" if why_fatal else "restart",
        rank=sign.rank,
        counted=True,
        crash_step=None if is_victim(sign) else sign.step,
        reason=f"{what}; {why_fatal or f'restart {state.incidents.restarts + 1} of {limit}'}",
        evidence="\n".join(filter(None, [_signals(state), evidence])),
    )


def _signals(state: JobState) -> str:
    return "\n".join(
        f"{one.node}: {one.evidence}" for one in state.generation.signals[-_ENOUGH_SIGNS:]
    )
