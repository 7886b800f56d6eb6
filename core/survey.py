"""What a provider says of its machines, and what follows from it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from regrow.core import events as ev
from regrow.core import recovery
from regrow.core.spec import JobSpec
from regrow.core.state import JobState, Node
from regrow.core.units import format_seconds

# A status check goes on failing for some minutes after the reboot that has cured it.
AFTER_REBOOT_SECONDS = 600.0
_END_MARGIN_SECONDS = 60.0


class Finding(NamedTuple):
    node: str
    verdict: Literal["gone", "reboot", "replace"]
    detail: str  # follows the node's name in a sentence


class CapacityEnd(NamedTuple):
    time: float  # when the provider begins to take the machines away
    detail: str


class Survey(NamedTuple):
    """Only what the provider has stated. A call that fails or has no data adds nothing here."""

    findings: Sequence[Finding] = ()
    end: CapacityEnd | None = None
    notes: Sequence[str] = ()


def judge(state: JobState, finding: Finding, now: float) -> ev.Event | None:
    node = state.nodes[finding.node]
    if state.ended or node.status in ("lost", "released"):
        return None
    if node.status == "requested" and not node.rebooted:
        return None  # whoever waits for it finds out, and reads its boot log
    if finding.verdict == "gone" or (finding.verdict == "replace" and node.status == "requested"):
        return ev.NodeLost(node=node.id, how="gone", reason=finding.detail)
    repair = finding.verdict
    if repair == "reboot" and node.rebooted is not None:
        if now < node.rebooted + AFTER_REBOOT_SECONDS:
            return None
        repair = "replace"
    if node.warning and repair in ("reboot", node.warning.repair):
        return None
    return ev.NodeWarned(node=node.id, repair=repair, reason=finding.detail)


def to_retire(state: JobState) -> Node | None:
    """A warned node that still makes progress keeps its ranks until a spare is ready for them."""
    if state.closing:
        return None
    warned = [node for node in state.having("admitted") if node.warning]
    for node in warned:
        if node.id not in state.members:
            return node
    steady = state.phase == "training" and not (state.incident or state.generation.returned)
    return warned[0] if warned and steady and any(map(state.is_warm, state.free_nodes())) else None


def stop_before(
    state: JobState, spec: JobSpec, end: CapacityEnd, now: float
) -> ev.StopRequested | None:
    """No replacement can be had then, so the job saves while it still has its nodes."""
    left = end.time - now
    if state.closing or left > recovery.stop_seconds(state, spec) + _END_MARGIN_SECONDS:
        return None
    when = f"in {format_seconds(left)}" if left > 0 else "now"
    return ev.StopRequested(reason=f"{end.detail}, which is {when}")
