"""Closes the flow run of a dead controller, which Prefect would show as Running forever."""

import contextlib
import threading
from collections.abc import Callable
from datetime import datetime
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

DIED = "its controller has died"
_RETRY_SECONDS = 10.0


def run_of(link: str) -> UUID:
    """Return the id of the flow run that a link leads to."""
    return UUID(link.rpartition("/")[2])


def close_run(client: SyncPrefectClient, run_id: UUID, message: str = DIED) -> None:
    """Mark a dead flow run and its tasks as crashed.

    Only workers run hooks, so this causes no restart.
    """
    with contextlib.suppress(ObjectNotFound):  # it was another server's
        state = client.read_flow_run(run_id).state
        if state and state.is_cancelling():
            client.set_flow_run_state(run_id, Cancelled(message=message))
        elif state and not state.is_final():
            client.set_flow_run_state(run_id, Crashed(message=message))
        close_tasks(client, run_id)


def close_link(link: str, message: str) -> None:
    """Close the dead flow run that a link leads to."""
    with get_client(sync_client=True) as client:
        close_run(client, run_of(link), message)


def close_tasks(client: SyncPrefectClient, run_id: UUID, before: datetime | None = None) -> None:
    """Mark a flow run's unfinished tasks as crashed, or only those last updated `before` a time."""
    unfinished = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING]
    wanted = filters.TaskRunFilter(
        flow_run_id=filters.TaskRunFilterFlowRunId(any_=[run_id]),
        state=filters.TaskRunFilterState(type=filters.TaskRunFilterStateType(any_=unfinished)),
    )
    for task in client.read_task_runs(task_run_filter=wanted):
        if not before or (task.state and task.state.timestamp < before):
            client.set_task_run_state(task.id, Crashed(message=DIED), force=True)


def retry_until_reachable(
    work: Callable[[SyncPrefectClient], None], until: threading.Event
) -> None:
    """Call `work` again until the server answers or `until` is set. Run it in its own thread."""
    while True:
        with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            work(client)
            return
        if until.wait(_RETRY_SECONDS):
            return
