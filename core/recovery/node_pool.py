"""Decides which nodes to request, warm, declare lost, repair and release."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from regrow.core.common.units import format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.health import admission
from regrow.core.job import events as ev
from regrow.core.job.state import JobState, Node
from regrow.core.recovery import pausing, scaling

MAX_BACKOFF_SECONDS = 60.0
BLACKOUT_TIMEOUTS = 20
# A silent node is kept until its silence has lasted this long,
KEEP_SECONDS = 30.0
# or for this long after its loss, if the job cannot train without another.
WAIT_SECONDS = 10.0
_MAX_STALLS, _STALLS_SECONDS = 3, 3600.0
_MANY_NODES = 3
_MIN_REPAIRS, _NODES_PER_REPAIR = 2, 8


class RemovalReason(NamedTuple):
    """Why a node is out, and whether that proves a hardware fault. A lost connection does not."""

    reason: str  # follows the node's name in a sentence
    proven: bool


def requests(state: JobState, spec: JobSpec, now: float) -> list[ev.NodeRequested]:
    """Return a request for each node that the job lacks, spares included."""
    nearly_done = state.running and state.generation.dismissed
    if state.closing or nearly_done or _backing_off(state, now):
        return []
    have = _serving(state, spec)
    # Refilling the spares would compete with a recovery for the controller, so it waits.
    needed, goal = scaling.next_size(state, spec), scaling.target_size(state, spec)
    reasons = ["the job needs a node"] * needed
    reasons += ["a tiebreaker is needed"] * state.generation.needs_tiebreaker
    if state.is_steady:
        more = 0 if scaling.is_growth_suspended(state, spec, now) else goal - needed
        reasons += ["the job can grow"] * more + ["a spare is wanted"] * spec.spares
    return [
        ev.NodeRequested(node=f"node-{number}", reason=reason)
        for number, reason in enumerate(reasons[have:], start=state.membership.nodes_requested + 1)
    ]


def to_withdraw(state: JobState, spec: JobSpec) -> ev.NodeRetired | None:
    """Withdraw a request that the provider has not met and an elastic job no longer needs."""
    delayed = [node for node in state.nodes_with("requested") if node.delay]
    have = _serving(state, spec)
    if (
        spec.elastic
        and delayed
        and have > _capacity(state, spec) + state.generation.needs_tiebreaker
    ):
        return ev.NodeRetired(node=delayed[-1].id, reason="is no longer needed")
    return None


def to_retire(state: JobState, spec: JobSpec) -> ev.NodeRetired | None:
    """Retire a node without ranks that is under a warning, or that the job no longer needs."""
    if state.closing:
        return None
    present = state.nodes_with("joined", "admitted")
    members = set(state.members)
    idle = [node for node in present if node.id not in members]
    idle = [node for node in idle if not state.is_needed_as_donor(node.id)]
    for node in idle:
        if node.warning:
            return ev.NodeRetired(node=node.id, reason=node.warning.reason)
    # A tiebreaker's machine costs money, so one node goes when the suspect is cleared.
    trims_surplus = spec.elastic or (spec.remote and state.health.tiebreaker_requested)
    needed = (
        _capacity(state, spec) + (state.quarantined is not None) + state.generation.needs_tiebreaker
    )
    idle = [node for node in idle if node.id != state.quarantined]
    if trims_surplus and idle and sum(not one.warning for one in present) > needed:
        # A node that has come back from a stall stays, and its replacement goes.
        coldest = min(reversed(idle), key=lambda node: (bool(node.stalls), node.warmth == "loaded"))
        return ev.NodeRetired(node=coldest.id, reason="is no longer needed")
    return None


def _capacity(state: JobState, spec: JobSpec) -> int:
    return max(scaling.target_size(state, spec), len(state.members)) + spec.spares


def can_start_without_the_rest(state: JobState, spec: JobSpec) -> bool:
    """Whether a new job has enough nodes to start, and the provider has no more to give."""
    present = len(state.nodes_with("joined", "admitted"))
    enough = not state.members and state.nodes_with("joined") and scaling.fit(state, spec, present)
    return bool(enough) and all(node.delay for node in state.nodes_with("requested"))


def _serving(state: JobState, spec: JobSpec) -> int:
    """Count the nodes that the job has or will have.

    A silent node that is kept counts, unless another spare costs nothing and takes no GPU from it.
    """
    is_free = spec.provider.traits.local and not (spec.pooled or state.membership.gpus_per_node)
    refills = is_free and spec.spares > 0
    return sum(
        (node.id in state.members or not refills) if node.kept else _will_serve(spec, node)
        for node in state.nodes.values()
        if node.id != state.quarantined
    )


def _will_serve(spec: JobSpec, node: Node) -> bool:
    """A node that is to be replaced does not count, so its replacement starts while it works."""
    if node.status in ("lost", "retired") or (node.warning and node.status != "released"):
        return repair_for(spec, node) == "reboot"
    return node.status != "released"


def repair_for(spec: JobSpec, node: Node) -> ev.Repair:
    """What to do with a node's machine once it is out of the job. Each gets one reboot."""
    repair = _repair_in_this_job(spec, node)
    return "replace" if repair == "reboot" and node.history and node.history.reboots else repair


