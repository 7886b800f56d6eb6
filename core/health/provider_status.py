"""What a provider reports of its machines, and the events that follow from it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from regrow.core.common.units import count, format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job import grace_periods
from regrow.core.job.state import JobState

# A status check goes on failing for some minutes after the reboot that has fixed it.
AFTER_REBOOT_SECONDS = 600.0
_SEVERITY = ("reboot", "release", "replace")


class NodeFinding(NamedTuple):
    """A provider's statement that a node is gone, or that its machine needs a repair."""

    node: str
    verdict: Literal["gone"] | ev.Repair
    detail: str  # follows the node's name in a sentence
    deadline: float | None = None
    signalled: bool = False


class CapacityEnd(NamedTuple):
    """The end of a reservation or a time limit, after which the job has no machines."""

    time: float  # when the provider begins to take the machines away
    detail: str
    most_lead: float = math.inf  # the job does not stop any earlier than this before


class ProviderStatus(NamedTuple):
    """The result of one poll of a provider. A call that fails or has no data adds nothing here."""

    findings: Sequence[NodeFinding] = ()
    end: CapacityEnd | None = None
    notes: Sequence[str] = ()
    out_of_memory: Sequence[str] = ()  # a sentence for each node that has been killed for it


def event_for_finding(state: JobState, finding: NodeFinding, now: float) -> ev.Event | None:
    """Return the event that a finding calls for, or None if it adds nothing to what is known."""
    node = state.nodes.get(finding.node)
    if not node or state.ended or node.status in ("lost", "retired", "released"):
        return None
    if node.status == "requested" and not node.rebooted:
        return None  # whoever waits for it finds out, and reads its boot log
    if finding.verdict == "gone" or (finding.verdict == "replace" and node.status == "requested"):
        return ev.NodeLost(node=node.id, how="gone", reason=finding.detail)
    if finding.verdict == "release" and not finding.deadline and node.id not in state.members:
        return None  # a mere recommendation, which the next machine might well come with too
    repair = finding.verdict
    if repair == "reboot" and node.rebooted is not None:
        if now < node.rebooted + AFTER_REBOOT_SECONDS:
            return None
        repair = "replace"
    warning = ev.NodeWarned(
        node=node.id,
        repair=repair,
        reason=finding.detail,
        deadline=finding.deadline,
        signalled=finding.signalled,
    )
    return _if_worse(warning, node.warning) if node.warning else warning


def _if_worse(new: ev.NodeWarned, old: ev.NodeWarned) -> ev.NodeWarned | None:
    repair = max(old.repair, new.repair, key=_SEVERITY.index)
    deadline = min(filter(None, [old.deadline, new.deadline]), default=None)
    worse = {"repair": repair, "deadline": deadline, "signalled": old.signalled or new.signalled}
    return None if old.model_copy(update=worse) == old else new.model_copy(update=worse)


def after_out_of_memory(
    state: JobState, spec: JobSpec, detail: str, earlier: int
) -> ev.Event | None:
    """Count an out-of-memory kill, which looked like a lost node, as the job's own crash.

    `earlier` is how many there have been with no new step since.
    """
    limit = spec.recovery.max_restarts
    if state.closing:
        return None
    if earlier < limit or not state.members:
        return ev.Notice(reason=detail)
    reason = f"{detail}; giving up after {count(limit, 'restart')} (recovery.max_restarts)"
    return ev.Diagnosed(cause="out_of_memory", action="fail", reason=reason)


def stop_before_capacity_ends(
    state: JobState, spec: JobSpec, end: CapacityEnd, now: float
) -> ev.StopRequested | None:
    """Stop the job in time to save while it has its nodes, as no replacement can be had later."""
    left = end.time - now
    lead = min(
        grace_periods.stop_seconds(state, spec) + grace_periods.MARGIN_SECONDS, end.most_lead
    )
    if state.closing or left > lead:
        return None
    when = f"in {format_seconds(left)}" if left > 0 else "now"
    return ev.StopRequested(reason=f"{end.detail}, which is {when}")
