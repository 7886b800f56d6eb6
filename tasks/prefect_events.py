"""Forwards journal events to Prefect, as events for automations and as lines of the run's log."""

import logging
from typing import Any

from prefect import get_run_logger
from prefect.events import emit_event

from regrow.core.common.text import one_line, printable
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.infra.controller.controller import Controller
from regrow.infra.state import journal

_LONGEST_MESSAGE = 1000
_EVENTS: dict[type[ev.Event], str] = {
    ev.Diagnosed: "job.fault",
    ev.TakenOver: "job.taken-over",
    ev.Recovered: "job.recovered",
    ev.Resized: "job.resized",
    ev.NodeDelayed: "node.delayed",
    ev.NodeWarned: "node.warned",
    ev.Suspected: "node.slow",
    ev.CheckpointFailed: "checkpoint.failed",
}
_WARNINGS = (
    *_EVENTS,
    ev.Notice,
    ev.SignalSeen,
    ev.Waiting,
    ev.CheckpointSkipped,
    ev.StopRequested,
    ev.NodeLost,
    ev.NodeGivenUp,
    ev.NodeRecalled,
    ev.TimeoutLengthened,
    ev.WitnessWanted,
    ev.LinksProbed,
)
_INFO = (
    ev.JobStarted,
    ev.NodeLaunched,
    ev.NodeRebooted,
    ev.StateRestored,
    ev.StepsBegan,
    ev.SizePinned,
    ev.JobEnded,
    ev.Recovered,
    ev.Resized,
    ev.ScaleRequested,
    ev.GrowthHeld,
    ev.Cleared,
    ev.SaveRequested,
    ev.PauseRequested,
    ev.PauseEnded,
)


def announce(name: str, job: str, message: str, **payload: Any) -> None:
    """Queue the Prefect event `regrow.NAME`. It does not block while the server is down."""
    emit_event(
        event=f"regrow.{name}",
        resource={"prefect.resource.id": f"regrow.job.{job}", "prefect.resource.name": job},
        payload={**payload, "job": job, "message": one_line(message, _LONGEST_MESSAGE)},
    )


class EventForwarder:
    """Reads a job's journal, and forwards this run's events to Prefect."""

    def __init__(self, job: Controller) -> None:
        self._job = job
        self._reader = journal.JournalReader(job.folder.journal)
        self._reader.offset = job.journal_offset
        self._delay = ""

    def catch_up(self) -> None:
        """Forward the events that were recorded since the last call."""
        for event in self._reader.read():
            if isinstance(event, ev.NodeDelayed):  # a thousand nodes may wait for one reason
                if event.reason == self._delay:
                    continue
                self._delay = event.reason
            self._forward(event)

    def _forward(self, event: ev.Event) -> None:
        if type(event) in (*_INFO, *_WARNINGS):
            level = logging.INFO if isinstance(event, _INFO) else logging.WARNING
            get_run_logger().log(level, "%s", printable(narrate(event)))
        name = _EVENTS.get(type(event))
        if isinstance(event, ev.JobEnded):
            name = f"job.{'failed' if event.outcome == 'refused' else event.outcome}"
        if name:
            payload = event.model_dump(mode="json", exclude={"kind", "evidence"})
            announce(name, self._job.spec.name, narrate(event), **payload, url=self._job.state.url)