def rebooted(state: JobState, node: str, incarnation: str | None) -> ev.NodeRebooted | None:
    """Record a reboot, unless the node has reconnected since: it would be awaited in vain."""
    still_out = _is_out(state, node) and state.nodes[node].incarnation == incarnation
    return ev.NodeRebooted(node=node) if still_out else None


def released(state: JobState, node: str) -> ev.NodeReleased | None:
    """Record a release, unless the node has reconnected since: it will then be lost once more."""
    return ev.NodeReleased(node=node) if _is_out(state, node) else None


def _is_out(state: JobState, node: str) -> bool:
    return state.nodes[node].status in ("lost", "retired")


def _repair_in_this_job(spec: JobSpec, node: Node) -> ev.Repair:
    how = node.loss.how if node.loss else None
    if how == "failed_check":
        return admission.repair_after(node.checks[-1])
    if node.status == "retired":
        return node.warning.repair if node.warning else "release"
    if node.rebooted is not None:
        return "replace"
    if node.loss and node.loss.repair:
        return node.loss.repair
    if how == "never_joined":  # more often the job's set-up than the machine
        return "release"
    if node.warning and how != "gone":
        return node.warning.repair
    return "reboot" if how == "silent" and spec.provider.traits.reboots_silent_nodes else "replace"


def removal_reason(node: Node) -> RemovalReason | None:
    """Why the node is out of the job or under a warning, for its provider."""
    if node.loss and node.loss.how == "failed_check":
        unfit = admission.repair_after(node.checks[-1]) == "replace"
        return RemovalReason(node.loss.reason, proven=unfit)
    if node.loss and node.loss.how == "faulty":
        return RemovalReason(node.loss.reason, proven=True)
    if node.warning and node.warning.repair != "release":
        return RemovalReason(node.warning.reason, proven=True)
    return RemovalReason(node.loss.reason, proven=False) if node.loss else None


