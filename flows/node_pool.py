"""Keeps a job's pool of nodes full and checked, in background threads of its flow.

Each kind of work has its own thread, so that a slow provider delays no check.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from regrow.core.health import admission
from regrow.core.job.state import JobState
from regrow.core.recovery import node_pool
from regrow.infra.controller import nodes, provider_monitor
from regrow.infra.controller.controller import Controller
from regrow.tasks.nodes import health_check, provision, release

_AFTER_FAILURE_SECONDS = 5.0


@contextmanager
def releasing_lost_nodes(job: Controller) -> Iterator[None]:
    """Run `release` in the background whenever a node is lost."""
    thread = in_background(_repeat, job, node_pool.to_release, release)
    yield
    thread.join(_AFTER_FAILURE_SECONDS)  # so that its last task is reported


@contextmanager
def refilling_nodes(job: Controller) -> Iterator[None]:
    """Run `provision` and `health_check` in the background whenever the job lacks a node."""
    if job.spec.remote or job.spec.pooled:
        seconds = job.spec.remote.status_interval if job.spec.remote else job.provider.poll_seconds
        in_background(provider_monitor.monitor_provider, job, seconds)
    threads = [
        in_background(_repeat, job, lambda _: nodes.wanted(job), provision),
        in_background(_repeat, job, admission.pairs_to_check, health_check),
    ]
    yield
    for thread in threads:  # so that their last tasks are reported
        thread.join(_AFTER_FAILURE_SECONDS)


def in_background(work: Callable[..., None], *args: Any) -> threading.Thread:
    """Start a thread with the flow's context, so that its tasks and logs belong to the flow run."""
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[work, *args], daemon=True
    )
    thread.start()
    return thread


def _repeat(
    job: Controller, is_due: Callable[[JobState], object], task: Callable[[Controller], object]
) -> None:
    while True:
        job.wait_for(lambda state: state.closing or is_due(state))
        if job.state.closing:
            return
        before = job.state
        with contextlib.suppress(Exception):  # Prefect has logged it, and the job goes on
            task(job)
        if job.state is before:  # it ran out of retries, and changed nothing
            job.closed.wait(_AFTER_FAILURE_SECONDS)
