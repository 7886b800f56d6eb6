"""The process that the governor starts for a submitted job: `regrow run` on the pool's nodes."""

import os
import sys
import time
from typing import NoReturn

from regrow.cli.common.job_view import JobView
from regrow.cli.jobs import run
from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job import grace_periods
from regrow.core.job.events import SUSPENDED
from regrow.core.recovery import scaling
from regrow.infra.cluster import submissions
from regrow.infra.controller.controller import Controller
from regrow.infra.providers.base import RemovalReasons
from regrow.infra.providers.pooled.provider import PooledProvider
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.system import debug_log


def main(name: str) -> NoReturn:
    """Run the queued job of this name until it ends or is suspended."""
    store = ClusterStore()
    if not (submission := store.queue.read(name)):
        run.exit_now(0)
    if submission.log_level:  # this process has the governor's environment
        os.environ[debug_log.LEVEL_VARIABLE] = submission.log_level
    try:
        spec, for_nodes, code = submissions.specs_for_pool(submission, store)
        opened = submissions.open_submitted(spec, submission)
    except BadInput as error:
        store.drop(name, "refused", str(error))
        run.exit_now(run.EXIT_CODES["refused"])

    def open_provider(removal_reasons: RemovalReasons) -> PooledProvider:
        completed = for_nodes.model_copy(update={"checkpoints": opened.spec.checkpoints})
        return PooledProvider(completed, _controller_host(spec), code, removal_reasons)

    view = JobView(opened, with_output=False)
    state = run.control_job(opened, view, lambda job: _apply_supply(job, store), open_provider)
    run.exit_now(run.report_end(state, opened.folder, view))


def _controller_host(spec: JobSpec) -> str:
    return getattr(spec.provider, "controller_host", None) or "127.0.0.1"


def _apply_supply(job: Controller, store: ClusterStore) -> None:
    """Tell the governor the wanted size, and stop the job if it is suspended or withdrawn."""
    provider, state = job.provider, job.state
    assert isinstance(provider, PooledProvider)
    provider.set_target(scaling.target_size(state, job.spec), scaling.limited_to(state, job.spec))
    if state.ended or (state.stop and state.stop.force):
        return
    if notice := provider.supply.suspension:
        late = time.time() > (notice.deadline or 0)
        if late or not state.closing:
            _allow_for_saving(job, (notice.deadline or 0) - time.time())
            reason = state.stop.reason if state.stop else f"{SUSPENDED}: {notice.reason}"
            job.record(ev.StopRequested(reason=reason, force=late))
    elif not (state.closing or store.queue.has(job.spec.name)):
        job.record(ev.StopRequested(reason="it was taken off the cluster's queue"))


def _allow_for_saving(job: Controller, seconds: float) -> None:
    """Raise the stop timeout to the cluster's grace period. An own loop's default is shorter."""
    limits = job.spec.recovery
    if not limits.stop_timeout and seconds > grace_periods.stop_seconds(job.state, job.spec):
        limits = limits.model_copy(update={"stop_timeout": seconds})
        job.spec = job.spec.model_copy(update={"recovery": limits})


if __name__ == "__main__":
    main(sys.argv[1])
