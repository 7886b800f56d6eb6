"""Opens the job that a run of the training flow names, or reopens it after its controller died."""

from typing import Any

from prefect.states import State

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.job.state import JobState
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.flows.restarts import RunAttempt
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import run_requests, takeover
from regrow.infra.jobs.opening import OpenedJob, open_job
from regrow.infra.state.home import JobFolder


def open_controller(
    attempt: RunAttempt,
    job_file: str,
    overrides: dict[str, Any],
    *,
    resume: bool,
    fresh: bool,
    start_from: str | None,
) -> Controller | State[Any]:
    """Return the job's controller, or the flow run's final state if the job is refused or over."""
    try:
        spec = _load(attempt, job_file, overrides)
        before = run_requests.job_state(spec.name) if attempt.begun else None
        if not before:
            opened = open_job(spec, resume=resume, fresh=fresh, start_from=start_from)
        elif before.ended and attempt.must_respect(before.ended):
            return final_state(before.ended)
        else:
            opened = _reopen(spec, before, attempt, resume=resume or bool(fresh or start_from))
        stop = before.stop if before and attempt.jobs else None
        attempt.update(env_secrets=opened.spec.env_secrets)
        attempt.begin(spec.name)
        job = Controller(opened)
    except BadInput as error:
        return refusal(error)
    if stop and not job.taken_over:
        job.record(stop)
    return job


def _load(attempt: RunAttempt, job_file: str, overrides: dict[str, Any]) -> JobSpec:
    """Load the job file. A job that is under way falls back on its stored spec and secrets."""
    if not attempt.jobs:
        return load_job(job_file, overrides)
    secrets = attempt.request.env_secrets if attempt.request else {}
    try:
        spec = load_job(job_file, {**overrides, "name": attempt.jobs[0]})
    except BadInput:
        if not (stored := JobFolder(attempt.jobs[0]).spec).exists():
            raise
        return JobSpec.model_validate_json(stored.read_bytes()).with_env_secrets(secrets)
    lost = {name: one for name, one in secrets.items() if name not in {*spec.env, *spec.secrets}}
    return spec.with_env_secrets(lost | spec.env_secrets)


def _reopen(spec: JobSpec, state: JobState, attempt: RunAttempt, *, resume: bool) -> OpenedJob:
    """Reopen a job after its controller died.

    `fresh` is not applied again, and `start_from` only if no newer checkpoint exists.
    """
    source = None
    if state.started and not takeover.has_nodes(JobFolder(spec.name)):
        saved = state.progress.checkpoint and state.progress.checkpoint.time > state.started.time
        source = None if saved else state.started.start_from
    takeover_mode: takeover.TakeoverMode = "restart" if attempt.jobs else "same job"
    return open_job(spec, resume=resume, start_from=source, takeover_mode=takeover_mode)
