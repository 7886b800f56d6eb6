"""The controller's own decisions, for a simulated job: what it is told, and what it does."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from regrow.core import events as ev
from regrow.core import pool, recovery, scaling
from regrow.core.fold import apply, fold
from regrow.core.spec import JobSpec
from regrow.core.state import JobState, replace

_LONG_AGO = -1e9


class News(NamedTuple):
    kind: Literal["lost", "crashed", "delayed", "arrived", "flows", "fell", "time"]
    node: str = ""


class Position:
    """A state of the job, and what the controller made of the news that found it there."""

    def __init__(self, spec: JobSpec, state: JobState) -> None:
        self.spec, self.state = spec, state
        self.moves: list[tuple[ev.Event, JobState]] = []  # that led here and need acting on
        self.known: dict[tuple[News, float, bool], Position] = {}

    def after(self, news: News, now: float, can_pause: bool, *, hasty: bool) -> "Position":
        state, spec, following = self.state, self.spec, Position(self.spec, self.state)
        for report in _reports(state, news, now):
            state = apply(state, report)
        stuck = hasty and state.waiting and not scaling.fit(spec, len(state.having("admitted")))
        while not stuck and (event := recovery.decide(state, spec, now)):
            state = apply(state, _at(event, now))
            pauses = can_pause and isinstance(event, ev.ResizePlanned)
            if pauses:
                number = state.generation.number
                state = apply(
                    state, ev.RanksPaused(generation=number, step=state.progress.step, time=now)
                )
            if pauses or isinstance(event, ev.GenerationStarted):
                following.moves.append((event, state))
        if state is not self.state:
            state = _without_the_lost(state)
            for request in pool.requests(state, spec, now):
                state = apply(state, _at(request, now))
                following.moves.append((request, state))
        following.state = state
        return following

    @property
    def waits_to_resize(self) -> bool:
        state, spec = self.state, self.spec
        if not spec.elastic:
            return False
        if state.waiting:
            return bool(scaling.fit(spec, len(state.having("admitted"))))
        small = state.phase == "training" and len(state.members) < spec.nodes
        return small and bool(state.free_nodes())


@lru_cache(maxsize=32)
def at_rest(nodes: int, spares: int, min_nodes: int | None) -> Position:
    """Training at full size, with every spare ready. The spares are the last of `state.nodes`."""
    elastic = min_nodes and {"min_nodes": min_nodes, "max_nodes": nodes}
    sizes = {"nodes": nodes, "spares": spares, "elastic": elastic}
    spec = JobSpec.model_validate({"name": "plan", "command": ["plan"], **sizes})
    names = [f"node-{number}" for number in range(1, nodes + spares + 1)]
    past: dict[str, Any] = {"time": _LONG_AGO, "reason": ""}
    events: list[ev.Event] = []
    for name in names:
        events += [ev.NodeRequested(node=name, **past), *_arrival(name, _LONG_AGO)]
    events += [
        ev.NodesPlaced(members=names[:nodes], **past),
        ev.GenerationStarted(generation=1, procs_per_node=1, **past),
        ev.StateRestored(generation=1, step=0, rung="new", **past),
        ev.StepsFlowing(generation=1, step=1, time=_LONG_AGO),
    ]
    return Position(spec, fold(events))


def _at(event: ev.Event, time: float) -> ev.Event:
    return event if event.time == time else event.model_copy(update={"time": time})


def _reports(state: JobState, news: News, time: float) -> list[ev.Event]:
    """What agents and workers would send."""
    node, number, step = news.node, state.generation.number, state.progress.step
    match news.kind:
        case "lost":
            return [ev.NodeLost(node=node, how="silent", reason="", time=time)]
        case "crashed":
            killed: dict[str, Any] = {"how": "signal", "error": "", "time": time}
            return [ev.WorkerFailed(generation=number, node=node, **killed)]
        case "delayed":
            return [ev.NodeDelayed(node=node, reason="no capacity", time=time)]
        case "arrived":
            return _arrival(node, time)
        case "flows" | "fell":
            rung: ev.Rung = "storage" if news.kind == "fell" else "in-process"
            return [
                ev.StateRestored(generation=number, step=step, rung=rung, reason="", time=time),
                ev.StepsFlowing(generation=number, step=step + 1, time=time),
            ]
        case "time":
            return []


def _arrival(node: str, time: float) -> list[ev.Event]:
    return [
        ev.NodeJoined(node=node, host="", pid=0, time=time),
        ev.NodeChecked(node=node, peer=node, probes=[], time=time),
        ev.NodeAdmitted(node=node, reason="", time=time),
        ev.ScriptLoaded(node=node, pids=[], seconds=0.0, time=time),
    ]


def _without_the_lost(state: JobState) -> JobState:
    if not (gone := pool.to_release(state)):
        return state
    for node in gone:
        state = apply(state, ev.NodeReleased(node=node))
    # Or each decision of a long burst would go through all the nodes that it has had.
    past = {one.id for one in state.having("released")}.difference(state.members)
    nodes = {name: one for name, one in state.nodes.items() if name not in past}
    return replace(state, membership=replace(state.membership, nodes=nodes))
