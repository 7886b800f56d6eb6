"""The goodput ledger: every second and every node-hour of a job, each in exactly one part."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import get_args

from regrow.core.common.adapters import PROTECTED
from regrow.core.common.model import Model
from regrow.core.goodput.incidents import IncidentRecord, IncidentTracker
from regrow.core.goodput.node_time import NodeSpan, NodeSpanTracker
from regrow.core.goodput.spans import Part, Span, SpanTracker
from regrow.core.job import events as ev
from regrow.core.job.fold import apply, is_stale
from regrow.core.job.state import JobState
from regrow.core.job.status import State, state_of

PARTS: tuple[Part, ...] = get_args(Part)
PHASES = ("detect", "replace", "resume", "total")
# There is one of these for each node or rank in each generation, and none changes the ledger.
_BULK = (ev.WorkersStarted, ev.WorkerReturned, ev.WorkerFinished)


class GoodputLedger(Model):
    """A job's time, cost and incidents, as `regrow report --json` prints them."""

    name: str
    state: State
    reason: str | None
    began: float
    ended: float
    step: int
    knows_steps: bool  # if not, all the time in which its workers ran counts as kept
    protected: bool = False  # its workers are forked afresh, and run the script's set-up again
    wall_seconds: float
    stopped_seconds: float  # between runs, after a stop or a success. No part of the wall time
    unattended_seconds: float  # from a failure, or a controller's death, to the next run
    overdue_seconds: float  # since a running job's last step, if the next is long overdue
    goodput: float
    seconds: dict[Part, float]
    node_hours: dict[Part, float]
    node_hour_price: float | None
    cost: dict[Part, float] | None
    down_seconds: float
    mtbf_seconds: float | None
    failures_by_cause: dict[str, int]
    failures_by_node: dict[str, int]
    phase_seconds: dict[str, dict[str, float]]
    resizes: int
    incidents: list[IncidentRecord]


@dataclass(frozen=True)
class GoodputReport:
    """The ledger, with the spans of time from which it was added up."""

    ledger: GoodputLedger
    state: JobState
    spans: Sequence[Span]
    node_spans: Sequence[NodeSpan]
    sizes: Sequence[tuple[float, int]]  # the world size, from each time on
    machines: dict[str, str]


