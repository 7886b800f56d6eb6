"""Adds jobs and claims to the cluster's queue, withdraws them, and opens a submitted job."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.core.job.fold import fold
from regrow.core.recovery import scaling
from regrow.core.scheduler.cluster_spec import ClaimSpec, ClusterSpec
from regrow.core.scheduler.feasibility import claim_rejections, priority_of, rejections
from regrow.core.scheduler.records import ClaimRequest, Submission
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import OpenedJob, check_resumable, open_job
from regrow.infra.providers import lookup
from regrow.infra.state import journal
from regrow.infra.state.cluster_store import ClusterStore, is_pool, pool_name
from regrow.infra.state.default_store import with_default_store, without_default_store
from regrow.infra.state.home import JobFolder, is_locked, make_folder, take_lock
from regrow.infra.system import debug_log

_LOCK_TIMEOUT_SECONDS = 10.0


def load(path: Path, overrides: Mapping[str, Any], cluster: ClusterSpec) -> JobSpec:
    """Load a job file with the cluster's provider, and reject a job that could never run there.

    The provider decides which of the job's paths must exist on this machine.
    """
    kind = cluster.provider.kind
    provider = cluster.provider.model_dump(mode="json", exclude_none=True)
    spec = specs.from_file(path, {**overrides, "provider": provider})
    if specs.read_fields(path).get("provider") not in (None, kind, {"kind": kind}):
        raise BadInput(
            f"{path}: a submitted job runs on the nodes of {cluster.name}, whose provider is "
            f"{kind}. Remove `provider`, or start the job with `regrow run`."
        )
    smallest = scaling.sizes(spec)[0]
    if problems := rejections(cluster, team=spec.team, priority=spec.priority, smallest=smallest):
        raise BadInput("\n  ".join([f"{cluster.name} could never run {spec.name}:", *problems]))
    if spec.elastic and "grace" not in spec.elastic.model_fields_set:
        elastic = spec.elastic.model_copy(update={"grace": cluster.grace})
        return spec.model_copy(update={"elastic": elastic})
    return spec


def submit(
    store: ClusterStore, spec: JobSpec, *, resume: bool, fresh: bool, start_from: str | None
) -> None:
    """Add a job to the queue."""
    name, folder = spec.name, JobFolder(spec.name)
    cluster = store.require_record().cluster
    if is_pool(folder):
        raise BadInput(f"name: {name} is that of the cluster's own nodes. Choose another.")
    make_folder(folder.lock.parent, "REGROW_HOME")
    # Of two that submit one name at once, the second must be refused.
    with take_lock(store.lock.with_name(f".submit-{name}"), math.inf) or contextlib.nullcontext():
        _await_last_run(store, folder)
        start_from = check_resumable(spec, resume=resume, fresh=fresh, start_from=start_from)
        make_folder(folder.path, "REGROW_HOME")
        folder.journal.touch()  # so that `regrow status` knows it
        store.dropped.remove(name)
        submission = Submission(
            time=time.time(),
            spec=without_default_store(spec).model_copy(update={"spares": 0}),
            priority=priority_of(cluster, spec.priority),
            resume=resume,
            fresh=fresh,
            start_from=start_from,
            env_secrets=spec.env_secrets,
            log_level=debug_log.level_from(os.environ),
        )
        store.queue.write(name, submission)


def _await_last_run(store: ClusterStore, folder: JobFolder) -> None:
    """Refuse a name in use, and wait for the governor to reap a job that has just ended."""
    name, deadline = folder.name, time.monotonic() + _LOCK_TIMEOUT_SECONDS
    state = fold(journal.JournalReader(folder.journal).read())
    queued = store.queue.read(name)
    if (queued and not queued.is_over(state)) or (folder.running and not state.ended):
        raise BadInput(
            f"The job {name} is already {'running' if folder.running else 'queued'}. Stop it with "
            f"`regrow stop {name}`, or give this one another name."
        )
    while time.monotonic() < deadline and (
        is_locked(store.lock_of(name)) or (store.governed and store.queue.has(name))
    ):
        time.sleep(0.05)


def withdraw(store: ClusterStore, job: str, reason: str) -> bool:
    """Take a job off the queue, and return whether it was on it."""
    with contextlib.suppress(BadInput):  # a damaged entry can be withdrawn too
        submission = store.queue.read(job)
        if not submission or submission.is_over(
            fold(journal.JournalReader(JobFolder(job).journal).read())
        ):
            return False
    store.drop(job, "stopped", reason)
    return True


def request_claim(store: ClusterStore, wanted: ClaimSpec) -> None:
    """Store a new claim, or shrink an existing one."""
    cluster = store.require_record().cluster
    if any(one.name == wanted.name for one in cluster.claims):
        raise BadInput(f"{wanted.name} is a claim in the cluster file. Choose another name.")
    if problems := claim_rejections(cluster, wanted):
        raise BadInput("\n  ".join([f"{cluster.name} could never meet this claim:", *problems]))
    before = store.claims.read(wanted.name)
    if before and (wanted.team != before.claim.team or wanted.nodes > before.claim.nodes):
        raise BadInput(
            f"The claim {wanted.name} is for {count(before.claim.nodes, 'node')} of "
            f"{before.claim.team or 'no team'}, and can only shrink. Release it, or add another."
        )
    since = before.time if before else time.time()
    store.claims.write(wanted.name, ClaimRequest(time=since, claim=wanted))


def specs_for_pool(
    submission: Submission, store: ClusterStore
) -> tuple[JobSpec, JobSpec, str | None]:
    """Return a job's spec for its controller, its spec for its nodes, and its code's location."""
    pool = JobFolder(pool_name(store.require_record().cluster.name))
    provider = JobSpec.model_validate_json(pool.spec.read_bytes()).provider
    spec = submission.spec.model_copy(update={"provider": provider, "pooled": True})
    spec = with_default_store(spec).with_env_secrets(submission.env_secrets)
    return spec, *lookup.plugin(provider).upload_code(spec)


def open_submitted(spec: JobSpec, submission: Submission) -> OpenedJob:
    """Open a submitted job. `--fresh` and `--from` apply only before its first suspension."""
    if submission.has_begun(
        state := fold(journal.JournalReader(JobFolder(spec.name).journal).read())
    ):
        return open_job(spec, resume=True, start_from=state.progress.start_from)
    return open_job(
        spec, resume=submission.resume, fresh=submission.fresh, start_from=submission.start_from
    )
