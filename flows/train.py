"""The training flow. It is the job's controller: it gets nodes, trains, and heals each fault.

When a node is killed, the controller's `MessageHandler` sees its connection close and records the
loss. `train` returns that fault, and `detect_failure`, `replace_node` and `resume` follow.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import State

from regrow.core.job import events as ev
from regrow.core.recovery.stages import next_stage
from regrow.flows.node_pool import refilling_nodes, releasing_lost_nodes
from regrow.flows.opening import open_controller
from regrow.flows.outcomes import final_state
from regrow.flows.restarts import RunAttempt, after_death, as_run_request
from regrow.flows.run_sync import run_link, synced_with_prefect
from regrow.infra.controller import generations
from regrow.infra.controller.controller import Controller
from regrow.infra.system import signals
from regrow.tasks.nodes import health_check, provision, release
from regrow.tasks.stage import Fault
from regrow.tasks.training import (
    detect_failure,
    pause,
    replace_node,
    resize,
    resume,
    stop,
    take_over,
    train,
)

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

    def run(job: Controller) -> State[Any]:
        with signals.stop_requests() as stops:
            return final_state(run_job(job, stops))

    def open_and_run(attempt: RunAttempt) -> State[Any]:
        overrides = {"name": name, "nodes": nodes, "spares": spares}
        opened = open_controller(
            attempt, job_file, overrides, resume=resume, fresh=fresh, start_from=start_from
        )
        return run(opened) if isinstance(opened, Controller) else opened

    return run(job) if (job := opened_job.get()) else as_run_request(open_and_run)


def run_job(job: Controller, stops: Sequence[ev.StopRequested]) -> ev.JobEnded:
    """Get a job its nodes, and train until it succeeds, fails or is stopped.

    `stops` grows as signals arrive. Left to Prefect, a worker's SIGTERM would be raised in a task.
    """
    artifacts = not job.retraining.score_only
    with synced_with_prefect(job, stops, on_cancel=job.record, with_artifacts=artifacts):
        try:
            job.record(ev.FlowLinked(url=run_link(str(flow_run.id))))
            if job.taken_over:
                take_over(job)
            # From the start, since the only machine for a new node may be that of a lost one.
            with releasing_lost_nodes(job):
                if not job.state.members:
                    provision(job)
                    health_check(job)
                with refilling_nodes(job):
                    _train_and_heal(job)
            release(job)
        except BaseException as error:
            _save_and_end(job, error)
            raise
        finally:
            job.close()
    assert job.state.ended
    return job.state.ended


def _train_and_heal(job: Controller) -> None:
    """Call the task for each stage that the job comes to, until it has ended.

    The state chooses the stage, since a takeover or a second fault can enter anywhere.
    """
    fault: Fault | None = None
    diagnosis: ev.Diagnosed | None = None
    placement: ev.NodesPlaced | None = None
    while stage := next_stage(job.state):
        match stage:
            case "train":
                fault = train(job)
            case "detect_failure":
                diagnosis = detect_failure(job, fault)
            case "replace_node":
                placement = replace_node(job, diagnosis)
            case "resume":
                fault = resume(job, placement)
            case "resize":
                fault = resize(job)
            case "pause":
                fault = pause(job)
            case "stop":
                stop(job)


def _save_and_end(job: Controller, error: BaseException) -> None:
    """Save and end the job after a task ran out of retries, or Prefect timed the run out."""
    if job.state.ended:
        return
    failed = isinstance(error, Exception)
    reason = f"the flow failed: {error!r}" if failed else "the flow was cancelled"
    job.record(ev.StopRequested(reason=reason))
    generations.save_and_halt(job)
    job.record(ev.JobEnded(outcome="failed" if failed else "stopped", reason=reason))
