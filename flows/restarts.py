"""Restarts a deployment's run after its controller has died.

Each deployment run writes a run request, which lasts until some process reports an end for it.
Prefect may retry the same flow run. Otherwise a restart is a new flow run: a worker marks a run
Crashed both before and after its hooks, so a hook cannot schedule the same run again.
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

from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.core.recovery.run_requests import STEADY_SECONDS, RunRequest, giving_up
from regrow.flows import dead_runs
from regrow.flows.node_pool import in_background
from regrow.flows.outcomes import final_state, outcome_of, refusal
from regrow.infra.jobs import run_requests
from regrow.infra.providers.base import ProviderError
from regrow.infra.state.home import is_locked, take_lock

CANCELLED = "the run was cancelled in Prefect"
_SUPERSEDED = "another run has taken its job over"
_RESTART = "regrow-restart"
_POLL_SECONDS = 2.0
_PROBE_SECONDS = 0.2
# How long a live process may be in each state before it has locked its run request.
_RUNNING_GRACE = timedelta(seconds=10)
_PENDING_GRACE = timedelta(minutes=5)


@dataclass
class RunAttempt:
    """One process's attempt to carry out a run request."""

    request: RunRequest | None = None  # None outside a deployment
    begun: bool = False  # what is done once, such as starting over, has been done
    automatic_since: float | None = None  # the request's start, unless a person asked for this try

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    @property
    def jobs(self) -> Sequence[str]:
        """The jobs that the request has begun so far."""
        return self.request.jobs if self.request else ()

    def must_respect(self, ended: ev.JobEnded) -> bool:
        """Return whether a job ended during this request, so that no restart may undo that."""
        return self.automatic_since is not None and ended.time > self.automatic_since

    def update(self, **changes: Any) -> None:
        """Change fields of the run request, and store it."""
        with self._lock:
            if self.request:
                self.request = self.request.model_copy(update=changes)
                run_requests.write(self.request)

    def begin(self, job: str) -> None:
        """Record that the request has begun a job."""
        self.update(jobs=tuple(dict.fromkeys([*self.jobs, job])))

    def end(self) -> None:
        """Delete the run request, so that nothing restarts it."""
        with self._lock:
            if self.request:
                run_requests.delete(self.request.id)
            self.request = None


