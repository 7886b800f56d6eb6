"""The training flow."""

from contextvars import ContextVar
from typing import Any

from prefect import flow
from prefect.states import State

from regrow.core.errors import BadInput
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.flows.control import control
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.flows.restarts import Turn, after_death, as_errand
from regrow.infra import errands, signals, takeover
from regrow.infra.claim import Claim, claim
from regrow.infra.controller import Controller
from regrow.infra.home import JobFolder

# `regrow run` opens the job itself, to refuse bad input and load torch before Prefect is up.
opened_job: ContextVar[Controller | None] = ContextVar("opened_job", default=None)


@flow(name="train", persist_result=False, on_cancellation=[after_death], on_crashed=[after_death])
def train_job(
    job_file: str,
    resume: bool = False,
    fresh: bool = False,
    start_from: str | None = None,
    name: str | None = None,
    nodes: int | None = None,
    spares: int | None = None,
) -> State[Any]:
    """Run one job to its end, healing faults on the way. Running a name again resumes it.

    Args:
        job_file: The job file's full path on the worker's machine.
        resume: Go on from the job's state although its command has changed.
        fresh: Start at step 0, and set the earlier run aside.
        start_from: A checkpoint to start from: its step, folder or S3 URL.
        name: Run it under this name, in place of the file's.
        nodes: How many nodes train, in place of the file's number.
        spares: How many warm nodes stand by, in place of the file's number.
    """

    def open_and_control(turn: Turn) -> State[Any]:
        try:
            spec = _load(turn, job_file, {"name": name, "nodes": nodes, "spares": spares})
            before = errands.state_of(spec.name) if turn.begun else None
            if not before:
                claimed = claim(spec, resume=resume, fresh=fresh, start_from=start_from)
            elif before.ended and turn.must_respect(before.ended):
                return final_state(before.ended)
            else:
                claimed = _claim_again(
                    spec, before, turn, resume=resume or bool(fresh or start_from)
                )
            stop = before.stop if before and turn.jobs else None
            turn.note(env_secrets=claimed.spec.env_secrets)
            turn.begin(spec.name)
            job = Controller(claimed)
        except BadInput as error:
            return refusal(error)
        if stop and not job.taken_over:
            job.record(stop)
        return _control(job)

    return _control(job) if (job := opened_job.get()) else as_errand(open_and_control)


def _control(job: Controller) -> State[Any]:
    with signals.stop_requests() as stops:
        return final_state(control(job, stops))


def _load(turn: Turn, job_file: str, given: dict[str, Any]) -> JobSpec:
    """A job that is under way does not depend on what has become of its file."""
    if not turn.jobs:
        return load_job(job_file, given)
    secrets = turn.errand.env_secrets if turn.errand else {}
    try:
        spec = load_job(job_file, {**given, "name": turn.jobs[0]})
    except BadInput:
        if not (kept := JobFolder(turn.jobs[0]).spec).exists():
            raise
        return JobSpec.model_validate_json(kept.read_bytes()).with_env_secrets(secrets)
    lost = {name: one for name, one in secrets.items() if name not in {*spec.env, *spec.secrets}}
    return spec.with_env_secrets(lost | spec.env_secrets)


def _claim_again(spec: JobSpec, state: JobState, turn: Turn, *, resume: bool) -> Claim:
    """It starts over no second time, and goes back to `start_from` only if it has nothing newer."""
    source = None
    if state.started and not takeover.has_nodes(JobFolder(spec.name)):
        saved = state.progress.checkpoint and state.progress.checkpoint.time > state.started.time
        source = None if saved else state.started.start_from
    succession: takeover.Succession = "restart" if turn.jobs else "same job"
    return claim(spec, resume=resume, start_from=source, succession=succession)
