"""Each incident as a story: what was seen, who was to blame and what was done."""

from typing import Literal

from regrow.core import diagnosis, fault_signs
from regrow.core import events as ev
from regrow.core.model import Model
from regrow.core.narrate import narrate
from regrow.core.state import JobState
from regrow.core.text import one_line

_LONGEST_STORY = 30
_LONGEST_LINE = 400
_TOLD = (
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


class Story(Model):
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
    rung: ev.Rung | None = None
    steps_redone: int | None = None
    own_loop: bool = False  # the script's steps were seen, and it resumed by its own means
    phases: dict[str, float] = {}  # in seconds; `resume` lasts until a new step has ended
    evidence: str = ""
    events: list[tuple[float, str]] = []


class Chronicle:
    def __init__(self) -> None:
        self.stories: list[Story] = []

    def add(self, event: ev.Event, before: JobState, after: JobState, last_heard: float) -> None:
        if after.incidents.current and not before.incidents.current:
            self._open(after)
        elif before.incidents.current and self.stories[-1].outcome == "open":
            self._go_on(event, before, last_heard)
        elif before.health.dispute and not after.health.dispute and self.stories:
            self._settle(event, before.health.dispute)

    def _open(self, state: JobState) -> None:
        assert state.incidents.current
        signs, incident = state.generation.signs, state.incidents.current
        reason = fault_signs.describe(diagnosis.likeliest(signs))
        self.stories.append(
            Story(
                number=state.incidents.count,
                began=incident.began,
                step=incident.step,
                reason=reason,
            )
        )
        for sign in sorted([*state.generation.signals[-3:], *signs], key=lambda one: one.time):
            self._tell(sign, state)

    def _go_on(self, event: ev.Event, state: JobState, last_heard: float) -> None:
        story = self.stories[-1]
        if isinstance(event, _TOLD):
            self._tell(event, state)
        match event:
            case ev.Diagnosed():
                # What has failed the job says more than what began the incident.
                if story.cause is None or event.action == "fail":
                    self._change(cause=event.cause, action=event.action, reason=event.reason)
                    self._change(remedy=None)
                if event.evidence not in story.evidence:
                    self._change(evidence=f"{story.evidence}\n{event.evidence}".strip("\n"))
                self._blame(event.node)
            case ev.NodesPlaced():
                self._change(remedy=event.reason)
            case ev.StateRestored():
                self._change(rung=event.rung)
            case ev.StepsBegan():
                self._change(own_loop=True, steps_redone=max(event.reached + 1 - event.step, 0))
                rung = "storage" if event.step else "new"
                self._change(rung=story.rung if state.generation.read_back else rung)
            case ev.Recovered():
                phases = {
                    "detect": event.detect_seconds,
                    "replace": event.replace_seconds,
                    "resume": event.resume_seconds,
                }
                ended = story.began + sum(phases.values())
                self._change(outcome="healed", ended=ended, phases=phases)
                self._change(steps_redone=event.steps_redone)
            case ev.JobEnded() | ev.JobStarted():
                ended = event.time if isinstance(event, ev.JobEnded) else last_heard
                self._change(outcome="unhealed", ended=ended)

    def _settle(self, event: ev.Event, dispute: ev.Dispute) -> None:
        """Whose fault wrong numbers were is known only once their step has been made again."""
        if isinstance(event, ev.NodeLost | ev.Cleared) and self.stories[-1].cause == dispute.cause:
            self._add_line(event)
            self._change(culprits=[event.node] if isinstance(event, ev.NodeLost) else [])

    def _tell(self, event: ev.Event, state: JobState) -> None:
        self._add_line(event)
        if isinstance(event, ev.NodeLost) and event.node in state.members:
            self._blame(event.node)

    def _add_line(self, event: ev.Event) -> None:
        """Of a long story the beginning is kept, and the latest lines."""
        lines = [*self.stories[-1].events, (event.time, one_line(narrate(event), _LONGEST_LINE))]
        if len(lines) > _LONGEST_STORY:
            del lines[_LONGEST_STORY // 2]
        self._change(events=lines)

    def _blame(self, node: str | None) -> None:
        if node and node not in (culprits := self.stories[-1].culprits):
            self._change(culprits=[*culprits, node])

    def _change(self, **changes: object) -> None:
        self.stories[-1] = self.stories[-1].model_copy(update=changes)
