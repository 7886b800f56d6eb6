"""Runs the controller's real decision functions for a simulated job."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import apply, fold
from regrow.core.job.state import JobState, replace
from regrow.core.recovery import decisions, node_pool, scaling

_LONG_AGO = -1e9


class Observation(NamedTuple):
    """Something that the simulated controller learns about its job."""

    kind: Literal["lost", "crashed", "delayed", "arrived", "resumed", "reloaded", "time"]
    node: str = ""


class ControllerState:
    """A simulated job's state, with a cache of the states that follow from it."""

    def __init__(self, spec: JobSpec, state: JobState) -> None:
        self.spec, self.state = spec, state
        self.actions: list[tuple[ev.Event, JobState]] = []  # that led here and need acting on
        self.successors: dict[tuple[Observation, float, bool], ControllerState] = {}

    def after(
        self, observation: Observation, now: float, can_pause: bool, *, shortcuts: bool
    ) -> "ControllerState":
        """Return the state after an observation and all the decisions that it leads to."""
        state, spec, following = self.state, self.spec, ControllerState(self.spec, self.state)
        for report in _reports(state, observation, now):
            state = apply(state, report)
        stuck = (
            shortcuts
            and state.waiting
            and not scaling.fit(state, spec, len(state.nodes_with("admitted")))
        )
        while not stuck and (event := decisions.decide(state, spec, now)):
            state = apply(state, _at(event, now))
            pauses = can_pause and isinstance(event, ev.ResizePlanned)
            if pauses:
                number = state.generation.number
                state = apply(
                    state, ev.RanksPaused(generation=number, step=state.progress.step, time=now)
                )
            if pauses or isinstance(event, ev.GenerationStarted):
                following.actions.append((event, state))
        if state is not self.state:
            state = _without_the_lost(state)
            for request in node_pool.requests(state, spec, now):
                state = apply(state, _at(request, now))
                following.actions.append((request, state))
        following.state = state
        return following

    @property
    def waits_to_resize(self) -> bool:
        state, spec = self.state, self.spec
        if not spec.elastic:
            return False
        if state.waiting:
            return bool(scaling.fit(state, spec, len(state.nodes_with("admitted"))))
        small = state.phase == "training" and len(state.members) < spec.nodes
        return small and bool(state.free_nodes())


@lru_cache(maxsize=32)
def steady_state(nodes: int, spares: int, min_nodes: int | None) -> ControllerState:
    """Return a job that trains at full size, with its spares ready and last in `state.nodes`."""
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
    return ControllerState(spec, fold(events))


def _at(event: ev.Event, time: float) -> ev.Event:
    return event if event.time == time else event.model_copy(update={"time": time})


def _reports(state: JobState, observation: Observation, time: float) -> list[ev.Event]:
    """Return the events that agents and workers would cause for an observation."""
    node, number, step = observation.node, state.generation.number, state.progress.step
    match observation.kind:
        case "lost":
            return [ev.NodeLost(node=node, how="silent", reason="", time=time)]
        case "crashed":
            killed: dict[str, Any] = {"how": "signal", "error": "", "time": time}
            return [ev.WorkerFailed(generation=number, node=node, **killed)]
        case "delayed":
            return [ev.NodeDelayed(node=node, reason="no capacity", time=time)]
        case "arrived":
            return _arrival(node, time)
        case "resumed" | "reloaded":
            tier: ev.Tier = "storage" if observation.kind == "reloaded" else "in-process"
            return [
                ev.StateRestored(generation=number, step=step, rung=tier, reason="", time=time),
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
    if not (gone := node_pool.to_release(state)):
        return state
    for node in gone:
        state = apply(state, ev.NodeReleased(node=node))
    # Or each decision of a long burst would go through all the nodes that it has had.
    past = {one.id for one in state.nodes_with("released")}.difference(state.members)
    nodes = {name: one for name, one in state.nodes.items() if name not in past}
    return replace(state, membership=replace(state.membership, nodes=nodes))