def as_run_request(work: Callable[[RunAttempt], State[Any]]) -> State[Any]:
    """Run a flow's body under a run request, which stays stored unless `work` returns."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    if not (run := context.flow_run).deployment_id:
        return work(RunAttempt())
    try:
        return _run_request(context, run, work)
    except BadInput as error:
        return refusal(error)


def _run_request(
    context: FlowRunContext, run: FlowRun, work: Callable[[RunAttempt], State[Any]]
) -> State[Any]:
    request_id = _request_id(run)
    with run_requests.exclusively():
        lock, request = (
            take_lock(run_requests.lock_path(request_id), _PROBE_SECONDS),
            run_requests.read(request_id),
        )
    if not lock:
        if request and request.runs[-1] != str(run.id):
            return _superseded()
        get_run_logger().warning("This run's first process still controls the job, and goes on.")
        raise Abort("the run is alive")  # the only way out that leaves its state to that process
    with lock:
        attempt = RunAttempt()
        with get_client(sync_client=True) as client:
            state = _load_history(client, run, context.start_time, request, attempt)
        if not state:
            steady = threading.Timer(STEADY_SECONDS, partial(attempt.update, crashes=0))
            steady.daemon = True
            steady.start()
            state = work(attempt)
        attempt.end()
        run_requests.delete(request_id)
        return state


def _load_history(
    client: SyncPrefectClient,
    run: FlowRun,
    began: datetime,
    request: RunRequest | None,
    attempt: RunAttempt,
) -> State[Any] | None:
    """Fill in `attempt` from earlier attempts, or return the final state if the request is over."""
    history = client.read_flow_run_states(run.id) if run.run_count > 1 else []
    history.sort(key=lambda state: state.timestamp)
    sent = max((at for at, state in enumerate(history) if state.is_scheduled()), default=0)
    before = [state for state in history[:sent] if not state.is_scheduled()]
    asked = bool(before) and _is_reported_end(before[-1])  # Retry, on a run that had ended cleanly
    is_restart = _request_id(run) != str(run.id)
    if history:
        close = partial(dead_runs.close_tasks, run_id=run.id, before=began)
        in_background(dead_runs.retry_until_reachable, close, threading.Event())
    if reports := [state for state in history[sent:] if _is_reported_end(state)]:
        last = reports[-1]  # its first process ended while this one was starting
        return State(type=last.type, name=last.name, message=last.message)
    if is_restart and not (request or history):
        return _superseded()

    refusals = sum(_is_reported_end(state) and outcome_of(state) == "refused" for state in history)
    attempt.begun = bool(request.jobs) if request else is_restart or run.run_count - 1 > refusals
    if attempt.begun and not asked:
        attempt.automatic_since = (run.start_time or began).timestamp()
    if request and not asked:
        request = run_requests.after_crash(request) if request.taken_up else request
        if run_requests.is_superseded(request):
            return _superseded()
        if ended := _final_outcome(request, client, run):
            run_requests.finish(request, ended)
            return final_state(ended)
    else:
        request = RunRequest(id=_request_id(run))
    attempt.request = request.assigned_to(str(run.id), taken_up=True)
    attempt.update()
    return None


def _is_reported_end(state: State[Any]) -> bool:
    """Return whether the flow itself has reported this end."""
    return state.is_final() and not state.is_crashed()


def _request_id(run: FlowRun) -> str:
    kind, _, rest = (run.idempotency_key or "").partition(" ")
    return str(UUID(rest.partition(" ")[0]) if kind == _RESTART else run.id)


def _superseded() -> State[Any]:
    return Cancelled(name="Superseded", message=_SUPERSEDED)


def _final_outcome(
    request: RunRequest, client: SyncPrefectClient, run: FlowRun
) -> ev.JobEnded | None:
    several_jobs = client.read_flow(run.flow_id).name == "retrain"
    return run_requests.final_outcome(request, several_jobs=several_jobs) or giving_up(request)


def after_death(_flow: Any, run: FlowRun, _state: Any) -> None:
    """Restart or end the request of a flow run that has crashed or was cancelled.

    A worker calls this hook in a new process, also when it has killed a cancelled run after 30 s.
    """
    if run_requests.read(request_id := _request_id(run)):
        with get_client(sync_client=True) as client:
            _restart_or_end(client, request_id)


def supervise() -> None:
    """Keep restarting the runs that have died together with their worker, which no hook sees."""
    threads: dict[str, threading.Thread] = {}
    while True:
        threads = {key: thread for key, thread in threads.items() if thread.is_alive()}
        for request in run_requests.orphaned():
            if request.id not in threads:  # a thread each, as nodes may take long to save
                threads[request.id] = in_background(_supervise_one, request.id)
        time.sleep(_POLL_SECONDS)


def _supervise_one(request_id: str) -> None:
    try:
        with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            _restart_or_end(client, request_id)
    except (BadInput, ProviderError) as error:
        logging.getLogger("prefect.workers").error("The run %s: %s", request_id, error)
        time.sleep(_PENDING_GRACE.total_seconds())


def _restart_or_end(client: SyncPrefectClient, request_id: str) -> None:
    """Restart or end a run request that no process holds."""
    with run_requests.exclusively():
        if not (request := run_requests.read(request_id)) or is_locked(
            run_requests.lock_path(request_id)
        ):
            return
        try:
            run = client.read_flow_run(UUID(request.runs[-1]))
        except ObjectNotFound:
            run_requests.delete(request_id)
            return
        if not (state := run.state) or _may_be_starting(state):
            return
        if run_requests.is_superseded(request):
            dead_runs.close_run(client, run.id, f"{dead_runs.DIED}, and {_SUPERSEDED}")
            run_requests.delete(request_id)
            return
        request = run_requests.after_crash(request)
        ended = (
            _cancellation(state)
            or _final_outcome(request, client, run)
            or _restart(client, run, request)
        )
    if ended:
        run_requests.finish(request, ended)
        if not _is_reported_end(state):
            client.set_flow_run_state(run.id, final_state(ended), force=True)
        dead_runs.close_tasks(client, run.id)


def _may_be_starting(state: State[Any]) -> bool:
    if not (state.is_running() or state.is_paused() or state.is_pending()):
        return state.is_scheduled()
    grace = _PENDING_GRACE if state.is_pending() else _RUNNING_GRACE
    return datetime.now(UTC) < state.timestamp + grace


def _cancellation(state: State[Any]) -> ev.JobEnded | None:
    if state.is_cancelling() or state.is_cancelled():
        return ev.JobEnded(outcome="stopped", reason=CANCELLED)
    if _is_reported_end(state):
        return ev.JobEnded(outcome="failed", reason=f"its run is {state.name} in Prefect")
    return None


def _restart(client: SyncPrefectClient, dead: FlowRun, request: RunRequest) -> ev.JobEnded | None:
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
                idempotency_key=f"{_RESTART} {request.id} {dead.id} {dead.run_count}",
            )
            run_requests.write(request.assigned_to(str(successor.id), taken_up=False))
            return None
    return ev.JobEnded(outcome="failed", reason=f"{dead_runs.DIED}, and its deployment is gone")
