"""The training flow."""

from contextvars import ContextVar
from typing import Any

from prefect import flow
from prefect.states import State

from regrow.core.errors import BadInput
from regrow.flows.control import clean_up, control
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.infra import signals
from regrow.infra.claim import claim
from regrow.infra.controller import Controller

# `regrow run` opens the job itself, to refuse bad input and load torch before Prefect is up.
opened_job: ContextVar[Controller | None] = ContextVar("opened_job", default=None)


@flow(name="train", persist_result=False, on_cancellation=[clean_up])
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
    if not (job := opened_job.get()):
        try:
            spec = load_job(job_file, {"name": name, "nodes": nodes, "spares": spares})
            job = Controller(claim(spec, resume=resume, fresh=fresh, start_from=start_from))
        except BadInput as error:
            return refusal(error)
    with signals.stop_requests() as stops:
        return final_state(control(job, stops))
