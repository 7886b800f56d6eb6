"""Tracks what each node was doing, and from when to when."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from regrow.core.goodput.spans import Part
from regrow.core.job import events as ev
from regrow.core.job.state import JobState, Node
from regrow.core.job.status import Role

Use = tuple[Role, Part | Literal["as the job"]]


class NodeSpan(NamedTuple):
    """A period in which a node had one role."""

    node: str
    start: float
    end: float
    role: Role
    part: Part | Literal["as the job"]


class NodeSpanTracker:
    """Builds the node spans from a journal's events."""

    def __init__(self) -> None:
        self._spans: list[NodeSpan] = []
        self._open: dict[str, NodeSpan] = {}

    def add(self, event: ev.Event, before: JobState, after: JobState, last_seen: float) -> None:
        if isinstance(event, ev.JobStarted | ev.JobEnded):
            # Nothing is known of what nodes did after their controller was killed.
            self._spans = self.until(last_seen if isinstance(event, ev.JobStarted) else event.time)
            self._open = {}
        elif isinstance(event, ev.NodeDelayed):  # it never had a machine
            self._open.pop(event.node, None)
        elif not after.ended:
            for name in _concerned(event, before, after):
                self._note(name, event.time, _use_of(after, after.nodes[name]))

    def until(self, now: float) -> list[NodeSpan]:
        """Return all spans, with the open ones ending at `now`."""
        return self._spans + [one._replace(end=max(now, one.start)) for one in self._open.values()]

    def _note(self, node: str, time: float, use: Use | None) -> None:
        span = self._open.get(node)
        never_came = not span and use and use[0] == "out"
        if never_came or use == (span and (span.role, span.part)):
            return
        if span:
            time = max(time, span.start)
            self._spans.append(self._open.pop(node)._replace(end=time))
        if use:
            self._open[node] = NodeSpan(node, time, time, *use)


def _concerned(event: ev.Event, before: JobState, after: JobState) -> Iterable[str]:
    if isinstance(event, ev.NodesPlaced):
        moved = set(before.members).symmetric_difference(after.members)
        return sorted(moved & after.nodes.keys()) if before.members else list(after.nodes)
    node: str = getattr(event, "node", None) or ""
    return [node] if node in after.nodes else []


def _use_of(state: JobState, node: Node) -> Use | None:
    if node.status == "released" or node.delay:
        return None
    if node.status == "lost" or (node.status == "requested" and node.rebooted):
        return "out", "replace"
    if node.status == "retired":
        return "out", "resize"
    if node.status != "admitted":
        return "starting", "start_up"
    if node.id in state.members:
        return "active", "as the job"
    return ("spare", "idle_spares") if state.members else ("starting", "as the job")
