"""Cuts a job's wall time into spans, each of which goes to one part of the ledger."""

from itertools import pairwise
from typing import Literal, NamedTuple

from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.job.status import state_of

Part = Literal[
    "kept",
    "start_up",
    "detect",
    "replace",
    "resume",
    "redone",
    "checkpoint",
    "resize",
    "waiting",
    "idle_spares",
]
# A step that is under way counts as kept, for as long as nobody would take it for a hang.
_USUAL_STEPS, _MIN_OVERDUE_SECONDS = 10, 10.0


class Span(NamedTuple):
    """A period of wall time that belongs to one part of the ledger."""

    start: float
    end: float
    part: Part
    stalled: float = 0.0  # the share of it that went to snapshots and checkpoints, a bit at a time
    steps: tuple[float, float] = (0, 0)  # if it is kept: the steps at whose ends it begins and ends


class SpanTracker:
    """Builds the spans from a journal's events.

    A step counts as kept the first time that it is made, and as redone work after that. The first
    time also counts as redone while the step is lost and has not been made again.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.step = 0  # the last that the job still has, as of the last generation that has ended
        self.knows_steps = False
        self.overdue = 0.0  # since the last step ended, if the next is long overdue
        self._reached = 0  # the highest step, likewise
        self._stored = 0
        self._own_loop = False  # so what it has stored shows only when it resumes
        self._part: Part | None = None  # None between runs
        self._since = 0.0
        self._samples: list[
            ev.ProgressSample
        ] = []  # of the running generation, from its restored state on
        self._cut_short: int | None = None  # the span of the step that the last fault came in

    def add(self, event: ev.Event, before: JobState, after: JobState, last_seen: float) -> None:
        if isinstance(event, ev.WithProgress):
            self._note(event.tally or _implied_sample(event, before))
        self._stored = _stored_step(event, self._stored)
        match event:
            case ev.JobStarted() if before.started and not before.ended:
                self._wind_down(last_seen, None)
                self._switch(last_seen, "waiting")
            case ev.JobEnded():
                self._end_run(event, after.progress.checkpoint)
            case ev.StateRestored() if not event.own_loop:
                self._begin_steps(event, event.step)
            case ev.StepsBegan() if after.running:
                # Until now it was taken to be training since its workers started.
                self._part = "start_up" if self._part == "kept" else self._part
                self._begin_steps(event, event.step)
                self._reached = max(self._reached, event.reached)
            case ev.StepsFlowing(step=int(step)) if not self._samples:
                self._begin_steps(event, step)
            case ev.GenerationEnded():
                self._end_in_fault(before)
            case ev.RanksPaused():
                # An unprotected script stands still from the moment that it is told to save.
                resize = before.elasticity.resize
                requested_at = resize.plan.time if resize else event.time
                self._switch(self._end_steps() or requested_at, "resize")
        if not (self._samples or after.ended) and (part := _part_of(after)) != self._part:
            self._switch(event.time, part)

    def until(self, now: float, sample: ev.ProgressSample | None) -> "SpanTracker":
        """Return a copy whose spans reach up to `now`."""
        copy = SpanTracker()
        vars(copy).update(vars(self), spans=[*self.spans], _samples=[*self._samples])
        copy._note(sample)
        if len(samples := copy._samples) > 1:
            first, last = samples[0], samples[-1]
            usual = (last.time - first.time) / (last.step - first.step)
            if now - last.time > max(_USUAL_STEPS * usual, _MIN_OVERDUE_SECONDS):
                copy.overdue = now - last.time
            under_way: Part = "redone" if last.step < copy._reached else "kept"
            copy._switch(copy._end_steps(), "waiting" if copy.overdue else under_way)
        copy._switch(now, None)
        copy.spans = [part for span in copy.spans for part in _cut_at(span, copy.step)]
        return copy

    def _note(self, sample: ev.ProgressSample | None) -> None:
        last = self._samples[-1] if self._samples else None
        if last and sample and sample.generation == last.generation and sample.step > last.step:
            self._samples.append(sample)

    def _switch(
        self, time: float, part: Part | None, stalled: float = 0.0, steps: tuple[int, int] = (0, 0)
    ) -> None:
        """End the current part at `time`, and begin `part`.

        A clock that was set back makes no span.
        """
        if self._part and time > self._since:
            self.spans.append(Span(self._since, time, self._part, stalled, steps))
        self._since, self._part = max(time, self._since), part

    def _begin_steps(self, event: ev.GenerationEvent, step: int) -> None:
        if self._cut_short is not None and step > self._reached:  # a survivor had finished it
            span = self.spans[self._cut_short]
            self.spans[self._cut_short] = span._replace(part="kept", steps=(self._reached, step))
        self._cut_short, self.knows_steps = None, True
        self._own_loop = isinstance(event, ev.StepsBegan)
        self.step, self._reached = step, max(self._reached, step)
        self._samples = [ev.ProgressSample(generation=event.generation, step=step, time=event.time)]

    def _end_steps(self) -> float:
        """Close the generation's steps. Return when the last ended, or 0 if none is reported."""
        samples, self._samples = self._samples, []
        if not samples:
            return 0.0
        samples[0] = samples[0].model_copy(update={"time": _first_step_began(samples)})
        self._switch(samples[0].time, self._part)
        for first, last in pairwise(samples):
            seconds = last.time - first.time
            stalled = (last.stall_seconds - first.stall_seconds) / seconds if seconds > 0 else 0.0
            stalled = min(max(stalled, 0.0), 1.0)
            old = min(max((self._reached - first.step) / (last.step - first.step), 0), 1)
            self._part = "redone"
            self._switch(first.time + old * seconds if old else self._since, "kept", stalled)
            self._switch(last.time, "kept", stalled, (max(first.step, self._reached), last.step))
        self.step, self._reached = samples[-1].step, max(self._reached, samples[-1].step)
        return self._since

    def _end_run(self, event: ev.JobEnded, saved: ev.CheckpointSaved | None) -> None:
        self._wind_down(event.time, saved)
        if event.outcome != "succeeded" and not self._own_loop:
            self.step = min(self.step, self._stored)
        # Until somebody runs it again, a job that has failed is down.
        self._switch(event.time, "waiting" if event.outcome == "failed" else None)

    def _end_in_fault(self, state: JobState) -> None:
        sign, spans = state.generation.signs[0], None
        if last_step := self._end_steps():
            self._switch(last_step, "redone")
            spans = len(self.spans)
        self._switch(sign.time - sign.silent_seconds, "detect")
        if spans is not None:
            self._cut_short = spans if spans < len(self.spans) else None

    def _wind_down(self, end: float, saved: ev.CheckpointSaved | None) -> None:
        if not (last_step := self._end_steps()):
            return
        self._switch(last_step, "start_up")
        if saved and last_step < saved.time <= end:
            self._switch(saved.time - saved.seconds, "checkpoint")
            self._switch(saved.time, "start_up")