def max_repairs(spec: JobSpec) -> int:
    """How many machines a job may have repaired.

    A fault of the job's own may show on every machine, and the cluster has other users.
    """
    return max(_MIN_REPAIRS, scaling.sizes(spec)[-1] // _NODES_PER_REPAIR)


def _backing_off(state: JobState, now: float) -> bool:
    failures = state.membership.join_failures
    if len(failures) < 2:
        return False
    return now < failures[-1].time + min(2.0 ** min(len(failures) - 2, 10), MAX_BACKOFF_SECONDS)


def is_blackout(spec: JobSpec, silences: Mapping[str, float]) -> bool:
    """Whether so many nodes are silent at once that the controller's own network is the suspect."""
    timeout = spec.recovery.heartbeat_timeout
    quiet = [seconds for seconds in silences.values() if seconds > timeout / 2]
    if len(quiet) == len(silences) > 1:  # they may train on for as long as they do on their own
        return min(quiet) < spec.recovery.orphan_timeout
    many = len(quiet) >= _MANY_NODES and 2 * len(quiet) > len(silences)
    alone = spec.own_machines and len(quiet) == len(silences) == 1
    return (many or alone) and min(quiet) <= timeout


def overdue(
    state: JobState,
    spec: JobSpec,
    now: float,
    silences: Mapping[str, float],
    last_blackout: float = -math.inf,
) -> list[ev.NodeLost | ev.NodeGivenUp]:
    """Return the events for nodes that have not joined, sent a heartbeat or come back in time.

    `silences` holds the seconds since each connected node last showed a sign of life.
    """
    limits = spec.recovery
    # The connections come back one by one, as each one's TCP timer runs out.
    since_blackout = now - last_blackout
    holding = since_blackout < BLACKOUT_TIMEOUTS * limits.heartbeat_timeout
    late = f"did not join within {format_seconds(limits.join_timeout)} (recovery.join_timeout)"
    lost: list[ev.NodeLost | ev.NodeGivenUp] = [
        ev.NodeLost(node=node.id, how="never_joined", reason=late)
        for node in state.nodes_with("requested")
        if not node.delay and now > node.since + limits.join_timeout
    ]
    for node in state.nodes_with("joined", "admitted"):
        silence = silences.get(node.id, 0.0)
        if silence > limits.heartbeat_timeout and not (holding and silence >= since_blackout):
            lost.append(_silent(node, silence, now))
    return lost + _not_back(state, now)


def _silent(node: Node, silence: float, now: float) -> ev.NodeLost:
    """Each stall holds up the whole job, so a node that keeps stalling is not worth keeping."""
    stalls = sum(now < time + _STALLS_SECONDS for time in node.stalls)
    kept = silence < KEEP_SECONDS and stalls < _MAX_STALLS and not node.warning
    reason = f"sent no heartbeat for {format_seconds(silence)}"
    if stalls >= _MAX_STALLS:
        reason += f", after {stalls} stalls within {format_seconds(_STALLS_SECONDS)}"
    return ev.NodeLost(node=node.id, how="silent", reason=reason, silent_seconds=silence, kept=kept)


def _not_back(state: JobState, now: float) -> list[ev.NodeGivenUp]:
    is_short, found = state.waiting and not pausing.why_waiting(state), []
    for node in state.nodes_with("lost"):
        if not (node.kept and (loss := node.loss)):
            continue
        silence = loss.silent_seconds + now - loss.time
        if silence > KEEP_SECONDS or (is_short and now > loss.time + WAIT_SECONDS):
            reason = f"{node.id} is given up: it has been silent for {format_seconds(silence)}"
            found.append(ev.NodeGivenUp(node=node.id, reason=reason))
    return found


def spares_to_warm(state: JobState) -> list[ev.SpareWarming]:
    """Return the spares that should load the script now."""
    if (
        not (state.adapter.reentrant and state.membership.can_warm)
        or state.closing
        or state.phase == "placing"
    ):
        return []
    reason = "it loads the script now, so that a recovery need not"
    cold = [node for node in state.usable_nodes() if node.warmth == "cold"]
    return [ev.SpareWarming(node=node.id, reason=reason) for node in cold]


def to_release(state: JobState) -> list[str]:
    """The nodes to release now.

    A silent or faulty node may still be writing, so it goes even during a recovery, unless it is
    kept.
    """
    return [
        node.id
        for node in state.nodes_with("lost", "retired")
        if not node.kept
        if state.is_steady or (node.loss and node.loss.how in ("silent", "faulty", "isolated"))
    ]
