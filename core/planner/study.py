"""Compares ways of running a job over simulated runs, and picks its spares and its interval."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, quantiles
from typing import Literal, NamedTuple, Protocol

from regrow.core.common.model import Model
from regrow.core.planner.formula import DAY
from regrow.core.planner.simulation import Scenario, SimulatedFault, SizeChange, Timings, simulate

Way = Literal["by hand", "checkpoint restart", "Regrow"]
INTERVALS = [10, 30, *(60 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 120, 240))]
# A short job is run so often that each case sees this many faults.
_ENOUGH_FAULTS = 1000
_MAX_RUNS = 200
_MAX_FAULTS_AFTERWARDS = 40
_NEGLIGIBLE = 0.01  # of a run
# One more run falls between the least and the greatest of nine 8 times in 10.
_MIN_RUNS_FOR_A_RANGE = 9
_RANGED = ("goodput", "days", "node_hours", "cost")


class FaultSource(Protocol):
    """Generates the faults of simulated runs."""

    def faults(self, nodes: int, spares: int, seconds: float, run: int) -> list[SimulatedFault]:
        """Return one run's faults. A slot has the same ones however many spares there are."""

    def expected(self, nodes: int, seconds: float) -> float:
        """Return the expected number of faults."""


@dataclass(frozen=True)
class StudyInput:
    """The job to simulate.

    Spares and the interval (`every`) are optimised unless they are given.
    """

    nodes: int
    work_seconds: float  # with no fault. A run lasts about this long, and its result is scaled
    source: FaultSource
    timings: Timings
    by_hand: Timings
    save_seconds: float
    node_hour_price: float | None
    spares: int | None = None
    every: float | None = None
    min_nodes: int | None = None


class _Stretch(NamedTuple):
    """A period of training, in which checkpoints follow each other at the interval."""

    seconds: float
    node_seconds: float
    lost: bool  # it ends with a rollback to the last checkpoint


class SimulatedRun(NamedTuple):
    """The result of one simulated run, before a checkpoint interval is applied."""

    stretches: list[_Stretch]
    seconds: float
    paid_node_seconds: float
    faults: int


class ScenarioOutcome(Model):
    """A scenario's goodput, duration and cost at one checkpoint interval.

    The four shares are of the node time that the job would have with no fault, and add up to 1.
    """

    way: Way
    spares: int
    min_nodes: int | None
    checkpoint_seconds: float
    goodput: float
    down: float  # or short of nodes
    redone: float
    saving: float
    days: float | None  # None if it would never end
    node_hours: float | None
    cost: float | None


class StudyResult(Model):
    """Every simulated scenario, and the recommended one with its range."""

    runs: int
    faults_per_run: float
    cases: list[ScenarioOutcome]
    recommended: ScenarioOutcome
    range_runs: int
    range: dict[str, tuple[float, float] | None]  # the 10th and 90th percentiles of the runs
    by_spares: list[ScenarioOutcome]
    by_interval: list[ScenarioOutcome]


Task = tuple[StudyInput, Scenario, int]
Mapper = Callable[[Callable[[Task], SimulatedRun], Iterable[Task]], Iterable[SimulatedRun]]


def run_once(task: Task) -> SimulatedRun:
    """Simulate one run of a scenario."""
    question, case, _ = task
    faults, changes, end = _to_the_end_of_an_outage(task)
    changes = [one for one in changes if one.time <= end]
    stretches, seconds, node_seconds = [], 0.0, 0.0
    for change, following in pairwise([*changes, SizeChange(end, 0, "saved")]):
        if change.nodes:
            seconds += following.time - change.time
            node_seconds += (following.time - change.time) * change.nodes
        if following.state != "live" and seconds:
            stretches.append(_Stretch(seconds, node_seconds, following.state == "lost"))
            seconds = node_seconds = 0.0
    unbilled = sum(min(one.away, end - one.time) for one in faults if one.time < end)
    in_time = sum(one.time < question.work_seconds for one in faults)
    return SimulatedRun(stretches, end, (case.nodes + case.spares) * end - unbilled, in_time)


def _to_the_end_of_an_outage(task: Task) -> tuple[list[SimulatedFault], list[SizeChange], float]:
    """Simulate past the last outage, or a short job would get its last repair for free."""
    question, case, number = task
    horizon = work = question.work_seconds
    faults = question.source.faults(case.nodes, case.spares, horizon, number)
    most = len(faults) + _MAX_FAULTS_AFTERWARDS
    while True:
        changes = simulate(case, faults)
        last = bisect_right(changes, work, key=lambda one: one.time) - 1
        end = max(work, next(one.time for one in changes[last:] if one.nodes))
        if end <= horizon + _NEGLIGIBLE * work or len(faults) >= most:
            return faults, changes, end
        horizon = end + 2 * (end - work)
        faults = question.source.faults(case.nodes, case.spares, horizon, number)[:most]


def outcome(
    question: StudyInput, way: Way, case: Scenario, runs: Sequence[SimulatedRun], every: float
) -> ScenarioOutcome:
    """Summarise runs at a checkpoint interval, which changes no decision and needs no new run."""
    cycle, running, redone, saving = every + question.save_seconds, 0.0, 0.0, 0.0
    for run in runs:
        for seconds, node_seconds, lost in run.stretches:
            saves, unsaved = divmod(seconds, cycle)
            running += node_seconds
            saving += node_seconds * saves * question.save_seconds / seconds
            redone += node_seconds * lost * unsaved / seconds
    wall = sum(run.seconds for run in runs)
    whole = wall * question.nodes
    goodput = max(running - redone - saving, 0.0) / whole
    paid = sum(run.paid_node_seconds for run in runs) / wall * question.work_seconds / 3600
    ends, price = goodput > 1e-4, question.node_hour_price
    return ScenarioOutcome(
        way=way,
        spares=case.spares,
        min_nodes=case.min_nodes,
        checkpoint_seconds=every,
        goodput=goodput,
        down=max(1 - running / whole, 0.0),
        redone=redone / whole,
        saving=saving / whole,
        days=question.work_seconds / DAY / goodput if ends else None,
        node_hours=paid / goodput if ends else None,
        cost=paid / goodput * price if ends and price is not None else None,
    )


