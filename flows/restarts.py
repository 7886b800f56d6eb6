"""A deployment's run after its controller has died: Prefect's retry of it, or a restart.

A restart is a new flow run. A worker marks a run Crashed both before and after its hooks, so a hook
cannot schedule the same run again.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.logging import get_run_logger
from prefect.states import Cancelled, State

from regrow.core import events as ev
from regrow.core.errands import STEADY_SECONDS, Errand, giving_up
from regrow.core.errors import BadInput
from regrow.flows import dead_runs
from regrow.flows.outcomes import final_state, outcome_of, refusal
from regrow.flows.pool import in_background
from regrow.infra import errands
from regrow.infra.home import is_locked, take_lock
from regrow.infra.providers.base import ProviderError

CANCELLED = "the run was cancelled in Prefect"
_SUPERSEDED = "another run has taken its job over"
_RESTART = "regrow-restart"
_LOOK_SECONDS = 2.0
_PROBE_SECONDS = 0.2
# How long a live process may be in each state before it has taken its errand's lock.
_RUNNING_GRACE = timedelta(seconds=10)
_PENDING_GRACE = timedelta(minutes=5)


@dataclass
class Turn:
    """One process's part in an errand."""

    errand: Errand | None = None  # None outside a deployment
    begun: bool = False  # what is done once, such as starting over, has been done
    unasked_since: float | None = None  # the errand's start, unless a person has asked for this try

    def __post_init__(self) -> None:
        self._changing = threading.Lock()

    @property
    def jobs(self) -> Sequence[str]:
        return self.errand.jobs if self.errand else ()

    def must_respect(self, ended: ev.JobEnded) -> bool:
        return self.unasked_since is not None and ended.time > self.unasked_since

    def note(self, **changes: Any) -> None:
        with self._changing:
            if self.errand:
                self.errand = self.errand.model_copy(update=changes)
                errands.write(self.errand)

    def begin(self, job: str) -> None:
        self.note(jobs=tuple(dict.fromkeys([*self.jobs, job])))

    def end(self) -> None:
        with self._changing:
            if self.errand:
                errands.forget(self.errand.id)
            self.errand = None


