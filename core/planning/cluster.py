"""A discrete-event simulation of one job on failing nodes, run by the controller's own decisions.

Four shortcuts make a year of a thousand nodes take seconds, and none changes a result:

- Nodes are alike, so the decisions see only enough of them to be hit by one burst of faults.
- A fault that finds the job at rest, and is over before the next, goes as the last such fault did.
- Decisions are pure, so news that finds the job where it once did gets the same answer. The clock
  is no part of that for a job of one size, as only the elastic policy has waits.
- A job that waits is not asked what to do until it has enough nodes for some size.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any, Literal, NamedTuple

from regrow.core import events as ev
from regrow.core.planning import control
from regrow.core.planning.control import News
from regrow.core.state import JobState

_FEWEST_SEEN = 4
# Each wait of the default elastic policy is a multiple of this.
_POLL_SECONDS = 30.0
# Further into a burst, the same course is too unlikely to come again.
_FAULTS_REMEMBERED = 8


class Timings(NamedTuple):
    detect: float
    replace: float  # from asking for a node until it is ready
    resume: float | None  # from a live peer, if the job can
    restart: float  # from a checkpoint


class Case(NamedTuple):
    nodes: int
    spares: int
    min_nodes: int | None  # if it is elastic
    timings: Timings


class Fault(NamedTuple):
    time: float
    seat: int  # the job's nodes come first, and then its spares
    away: float = 0.0  # how long the seat cannot be filled
    of_node: bool = True  # or only of a worker
    loses_state: bool = False


class Change(NamedTuple):
    time: float
    nodes: int  # that train from now on
    state: Literal["live", "saved", "lost"] = "live"  # since the last checkpoint


def simulate(case: Case, faults: Sequence[Fault], *, shortcuts: bool = True) -> list[Change]:
    """`faults` are in the order of their times."""

    @cache
    def alone(of_spare: bool, of_node: bool, loses_state: bool) -> "_Burst":
        return _burst(case, [Fault(0.0, case.nodes * of_spare, 0.0, of_node, loses_state)], 0)

    changes, at = [Change(0.0, case.nodes)], 0
    while at < len(faults):
        began, seat, away, of_node, loses_state = faults[at]
        following = faults[at + 1].time if at + 1 < len(faults) else math.inf
        burst = alone(seat >= case.nodes, of_node, loses_state) if shortcuts and not away else None
        if not shortcuts:
            burst = _Burst(case, case.nodes, hasty=False).run(faults, at)
        elif not burst or following - began <= burst.at_rest:
            burst = _burst(case, faults, at)
        changes += [Change(began + time, nodes, state) for time, nodes, state in burst.changes]
        at += burst.faults
    return changes


class _TooFewSeen(Exception):
    pass


def _burst(case: Case, faults: Sequence[Fault], first: int) -> "_Burst":
    seen, hit = _FEWEST_SEEN, _hit_while_waiting(case, faults, first)
    while True:
        try:
            if seen > hit or seen >= case.nodes:
                return _Burst(case, min(seen, case.nodes), hasty=True).run(faults, first)
        except _TooFewSeen:
            pass
        seen *= 2


def _hit_while_waiting(case: Case, faults: Sequence[Fault], first: int) -> int:
    """Only a guess, which spares the attempts that would see too few."""
    if case.spares or case.min_nodes:
        return 0
    at, repaired = first, faults[first].time
    while at < len(faults) and faults[at].time <= repaired:
        lasts = max(case.timings.detect + case.timings.replace, faults[at].away)
        at, repaired = at + 1, max(repaired, faults[at].time + lasts)
    return len({fault.seat for fault in faults[first:at]})


class _Burst:
    """From a fault that finds the job at rest until it is at rest again. Its clock starts at 0."""

    def __init__(self, case: Case, seen: int, *, hasty: bool) -> None:
        self._timings, self._unseen, self._hasty = case.timings, case.nodes - seen, hasty
        least = case.min_nodes and max(case.min_nodes - self._unseen, 1)
        self._position = control.at_rest(seen, case.spares, least)
        self._state, self._policy = self._position.state, self._position.spec.elastic
        # A member gets a seat only when a fault names one.
        self._seated = dict(enumerate(list(self._state.nodes)[seen:], start=case.nodes))
        self._empty: dict[int, float] = {}  # until when each cannot be filled
        self._unclaimed: list[int] = []  # the empty seats for which no node is on its way
        self._dead: set[str] = set()  # known to be or not
        self._crashed = self._state_lost = False
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        self._now = self._polled = -math.inf
        self.changes: list[Change] = []
        self.faults, self.at_rest = 0, math.inf

    def run(self, faults: Sequence[Fault], first: int) -> "_Burst":
        while True:
            at = first + self.faults
            due = faults[at].time - faults[first].time if at < len(faults) else math.inf
            if self._agenda and self._agenda[0][0] <= due:
                self._now, _, act, arguments = heapq.heappop(self._agenda)
                act(*arguments)
            elif self._agenda or due <= self.at_rest:
                self._now = due
                self._strike(faults[at])
                self.faults += 1
            else:
                return self
            self.at_rest = self._now
            if self._policy:  # it remembers a resize for this long
                self.at_rest = max(
                    self._now, self._state.elasticity.size_since + self._policy.max_backoff
                )

    def _after(self, seconds: float, act: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (self._now + seconds, next(self._order), act, arguments))

    def _strike(self, fault: Fault) -> None:
        seat, state = fault.seat, self._state
        if seat in self._empty:
            self._empty[seat] = max(self._empty[seat], self._now + fault.away)
            return
        node = self._seated.get(seat) or self._any_member()
        if node in state.members:
            self._state_lost |= fault.loses_state
            self.changes.append(Change(self._now, 0))
        if fault.of_node:
            self._seated.pop(seat, None)
            self._dead.add(node)
            self._empty[seat] = self._now + fault.away
            self._after(self._timings.detect, self._find_lost, node, seat)
        elif node in state.members and state.running:
            self._crashed = True
            self._after(self._timings.detect, self._find_crash, node, state.generation.number)

    def _any_member(self) -> str:
        taken = self._dead.union(self._seated.values())
        others = [node for node in self._state.members if node not in taken]
        if len(others) < 2 and self._unseen:  # one stands for all that are not seen
            raise _TooFewSeen
        return others[-1]

    def _find_lost(self, node: str, seat: int) -> None:
        self._unclaimed.append(seat)
        self._tell(News("lost", node))

    def _find_crash(self, node: str, generation: int) -> None:
        if generation == self._state.generation.number:
            self._tell(News("crashed", node))

    def _tell(self, news: News) -> None:
        self._position = position = self._answer(news)
        self._state = position.state
        for event, state in position.moves:
            if isinstance(event, ev.GenerationStarted):
                self._start(state)
            elif isinstance(event, ev.NodeRequested):
                self._order_node(event.node)
            else:  # the ranks pause for a resize
                restarts = self._timings.resume is None
                self.changes.append(Change(self._now, 0, "saved" if restarts else "live"))
        if self._now >= self._polled and position.waits_to_resize:
            self._polled = self._now + _POLL_SECONDS
            self._after(_POLL_SECONDS, self._tell, News("time"))

    def _answer(self, news: News) -> control.Position:
        position, key = self._position, (news, self._now, self._is_whole())
        if not self._hasty:
            return position.after(*key, hasty=False)
        key = key if self._policy else (news, 0.0, True)
        if self.faults > (1 if self._policy else _FAULTS_REMEMBERED):
            return position.after(*key, hasty=True)
        if key not in position.known:
            position.known[key] = position.after(*key, hasty=True)
        return position.known[key]

    def _order_node(self, node: str) -> None:
        self._unclaimed.sort(key=self._empty.__getitem__, reverse=True)
        seat = self._unclaimed.pop()
        if self._empty[seat] > self._now + self._timings.replace:
            self._after(0.0, self._tell, News("delayed", node))
        self._after(self._timings.replace, self._arrive, node, seat)

    def _arrive(self, node: str, seat: int) -> None:
        if (more := self._empty[seat] - self._now) > 1e-6:
            self._after(more, self._arrive, node, seat)
            return
        del self._empty[seat]
        self._seated[seat] = node
        self._tell(News("arrived", node))

    def _start(self, state: JobState) -> None:
        timings, self._crashed = self._timings, False
        for seat in [seat for seat, node in self._seated.items() if node in state.members]:
            del self._seated[seat]
        self._state_lost |= not state.progress.holders or (
            timings.resume is None and not state.elasticity.resize
        )
        live = timings.resume is not None and not self._state_lost
        seconds = (timings.resume or 0.0) if live else timings.restart
        self._after(seconds, self._flow, state.generation.number)

    def _is_whole(self) -> bool:
        return not self._crashed and self._dead.isdisjoint(self._state.members)

    def _flow(self, generation: int) -> None:
        state = self._state
        if state.generation.number != generation or not state.running or not self._is_whole():
            return
        lost, self._state_lost = self._state_lost, False
        nodes = len(state.members) + self._unseen
        self.changes.append(Change(self._now, nodes, "lost" if lost else "live"))
        self._tell(News("fell" if lost else "flows"))