class LedgerBuilder:
    """Takes a journal's events as they come, and can build the ledger at any time."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.state = JobState()
        self._spans, self._node_spans, self._incidents = (
            SpanTracker(),
            NodeSpanTracker(),
            IncidentTracker(),
        )
        self._sizes: list[tuple[float, int]] = []
        self._machines: dict[str, str] = {}
        self._began: float | None = None
        self._last_seen = self._unattended = 0.0
        self.add(events)

    def add(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if not (isinstance(event, _BULK) or is_stale(self.state, event)):
                self._add(event)

    def _add(self, event: ev.Event) -> None:
        before, self.state = self.state, apply(self.state, event)
        if isinstance(event, ev.JobStarted):
            self._began = event.time if self._began is None else self._began
            self._last_seen = max(self._last_seen, event.tally.time if event.tally else 0.0)
            self._sizes += [(self._last_seen, 0)] if self._sizes and not before.ended else []
            if before.started and (not before.ended or before.ended.outcome == "failed"):
                self._unattended += max(event.time - self._last_seen, 0.0)
        elif isinstance(event, ev.GenerationStarted):
            self._sizes.append((event.time, self.state.world_size))
        elif isinstance(event, ev.JobEnded):
            self._sizes.append((event.time, 0))
        elif isinstance(event, ev.NodeLaunched) and event.machine:
            self._machines[event.node] = event.machine
        for tracker in (self._spans, self._node_spans, self._incidents):
            tracker.add(event, before, self.state, self._last_seen)
        self._last_seen = max(self._last_seen, event.time)

    def build(
        self,
        now: float | None = None,
        sample: ev.ProgressSample | None = None,
        price: float | None = None,
    ) -> GoodputReport:
        """Return the report so far.

        `now` is None unless the job has a controller, and `sample` is its latest progress sample.
        """
        state = self.state
        assert state.started
        assert self._began is not None
        seen = max(self._last_seen, sample.time if sample else 0.0, now or 0.0)
        end = max(state.ended.time if state.ended else seen, self._began)
        tracker, node_spans = self._spans.until(end, sample), self._node_spans.until(end)
        seconds, node_seconds = (
            _add_up(tracker.spans, lambda time: time),
            _node_time(tracker, node_spans),
        )
        wall, records = sum(seconds.values()), self._incidents.records
        price = state.started.node_hour_price if price is None else price
        node_hours = {part: node_seconds[part] / 3600 for part in PARTS}
        step = tracker.step if tracker.knows_steps else state.progress.step
        ledger = GoodputLedger(
            name=state.started.name,
            state=state_of(state, controlled=now is not None),
            reason=state.ended.reason if state.ended else state.waiting or state.delay,
            began=self._began,
            ended=end,
            step=state.ended.step if state.ended else step,
            knows_steps=tracker.knows_steps,
            protected=state.adapter == PROTECTED,
            wall_seconds=wall,
            stopped_seconds=max(round(end - self._began - wall, 3), 0.0),
            unattended_seconds=self._unattended,
            overdue_seconds=tracker.overdue,
            goodput=seconds["kept"] / wall if wall else 0.0,
            seconds=seconds,
            node_hours=node_hours,
            node_hour_price=price,
            cost=None if price is None else {part: node_hours[part] * price for part in PARTS},
            down_seconds=sum(max((one.ended or end) - one.began, 0) for one in records),
            mtbf_seconds=(wall - self._unattended) / len(records) if records else None,
            failures_by_cause=_counted(one.cause or "unknown" for one in records),
            failures_by_node=_counted(node for one in records for node in one.culprits),
            phase_seconds=_phase_seconds([one.phases for one in records if one.phases]),
            resizes=state.elasticity.resize_count,
            incidents=records,
        )
        return GoodputReport(
            ledger, state, tracker.spans, node_spans, [*self._sizes], {**self._machines}
        )


def _add_up(spans: Iterable[Span], so_far: Callable[[float], float]) -> dict[Part, float]:
    totals = dict.fromkeys(PARTS, 0.0)
    for span in spans:
        amount = so_far(span.end) - so_far(span.start)
        totals[span.part] += amount * (1 - span.stalled)
        totals["checkpoint"] += amount * span.stalled
    return totals


def _node_time(tracker: SpanTracker, node_spans: Sequence[NodeSpan]) -> dict[Part, float]:
    following = [one for one in node_spans if one.part == "as the job"]
    changes = sorted([(one.start, 1) for one in following] + [(one.end, -1) for one in following])
    times, counts = [time for time, _ in changes], list(accumulate(by for _, by in changes))
    areas = (nodes * (b - a) for nodes, (a, b) in zip(counts, pairwise(times), strict=False))
    sums = [0.0, *accumulate(areas)]

    def so_far(time: float) -> float:
        at = bisect_right(times, time) - 1
        return sums[at] + counts[at] * (time - times[at]) if at >= 0 else 0.0

    totals = _add_up(tracker.spans, so_far)
    for span in node_spans:
        if span.part != "as the job":
            totals[span.part] += span.end - span.start
    return totals


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _phase_seconds(healed: Sequence[dict[str, float]]) -> dict[str, dict[str, float]]:
    rows = [{**phases, "total": sum(phases.values())} for phases in healed]
    return {
        phase: {f"p{rank}": percentile([row[phase] for row in rows], rank) for rank in (50, 90)}
        for phase in (PHASES if rows else ())
    }


def percentile(values: Sequence[float], rank: float) -> float:
    """Return a percentile, interpolated between two values as NumPy does."""
    ordered = sorted(values)
    below, beyond = divmod((len(ordered) - 1) * rank / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * beyond
