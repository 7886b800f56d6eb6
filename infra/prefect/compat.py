"""The only module that uses Prefect's private names. Each use does nothing if its name is gone."""

import contextlib
from collections.abc import Callable
from typing import Any

from prefect import flow_engine
from prefect.context import FlowRunContext


def patch_flow_engine() -> None:
    """Keep Prefect from ending a flow whose job is healthy. Call it before any flow runs."""
    _tolerate_lost_leases()
    _ignore_suspension()


def _tolerate_lost_leases() -> None:
    """Keep a deployment's concurrency limit from ending a job while the server is down.

    Prefect cancels a flow whose lease it cannot renew, and has no setting against that. The job's
    lock still limits it to one controller.
    """
    if strict := getattr(flow_engine, "maintain_concurrency_lease", None):

        def lenient(*args: Any, **options: Any) -> Any:
            return strict(*args, **options | {"raise_on_lease_renewal_failure": False})

        flow_engine.maintain_concurrency_lease = lenient


def _ignore_suspension() -> None:
    """Keep a suspended flow from ending at its next task, which may be one that heals a fault.

    Prefect has no setting against that, and goes on doing so after the run has been resumed.
    """
    with contextlib.suppress(ImportError):  # a release that does not watch for suspension
        from prefect._flow_run_suspension import FlowRunSuspensionRequest

        FlowRunSuspensionRequest.mark_requested = lambda *_: None  # type: ignore[method-assign]


def forget_finished_tasks() -> None:
    """Clear the record of each finished task, which Prefect would keep for the whole run."""
    for name in ("run_results", "task_run_assets"):
        getattr(FlowRunContext.get(), name, {}).clear()


def run_in_reporting_thread(work: Callable[[], None]) -> None:
    """Queue `work` in the thread that sends Prefect's events and logs, which wait meanwhile."""
    with contextlib.suppress(ImportError, AttributeError):
        from prefect._internal.concurrency.threads import get_global_loop

        if loop := get_global_loop().loop:
            loop.call_soon_threadsafe(work)
