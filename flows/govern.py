"""The flow that governs a shared cluster."""

import contextlib
import os
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Cancelled, State

from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.flows import dead_runs
from regrow.flows.node_pool import in_background, refilling_nodes, releasing_lost_nodes
from regrow.flows.outcomes import final_state, refusal
from regrow.flows.restarts import RunAttempt, after_death, as_run_request
from regrow.flows.run_sync import run_link, synced_with_prefect
from regrow.infra.cluster.governor import Governor
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import run_requests
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder
from regrow.infra.system import signals
from regrow.tasks.sharing import share, suspend

# `regrow govern` opens the cluster itself, to refuse bad input before Prefect is up.
opened_cluster: ContextVar[Governor | None] = ContextVar("opened_cluster", default=None)
LEFT = "the governor has left. Its nodes and jobs go on: start it again, or run `regrow down`"
_POLL_SECONDS = 3.0


@flow(name="govern", persist_result=False, on_cancellation=[after_death], on_crashed=[after_death])
def govern_cluster(cluster_file: str) -> State[Any]:
    """Keep a pool of checked nodes, and share it among the jobs that are submitted.

    Args:
        cluster_file: The cluster file's full path on the worker's machine.
    """
    return as_run_request(lambda attempt: _open_and_govern(attempt, cluster_file))


def _open_and_govern(attempt: RunAttempt, cluster_file: str) -> State[Any]:
    try:
        path = Path(os.path.expanduser(cluster_file.strip()))  # noqa: PTH111
        governor = opened_cluster.get() or Governor(path)
    except BadInput as error:
        return refusal(error)
    pool = governor.pool
    attempt.begin(pool.spec.name)
    in_background(_close_dead_jobs_runs, pool)
    with (
        signals.stop_requests() as stops,
        synced_with_prefect(pool, [], on_cancel=stops.append, with_artifacts=False, trains=False),
        releasing_lost_nodes(pool),
        refilling_nodes(pool),
    ):
        try:
            pool.record(ev.FlowLinked(url=run_link(str(flow_run.id))))
            _govern(governor, stops)
        finally:
            governor.close(release=not governor.is_in_use)
    return final_state(pool.state.ended) if pool.state.ended else Cancelled(message=LEFT)


def _close_dead_jobs_runs(pool: Controller) -> None:
    """Close the flow runs of jobs whose controller has died, as their next run may never come."""
    queue = ClusterStore().queue
    watched = set(queue.all())
    while not pool.closed.wait(_POLL_SECONDS):
        running = {name for name in watched | set(queue.all()) if JobFolder(name).running}
        for name in watched - running:
            with contextlib.suppress(BadInput):  # the governor refuses a damaged journal
                if (job := run_requests.job_state(name)).url and not job.ended:
                    _close_if_dead(name, job.url, pool)
        watched = running


def _close_if_dead(name: str, link: str, pool: Controller) -> None:
    if not JobFolder(name).running:  # or the link may be its successor's
        dead_runs.retry_until_reachable(
            partial(dead_runs.close_run, run_id=dead_runs.run_of(link)), pool.closed
        )


def _govern(governor: Governor, stops: Sequence[ev.StopRequested]) -> None:
    """Schedule until stopped.

    Only Ctrl-C and `regrow down` stop the jobs, and a restart must not.
    """
    pool = governor.pool
    while not (stops or pool.state.closing):
        if (plan := governor.review()).moves:
            share(governor, plan)
        governor.serve()
        governor.wait()
    if stops and stops[0].reason == signals.CTRL_C:
        pool.record(stops[0])
    if pool.state.closing:
        suspend(governor, lambda: any(stop.force for stop in stops))
