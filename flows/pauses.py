"""Pauses a job when its flow run is paused or suspended. Either way its controller stays alive."""

from datetime import UTC, datetime
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run
from prefect.states import Paused, Running, State

from regrow.core.job import events as ev
from regrow.core.recovery.pausing import REFUSED
from regrow.infra.controller.controller import Controller

PAUSED = "the run is paused in Prefect"
RESUMED = "the run is resumed"
TIMED_OUT = "the pause has timed out, so training goes on"
_NO_TRAINING = "A governor cannot be paused. Pause or stop its jobs."


class PauseFollower:
    """Keeps a job paused for as long as its flow run is."""

    def __init__(self, job: Controller, client: SyncPrefectClient, *, trains: bool) -> None:
        self._job, self._client, self._trains = job, client, trains
        self._is_shown = False  # a successor's run knows nothing of its predecessor's pause

    def follow(self, state: State[Any]) -> bool:
        """Align the job with its flow run's `state`, and return whether the run is paused."""
        pause = self._job.state.pause
        if state.is_paused() and not self._trains:
            self._client.set_flow_run_state(flow_run.id, Running(message=_NO_TRAINING), force=True)
        elif state.is_paused() and self._is_shown and not pause:  # the job has ended it
            self._client.set_flow_run_state(flow_run.id, Running(message=REFUSED), force=True)
            self._is_shown = False
        elif state.is_paused():
            timeout = state.state_details.pause_timeout
            until = timeout.timestamp() if timeout else None
            # Resume would ask for a second process, and be refused if there is no deployment.
            if state.state_details.pause_reschedule:
                self._show(until)
            self._is_shown = True
            if not pause:
                self._job.record(ev.PauseRequested(reason=PAUSED, until=until))
        elif pause and (not self._is_shown or _is_marked_dead(state)):
            self._show(pause.until)
            self._is_shown = True
        else:
            if pause:
                self._job.record(ev.PauseEnded(reason=TIMED_OUT if state.is_failed() else RESUMED))
            self._is_shown = False
            return False
        return True

    def _show(self, until: float | None) -> None:
        timeout = None if until is None else datetime.fromtimestamp(until, UTC)
        paused: State[Any] = Paused(pause_expiration_time=timeout, message="its nodes are kept")
        self._client.set_flow_run_state(flow_run.id, paused, force=True)


def _is_marked_dead(state: State[Any]) -> bool:
    return state.is_crashed() or state.name == "AwaitingRetry"
