"""Reads the status of a shared cluster and its jobs from files, with or without a governor."""

import contextlib
from functools import partial

from regrow.core.common.errors import BadInput
from regrow.core.job.fold import fold
from regrow.core.job.state import JobState
from regrow.core.job.status import State
from regrow.core.scheduler.feasibility import claim_rejections
from regrow.core.scheduler.records import ClusterStatus, QueueRow, Submission
from regrow.infra.state import journal
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder

_NO_GOVERNOR = "the governor is not running. Start it with `regrow govern`"


def read_cluster_status(store: ClusterStore) -> ClusterStatus:
    """Return the last stored status, plus the jobs and claims that no governor has seen yet."""
    cluster, last = store.require_record().cluster, store.status.read()
    if not last or last.cluster != cluster.name:
        last = ClusterStatus(cluster=cluster.name, nodes=cluster.nodes, spares=cluster.spares)
    reason = "the governor has yet to look at it" if store.governed else _NO_GOVERNOR
    queued, claims = store.queue.all(), store.claims.all()
    jobs = {row.name: row for row in last.jobs if row.name in queued}
    if not store.governed:  # the stored status may be stale
        for name in [name for name, row in jobs.items() if row.state != "queued"]:
            if not JobFolder(name).running:
                del jobs[name]
        queued = {name: one for name, one in queued.items() if not _is_over(name, one)}
    scheduled = {claim.name for claim in cluster.claims}
    held = {row.name: row for row in last.claims if row.name in claims or row.name in scheduled}
    new = partial(QueueRow, state="queued", reason=reason)
    for name, one in queued.items():
        jobs.setdefault(name, new(name=name, kind="job", team=one.spec.team, priority=one.priority))
    for name, asked in claims.items():
        why = next(iter(claim_rejections(cluster, asked.claim)), reason)
        row = new(name=name, kind="claim", team=asked.claim.team, priority=0, reason=why)
        held.setdefault(name, row)
    return last.model_copy(update={"jobs": list(jobs.values()), "claims": list(held.values())})


def _is_over(job: str, submission: Submission) -> bool:
    with contextlib.suppress(BadInput):
        return submission.is_over(fold(journal.JournalReader(JobFolder(job).journal).read()))
    return False


def between_runs(job: str, state: JobState) -> tuple[State, str] | None:
    """Return the state and reason of a job with no controller, if it is queued or was dropped."""
    store = ClusterStore()
    if (submission := store.queue.read(job)) and not submission.is_over(state):
        last = store.status.read() if store.governed else None
        row = next((row for row in last.jobs if row.name == job), None) if last else None
        reason = (row and row.reason) or ("it is about to start" if row else "it is just submitted")
        return "queued", reason if store.governed else _NO_GOVERNOR
    drop = store.dropped.read(job)
    latest = state.ended or state.started
    if drop and not (latest and latest.time > drop.time):
        return "stopped" if drop.outcome == "stopped" else "failed", drop.reason
    return None