def _stored_step(event: ev.Event, before: int) -> int:
    match event:
        case ev.CheckpointSaved() | ev.StateRestored(rung="storage"):
            return event.step
    return before


def _cut_at(span: Span, step: int) -> list[Span]:
    """Split a span so that its steps beyond `step`, which are lost, count as redone."""
    first, last = span.steps
    if last <= max(step, first):
        return [span]
    cut = span.start + (span.end - span.start) * max(step - first, 0) / (last - first)
    parts = [span._replace(end=cut), span._replace(start=cut, part="redone")]
    return [one for one in parts if one.end > one.start]


def _part_of(state: JobState) -> Part:
    if state.phase == "training":
        return "kept"
    if state_of(state, controlled=True) == "waiting":
        return "waiting"
    if state.phase == "detecting":
        return "detect"
    if state.incidents.current and not state.fatal_diagnosis:
        return "replace" if state.phase == "placing" else "resume"
    return "resize" if state.elasticity.resize else "start_up"


def _implied_sample(event: ev.Event, state: JobState) -> ev.ProgressSample | None:
    """Infer a progress sample, for the journals of releases that wrote none."""
    flowing = isinstance(event, ev.StepsFlowing) or state.phase == "training"
    if flowing and isinstance(event, ev.StepsFlowing | ev.GenerationEnded | ev.JobEnded):
        signs = state.generation.signs
        time = signs[0].time - signs[0].silent_seconds if signs else event.time
        return ev.ProgressSample(
            generation=state.generation.number, step=event.step or 0, time=time
        )
    return None


def _first_step_began(samples: list[ev.ProgressSample]) -> float:
    """When training began. Extra time in the first steps, such as compiling, is start-up."""
    if len(samples) < 3:
        return samples[0].time
    restored, first, last = samples[0], samples[1], samples[-1]
    later = (last.time - first.time) - (last.stall_seconds - first.stall_seconds)
    usual = later / (last.step - first.step) * (first.step - restored.step)
    return max(restored.time, first.time - first.stall_seconds - usual)
