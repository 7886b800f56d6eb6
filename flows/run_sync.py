"""Keeps a job and its Prefect flow run in step: stops and pauses come in, and events go out."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import get_client
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Running, State

from regrow.core.job import events as ev
from regrow.flows import dead_runs, pauses
from regrow.flows.node_pool import in_background
from regrow.flows.restarts import CANCELLED
from regrow.infra.controller.controller import Controller
from regrow.infra.prefect import compat, local_server
from regrow.infra.system.debug_log import LINE_FORMAT
from regrow.tasks import artifacts
from regrow.tasks.prefect_events import EventForwarder

_POLL_SECONDS = 0.5
_WATCH_SECONDS = 3.0
_LAST_ARTIFACTS_SECONDS = 10.0

compat.patch_flow_engine()  # every flow imports this module, so this precedes them all


def log_plain_lines() -> None:
    """Replace Prefect's console handler with a plain one, in the format of Regrow's own lines.

    Tasks are on the recovery path. Colouring their log lines is a fifth of what they cost, and
    Prefect's handler raises SystemExit once a worker's pipe has broken.
    """
    if any(isinstance(one, PrefectConsoleHandler) for one in logging.root.handlers):
        logging.basicConfig(format=LINE_FORMAT, force=True)


@contextmanager
def synced_with_prefect(
    job: Controller,
    stops: Sequence[ev.StopRequested],
    *,
    on_cancel: Callable[[ev.StopRequested], None],
    with_artifacts: bool,
    trains: bool = True,
) -> Iterator[None]:
    """Pass stops, cancellations and pauses to the job, and its events and artifacts to Prefect."""

    def forward_stops() -> None:
        passed = 0
        while not job.closed.wait(_POLL_SECONDS):
            for stop in stops[passed:]:
                job.record(stop)
                passed += 1
            job.folder.refresh_nfs_cache()  # for `regrow stop` on another machine

    def forward_events() -> None:
        forwarder, over = EventForwarder(job), False
        while not over:
            over = job.closed.wait(_POLL_SECONDS)
            forwarder.catch_up()

    log_plain_lines()
    in_background(forward_stops)
    in_background(_follow_flow_run, job, on_cancel, trains)
    in_background(_close_previous_run, job)
    forwarding = in_background(forward_events)
    showing = in_background(artifacts.keep_current, job) if with_artifacts else None
    try:
        yield
    finally:
        forwarding.join()
        if showing:
            showing.join(_LAST_ARTIFACTS_SECONDS)


def _follow_flow_run(
    job: Controller, on_cancel: Callable[[ev.StopRequested], None], trains: bool
) -> None:
    """Poll the flow run's state, which is all that a cancellation changes without a worker.

    A live run that was marked as dead, as when its heartbeats are late, is set to Running again.
    """
    with get_client(sync_client=True) as client:
        follower = pauses.PauseFollower(job, client, trains=trains)
        while not job.closed.wait(_WATCH_SECONDS) and not job.state.closing:
            with contextlib.suppress(Exception):  # the job does not need the server
                if not (state := client.read_flow_run(flow_run.id).state):
                    continue
                if state.is_cancelling() or state.is_cancelled():
                    on_cancel(ev.StopRequested(reason=CANCELLED))
                elif (
                    not follower.follow(state) and _is_marked_dead(state) and not job.state.closing
                ):
                    client.set_flow_run_state(flow_run.id, Running(message="its controller lives"))


def _is_marked_dead(state: State[Any]) -> bool:
    return state.is_crashed() or state.is_failed() or state.is_scheduled()


def _close_previous_run(job: Controller) -> None:
    """Mark the previous controller's flow run as crashed, unless this is a retry of that run."""
    if (link := job.state.abandoned_url) and not link.endswith(str(flow_run.id)):
        message = f"{dead_runs.DIED}, and the job goes on in {run_link(str(flow_run.id))}"
        dead_runs.retry_until_reachable(
            lambda client: dead_runs.close_run(client, dead_runs.run_of(link), message), job.closed
        )


def run_link(run_id: str) -> str:
    """Return the URL of a flow run's page in Prefect's UI."""
    settings = get_current_settings()
    ui = local_server.ui_of(str(settings.ui_url or settings.api.url))
    version = "" if settings.connected_to_cloud else "/v2"
    return f"{ui}{version}/runs/flow-run/{run_id}"