def as_errand(work: Callable[[Turn], State[Any]]) -> State[Any]:
    """The body of a flow. If `work` does not return, the errand stays for `after_death`."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    if not (run := context.flow_run).deployment_id:
        return work(Turn())
    try:
        return _take_up(context, run, work)
    except BadInput as error:
        return refusal(error)


def _take_up(
    context: FlowRunContext, run: FlowRun, work: Callable[[Turn], State[Any]]
) -> State[Any]:
    errand_id = _errand_of(run)
    with errands.turn():
        lock, errand = (
            take_lock(errands.lock_of(errand_id), _PROBE_SECONDS),
            errands.read(errand_id),
        )
    if not lock:
        if errand and errand.runs[-1] != str(run.id):
            return _superseded()
        get_run_logger().warning("This run's first process still controls the job, and goes on.")
        raise Abort("the run is alive")  # the only way out that leaves its state to that process
    with lock:
        turn = Turn()
        with get_client(sync_client=True) as client:
            state = _recall(client, run, context.start_time, errand, turn)
        if not state:
            (steady := threading.Timer(STEADY_SECONDS, partial(turn.note, crashes=0))).daemon = True
            steady.start()
            state = work(turn)
        turn.end()
        errands.forget(errand_id)
        return state


def _recall(
    client: SyncPrefectClient, run: FlowRun, began: datetime, errand: Errand | None, turn: Turn
) -> State[Any] | None:
    """Fills in `turn`, or returns the end of an errand that is not to go on."""
    history = client.read_flow_run_states(run.id) if run.run_count > 1 else []
    history.sort(key=lambda state: state.timestamp)
    sent = max((at for at, state in enumerate(history) if state.is_scheduled()), default=0)
    before = [state for state in history[:sent] if not state.is_scheduled()]
    asked = bool(before) and _is_report(before[-1])  # Retry, on a run that had ended in order
    is_restart = _errand_of(run) != str(run.id)
    if history:
        close = partial(dead_runs.close_tasks, run_id=run.id, before=began)
        in_background(dead_runs.insist, close, threading.Event())
    if reports := [state for state in history[sent:] if _is_report(state)]:
        last = reports[-1]  # its first process ended while this one was starting
        return State(type=last.type, name=last.name, message=last.message)
    if is_restart and not (errand or history):
        return _superseded()

    refusals = sum(_is_report(state) and outcome_of(state) == "refused" for state in history)
    turn.begun = bool(errand.jobs) if errand else is_restart or run.run_count - 1 > refusals
    if turn.begun and not asked:
        turn.unasked_since = (run.start_time or began).timestamp()
    if errand and not asked:
        errand = errands.after_crash(errand) if errand.taken_up else errand
        if errands.is_superseded(errand):
            return _superseded()
        if ended := _ending(errand, client, run):
            errands.wind_up(errand, ended)
            return final_state(ended)
    else:
        errand = Errand(id=_errand_of(run))
    turn.errand = errand.given_to(str(run.id), taken_up=True)
    turn.note()
    return None


def _is_report(state: State[Any]) -> bool:
    return state.is_final() and not state.is_crashed()


def _errand_of(run: FlowRun) -> str:
    kind, _, rest = (run.idempotency_key or "").partition(" ")
    return str(UUID(rest.partition(" ")[0]) if kind == _RESTART else run.id)


def _superseded() -> State[Any]:
    return Cancelled(name="Superseded", message=_SUPERSEDED)


def _ending(errand: Errand, client: SyncPrefectClient, run: FlowRun) -> ev.JobEnded | None:
    several_jobs = client.read_flow(run.flow_id).name == "retrain"
    return errands.ending(errand, several_jobs=several_jobs) or giving_up(errand)


def after_death(_flow: Any, run: FlowRun, _state: Any) -> None:
    """A worker calls this in a new process, also when it has killed a cancelled run after 30 s."""
    if errands.read(errand_id := _errand_of(run)):
        with get_client(sync_client=True) as client:
            _settle(client, errand_id)


def supervise() -> None:
    """For what no hook sees: a run that has died together with its worker."""
    looking: dict[str, threading.Thread] = {}
    while True:
        looking = {key: thread for key, thread in looking.items() if thread.is_alive()}
        for errand in errands.unattended():
            if errand.id not in looking:  # a thread each, as nodes may take long to save
                looking[errand.id] = in_background(_look_at, errand.id)
        time.sleep(_LOOK_SECONDS)


def _look_at(errand_id: str) -> None:
    try:
        with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            _settle(client, errand_id)
    except (BadInput, ProviderError) as error:
        logging.getLogger("prefect.workers").error("The run %s: %s", errand_id, error)
        time.sleep(_PENDING_GRACE.total_seconds())


def _settle(client: SyncPrefectClient, errand_id: str) -> None:
    """Restarts or ends an errand that no process has."""
    with errands.turn():
        if not (errand := errands.read(errand_id)) or is_locked(errands.lock_of(errand_id)):
            return
        try:
            run = client.read_flow_run(UUID(errand.runs[-1]))
        except ObjectNotFound:
            errands.forget(errand_id)
            return
        if not (state := run.state) or _may_be_starting(state):
            return
        if errands.is_superseded(errand):
            dead_runs.close_run(client, run.id, f"{dead_runs.DIED}, and {_SUPERSEDED}")
            errands.forget(errand_id)
            return
        errand = errands.after_crash(errand)
        ended = _called_off(state) or _ending(errand, client, run) or _restart(client, run, errand)
    if ended:
        errands.wind_up(errand, ended)
        if not _is_report(state):
            client.set_flow_run_state(run.id, final_state(ended), force=True)
        dead_runs.close_tasks(client, run.id)


def _may_be_starting(state: State[Any]) -> bool:
    if not (state.is_running() or state.is_paused() or state.is_pending()):
        return state.is_scheduled()
    grace = _PENDING_GRACE if state.is_pending() else _RUNNING_GRACE
    return datetime.now(UTC) < state.timestamp + grace


def _called_off(state: State[Any]) -> ev.JobEnded | None:
    if state.is_cancelling() or state.is_cancelled():
        return ev.JobEnded(outcome="stopped", reason=CANCELLED)
    if _is_report(state):
        return ev.JobEnded(outcome="failed", reason=f"its run is {state.name} in Prefect")
    return None


def _restart(client: SyncPrefectClient, dead: FlowRun, errand: Errand) -> ev.JobEnded | None:
    dead_runs.close_run(client, dead.id)
    with contextlib.suppress(ObjectNotFound):
        if dead.deployment_id:
            client.read_deployment(dead.deployment_id)
            successor = client.create_flow_run_from_deployment(
                dead.deployment_id,
                parameters=dead.parameters,
                name=dead.name,
                tags=dead.tags,
                job_variables=dead.job_variables,
                work_queue_name=dead.work_queue_name,
                idempotency_key=f"{_RESTART} {errand.id} {dead.id} {dead.run_count}",
            )
            errands.write(errand.given_to(str(successor.id), taken_up=False))
            return None
    return ev.JobEnded(outcome="failed", reason=f"{dead_runs.DIED}, and its deployment is gone")
