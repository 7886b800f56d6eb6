"""A discrete-event simulation of one job on failing nodes, run by the controller's own decisions.

Four shortcuts make a year of a thousand nodes take seconds, and none changes a result:
- Nodes are alike, so only as many are modelled as one burst of faults can hit.
- An isolated fault, which hits a steady job and is over before the next, is simulated once.
- Decisions are pure, so they are cached by state and observation. The time is part of the key only
  for an elastic job, as only its policy has waits.
- No decision is computed for a waiting job until it has enough nodes for some size.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any, Literal, NamedTuple

from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.planner import simulated_controller
from regrow.core.planner.simulated_controller import Observation

_MIN_MODELLED = 4
# Each wait of the default elastic policy is a multiple of this.
_POLL_SECONDS = 30.0
# Further into a burst, the same sequence is too unlikely to recur to be worth caching.
_FAULTS_REMEMBERED = 8


class Timings(NamedTuple):
    """How many seconds each phase of a recovery takes."""

    detect: float
    replace: float  # from asking for a node until it is ready
    resume: float | None  # from a live peer, if the job can
    restart: float  # from a checkpoint


class Scenario(NamedTuple):
    """One way to run a job: its size, spares, elasticity and recovery times."""

    nodes: int
    spares: int
    min_nodes: int | None  # if it is elastic
    timings: Timings


class SimulatedFault(NamedTuple):
    """A simulated fault. A slot is a position for one node, which replacements fill in turn."""

    time: float
    slot: int  # the job's nodes come first, and then its spares
    away: float = 0.0  # how long the slot cannot be filled
    kills_node: bool = True  # or only of a worker
    loses_state: bool = False


class SizeChange(NamedTuple):
    """A change in the number of nodes that train."""

    time: float
    nodes: int  # that train from now on
    state: Literal["live", "saved", "lost"] = (
        "live"  # what became of the progress since a checkpoint
    )


def simulate(
    case: Scenario, faults: Sequence[SimulatedFault], *, shortcuts: bool = True
) -> list[SizeChange]:
    """Return how many nodes train over time, given `faults` sorted by time."""

    @cache
    def alone(of_spare: bool, kills_node: bool, loses_state: bool) -> "_Burst":
        return _burst(
            case, [SimulatedFault(0.0, case.nodes * of_spare, 0.0, kills_node, loses_state)], 0
        )

    changes, at = [SizeChange(0.0, case.nodes)], 0
    while at < len(faults):
        began, slot, away, kills_node, loses_state = faults[at]
        following = faults[at + 1].time if at + 1 < len(faults) else math.inf
        burst = (
            alone(slot >= case.nodes, kills_node, loses_state) if shortcuts and not away else None
        )
        if not shortcuts:
            burst = _Burst(case, case.nodes, shortcuts=False).run(faults, at)
        elif not burst or following - began <= burst.settled_at:
            burst = _burst(case, faults, at)
        changes += [SizeChange(began + time, nodes, state) for time, nodes, state in burst.changes]
        at += burst.faults
    return changes


class _TooFewModelled(Exception):
    pass


def _burst(case: Scenario, faults: Sequence[SimulatedFault], first: int) -> "_Burst":
    modelled, hit = _MIN_MODELLED, _hit_while_waiting(case, faults, first)
    while True:
        try:
            if modelled > hit or modelled >= case.nodes:
                return _Burst(case, min(modelled, case.nodes), shortcuts=True).run(faults, first)
        except _TooFewModelled:
            pass
        modelled *= 2


def _hit_while_waiting(case: Scenario, faults: Sequence[SimulatedFault], first: int) -> int:
    """Guess how many nodes a burst hits, to skip the attempts that would model too few."""
    if case.spares or case.min_nodes:
        return 0
    at, repaired = first, faults[first].time
    while at < len(faults) and faults[at].time <= repaired:
        lasts = max(case.timings.detect + case.timings.replace, faults[at].away)
        at, repaired = at + 1, max(repaired, faults[at].time + lasts)
    return len({fault.slot for fault in faults[first:at]})


class _Burst:
    """Simulates from a fault that hits a steady job until it is steady again. Time starts at 0."""

    def __init__(self, case: Scenario, modelled: int, *, shortcuts: bool) -> None:
        self._timings, self._unmodelled, self._shortcuts = (
            case.timings,
            case.nodes - modelled,
            shortcuts,
        )
        least = case.min_nodes and max(case.min_nodes - self._unmodelled, 1)
        self._position = simulated_controller.steady_state(modelled, case.spares, least)
        self._state, self._policy = self._position.state, self._position.spec.elastic
        # A member gets a slot only when a fault names one.
        self._slot_nodes = dict(enumerate(list(self._state.nodes)[modelled:], start=case.nodes))
        self._empty: dict[int, float] = {}  # until when each cannot be filled
        self._unclaimed: list[int] = []  # the empty slots for which no node is on its way
        self._dead: set[str] = set()  # whether detected yet or not
        self._crashed = self._state_lost = False
        self._pending: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        self._now = self._polled = -math.inf
        self.changes: list[SizeChange] = []
        self.faults, self.settled_at = 0, math.inf

    def run(self, faults: Sequence[SimulatedFault], first: int) -> "_Burst":
        while True:
            at = first + self.faults
            due = faults[at].time - faults[first].time if at < len(faults) else math.inf
            if self._pending and self._pending[0][0] <= due:
                self._now, _, act, arguments = heapq.heappop(self._pending)
                act(*arguments)
            elif self._pending or due <= self.settled_at:
                self._now = due
                self._apply_fault(faults[at])
                self.faults += 1
            else:
                return self
            self.settled_at = self._now
            if self._policy:  # it remembers a resize for this long
                self.settled_at = max(
                    self._now, self._state.elasticity.size_since + self._policy.max_backoff
                )

    def _after(self, seconds: float, act: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._pending, (self._now + seconds, next(self._order), act, arguments))

    def _apply_fault(self, fault: SimulatedFault) -> None:
        slot, state = fault.slot, self._state
        if slot in self._empty:
            self._empty[slot] = max(self._empty[slot], self._now + fault.away)
            return
        node = self._slot_nodes.get(slot) or self._any_member()
        if node in state.members:
            self._state_lost |= fault.loses_state
            self.changes.append(SizeChange(self._now, 0))
        if fault.kills_node:
            self._slot_nodes.pop(slot, None)
            self._dead.add(node)
            self._empty[slot] = self._now + fault.away
            self._after(self._timings.detect, self._find_lost, node, slot)
        elif node in state.members and state.running:
            self._crashed = True
            self._after(self._timings.detect, self._find_crash, node, state.generation.number)

    def _any_member(self) -> str:
        taken = self._dead.union(self._slot_nodes.values())
        others = [node for node in self._state.members if node not in taken]
        if len(others) < 2 and self._unmodelled:  # one stands for all that are not modelled
            raise _TooFewModelled
        return others[-1]

    def _find_lost(self, node: str, slot: int) -> None:
        self._unclaimed.append(slot)
        self._observe(Observation("lost", node))

    def _find_crash(self, node: str, generation: int) -> None:
        if generation == self._state.generation.number:
            self._observe(Observation("crashed", node))

    def _observe(self, observation: Observation) -> None:
        self._position = position = self._answer(observation)
        self._state = position.state
        for event, state in position.actions:
            if isinstance(event, ev.GenerationStarted):
                self._start(state)
            elif isinstance(event, ev.NodeRequested):
                self._request_node(event.node)
            else:  # the ranks pause for a resize
                restarts = self._timings.resume is None
                self.changes.append(SizeChange(self._now, 0, "saved" if restarts else "live"))
        if self._now >= self._polled and position.waits_to_resize:
            self._polled = self._now + _POLL_SECONDS
            self._after(_POLL_SECONDS, self._observe, Observation("time"))

    def _answer(self, observation: Observation) -> simulated_controller.ControllerState:
        position, key = self._position, (observation, self._now, self._all_members_alive())
        if not self._shortcuts:
            return position.after(*key, shortcuts=False)
        key = key if self._policy else (observation, 0.0, True)
        if self.faults > (1 if self._policy else _FAULTS_REMEMBERED):
            return position.after(*key, shortcuts=True)
        if key not in position.successors:
            position.successors[key] = position.after(*key, shortcuts=True)
        return position.successors[key]

    def _request_node(self, node: str) -> None:
        self._unclaimed.sort(key=self._empty.__getitem__, reverse=True)
        slot = self._unclaimed.pop()
        if self._empty[slot] > self._now + self._timings.replace:
            self._after(0.0, self._observe, Observation("delayed", node))
        self._after(self._timings.replace, self._arrive, node, slot)

    def _arrive(self, node: str, slot: int) -> None:
        if (more := self._empty[slot] - self._now) > 1e-6:
            self._after(more, self._arrive, node, slot)
            return
        del self._empty[slot]
        self._slot_nodes[slot] = node
        self._observe(Observation("arrived", node))

    def _start(self, state: JobState) -> None:
        timings, self._crashed = self._timings, False
        for slot in [slot for slot, node in self._slot_nodes.items() if node in state.members]:
            del self._slot_nodes[slot]
        self._state_lost |= not state.progress.holders or (
            timings.resume is None and not state.elasticity.resize
        )
        live = timings.resume is not None and not self._state_lost
        seconds = (timings.resume or 0.0) if live else timings.restart
        self._after(seconds, self._resume_steps, state.generation.number)

    def _all_members_alive(self) -> bool:
        return not self._crashed and self._dead.isdisjoint(self._state.members)

    def _resume_steps(self, generation: int) -> None:
        state = self._state
        if (
            state.generation.number != generation
            or not state.running
            or not self._all_members_alive()
        ):
            return
        lost, self._state_lost = self._state_lost, False
        nodes = len(state.members) + self._unmodelled
        self.changes.append(SizeChange(self._now, nodes, "lost" if lost else "live"))
        self._observe(Observation("reloaded" if lost else "resumed"))
