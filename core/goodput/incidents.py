"""Keeps a record of each incident: what was seen, which node was at fault and what was done."""

from typing import Literal

from regrow.core.common.model import Model
from regrow.core.common.text import one_line
from regrow.core.job import events as ev
from regrow.core.job import fault_signs
from regrow.core.job.narrate import narrate
from regrow.core.job.state import JobState
from regrow.core.recovery import diagnosis

_MAX_LINES = 30
_MAX_LINE_LENGTH = 400
_SHOWN = (
    ev.NodeLost,
    ev.WorkerFailed,
    ev.SignalSeen,
    ev.Diagnosed,
    ev.WitnessWanted,
    ev.LinksProbed,
    ev.Waiting,
    ev.SaveRequested,
    ev.NodesPlaced,
    ev.StateRestored,
    ev.StepsBegan,
    ev.CheckpointSkipped,
    ev.Notice,
)


class IncidentRecord(Model):
    """One incident, as the report shows it."""

    number: int
    began: float
    ended: float | None = None
    outcome: Literal["open", "healed", "unhealed"] = "open"
    step: int
    reason: str
    cause: ev.Cause | None = None
    action: str | None = None
    culprits: list[str] = []  # none, if the fault is the job's own
    remedy: str | None = None
    rung: ev.Tier | None = None  # the tier that the state came from; the report has this key
    steps_redone: int | None = None
    own_loop: bool = False  # the script's steps were seen, and it resumed by its own means
    phases: dict[str, float] = {}  # in seconds; `resume` lasts until a new step has ended
    evidence: str = ""
    events: list[tuple[float, str]] = []


class IncidentTracker:
    """Builds the incident records from a journal's events."""

    def __init__(self) -> None:
        self.records: list[IncidentRecord] = []

    def add(self, event: ev.Event, before: JobState, after: JobState, last_seen: float) -> None:
        if after.incidents.current and not before.incidents.current:
            self._open(after)
        elif before.incidents.current and self.records[-1].outcome == "open":
            self._update(event, before, last_seen)
        elif before.health.dispute and not after.health.dispute and self.records:
            self._settle(event, before.health.dispute)

    def _open(self, state: JobState) -> None:
        assert state.incidents.current
        signs, incident = state.generation.signs, state.incidents.current
        reason = fault_signs.describe(diagnosis.likeliest(signs))
        self.records.append(
            IncidentRecord(
                number=state.incidents.count,
                began=incident.began,
                step=incident.step,
                reason=reason,
            )
        )
        for sign in sorted([*state.generation.signals[-3:], *signs], key=lambda one: one.time):
            self._show(sign, state)

    def _update(self, event: ev.Event, state: JobState, last_seen: float) -> None:
        record = self.records[-1]
        if isinstance(event, _SHOWN):
            self._show(event, state)
        match event:
            case ev.Diagnosed():
                # What has failed the job says more than what began the incident.
                if record.cause is None or event.action == "fail":
                    self._change(cause=event.cause, action=event.action, reason=event.reason)
                    self._change(remedy=None)
                if event.evidence not in record.evidence:
                    self._change(evidence=f"{record.evidence}\n{event.evidence}".strip("\n"))
                self._blame(event.node)
            case ev.NodesPlaced():
                self._change(remedy=event.reason)
            case ev.StateRestored():
                self._change(rung=event.rung)
            case ev.StepsBegan():
                self._change(own_loop=True, steps_redone=max(event.reached + 1 - event.step, 0))
                tier = "storage" if event.step else "new"
                self._change(rung=record.rung if state.generation.read_back else tier)
            case ev.Recovered():
                phases = {
                    "detect": event.detect_seconds,
                    "replace": event.replace_seconds,
                    "resume": event.resume_seconds,
                }
                ended = record.began + sum(phases.values())
                self._change(outcome="healed", ended=ended, phases=phases)
                self._change(steps_redone=event.steps_redone)
            case ev.JobEnded() | ev.JobStarted():
                ended = event.time if isinstance(event, ev.JobEnded) else last_seen
                self._change(outcome="unhealed", ended=ended)

    def _settle(self, event: ev.Event, dispute: ev.Dispute) -> None:
        """Name the culprit of wrong numbers, which is known only once their step has been run
        again.
        """
        if isinstance(event, ev.NodeLost | ev.Cleared) and self.records[-1].cause == dispute.cause:
            self._add_line(event)
            self._change(culprits=[event.node] if isinstance(event, ev.NodeLost) else [])

    def _show(self, event: ev.Event, state: JobState) -> None:
        self._add_line(event)
        if isinstance(event, ev.NodeLost) and event.node in state.members:
            self._blame(event.node)

    def _add_line(self, event: ev.Event) -> None:
        """Add a line to the timeline. A long one keeps its beginning and its latest lines."""
        lines = [*self.records[-1].events, (event.time, one_line(narrate(event), _MAX_LINE_LENGTH))]
        if len(lines) > _MAX_LINES:
            del lines[_MAX_LINES // 2]
        self._change(events=lines)

    def _blame(self, node: str | None) -> None:
        if node and node not in (culprits := self.records[-1].culprits):
            self._change(culprits=[*culprits, node])

    def _change(self, **changes: object) -> None:
        self.records[-1] = self.records[-1].model_copy(update=changes)