def _expense(one: ScenarioOutcome) -> float:
    return one.node_hours or math.inf


class Study:
    """Simulates a job's scenarios, and caches their runs. `mapper` may run them in parallel."""

    def __init__(self, question: StudyInput, mapper: Mapper = map) -> None:
        self._question, self._map = question, mapper
        expected = question.source.expected(question.nodes, question.work_seconds)
        self._count = min(math.ceil(_ENOUGH_FAULTS / max(expected, 1e-9)), _MAX_RUNS)
        self._runs: dict[tuple[Scenario, int], SimulatedRun] = {}

    def answer(self) -> StudyResult:
        """Run the study, and recommend the cheapest number of spares and the best interval."""
        question = self._question
        by_hand = Scenario(question.nodes, 0, None, question.by_hand)
        by_spares = self._try_spares()
        best = min(by_spares, key=_expense)
        half = math.ceil(question.nodes / 2) if question.nodes > 1 else None
        cases: list[tuple[Way, Scenario]] = [("by hand", by_hand)]
        cases += [
            (way, self._case(way, spares, least))
            for way in ("checkpoint restart", "Regrow")
            for least in dict.fromkeys([None, question.min_nodes or half])
            for spares in (0, best.spares or 1)
        ]
        chosen, every = self._case("Regrow", best.spares, best.min_nodes), best.checkpoint_seconds
        many = max(self._count, _MIN_RUNS_FOR_A_RANGE)
        self._simulate([(case, self._count) for _, case in cases] + [(chosen, many)])
        runs = [self._runs[chosen, number] for number in range(many)]
        expected = outcome(question, "Regrow", chosen, runs, every)
        each = [outcome(question, "Regrow", chosen, [run], every) for run in runs]
        return StudyResult(
            runs=self._count,
            faults_per_run=fmean(run.faults for run in self._runs_of(by_hand)),
            cases=[self._best(way, case) for way, case in cases],
            recommended=expected,
            range_runs=many,
            range={key: _range(key, each, expected) for key in _RANGED},
            by_spares=by_spares,
            by_interval=self._by_interval("Regrow", chosen, sorted({*INTERVALS, every})),
        )

    def _case(self, way: Way, spares: int, min_nodes: int | None) -> Scenario:
        timings = self._question.timings
        timings = timings if way == "Regrow" else timings._replace(resume=None)
        return Scenario(self._question.nodes, spares, min_nodes, timings)

    def _try_spares(self) -> list[ScenarioOutcome]:
        """Double the number of spares until that no longer pays, then bisect for the best."""
        question, tried = self._question, dict[int, ScenarioOutcome]()
        wanted = [0, self._mostly_enough()] if question.spares is None else [question.spares]
        while wanted:
            cases = [self._case("Regrow", spares, question.min_nodes) for spares in wanted]
            self._simulate([(case, self._count) for case in cases])
            tried |= {case.spares: self._best("Regrow", case) for case in cases}
            best, most = min(tried, key=lambda n: (_expense(tried[n]), -n)), max(tried)
            # With far too few, one more may cost more than it helps.
            more = most < question.nodes and (best == most or tried[most].down > 0.5)
            below = max((n for n in tried if n < best), default=best)
            above = min((n for n in tried if n > best), default=best)
            nearby = {2 * most} if more else {(below + best + 1) // 2, (best + above) // 2}
            nearby = {min(spares, question.nodes) for spares in nearby}
            wanted = sorted(nearby - tried.keys()) if question.spares is None else []
        return [tried[spares] for spares in sorted(tried)]

    def _mostly_enough(self) -> int:
        """Return enough spares for nine faults in ten. Far too few take longest to simulate."""
        question, out, counts = self._question, list[float](), [1]
        for fault in question.source.faults(question.nodes, 0, question.work_seconds, 0):
            out = [back for back in out if back > fault.time]
            out.append(fault.time + max(fault.away, question.timings.replace))
            counts.append(len(out))
        return min(sorted(counts)[len(counts) * 9 // 10], question.nodes)

    def _simulate(self, wanted: list[tuple[Scenario, int]]) -> None:
        keys = dict.fromkeys((case, number) for case, runs in wanted for number in range(runs))
        new = [key for key in keys if key not in self._runs]
        runs = self._map(run_once, [(self._question, *key) for key in new])
        self._runs.update(zip(new, runs, strict=True))

    def _runs_of(self, case: Scenario) -> list[SimulatedRun]:
        return [self._runs[case, number] for number in range(self._count)]

    def _by_interval(
        self, way: Way, case: Scenario, intervals: Iterable[float]
    ) -> list[ScenarioOutcome]:
        return [outcome(self._question, way, case, self._runs_of(case), one) for one in intervals]

    def _best(self, way: Way, case: Scenario) -> ScenarioOutcome:
        intervals = [self._question.every] if self._question.every else INTERVALS
        return max(self._by_interval(way, case, intervals), key=lambda one: one.goodput)


def _range(
    key: str, each: Sequence[ScenarioOutcome], expected: ScenarioOutcome
) -> tuple[float, float] | None:
    values, middle = [getattr(one, key) for one in each], getattr(expected, key)
    if None in (middle, *values):
        return None
    low, *_, high = quantiles(values, n=10)
    return min(low, middle), max(high, middle)  # a few bad runs can pull the mean beyond them
