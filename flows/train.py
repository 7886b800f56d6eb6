"""The training flow. It is the job's controller, and its tasks do the work."""

from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Failed, State

from regrow.core import events as ev
from regrow.core.narrate import narrate
from regrow.core.text import printable
from regrow.flows.pool import pool_kept, provision_or_give_up
from regrow.infra import generations, prefect_server, specs
from regrow.infra.claim import claim
from regrow.infra.controller import Controller
from regrow.tasks import training
from regrow.tasks.nodes import health_check, release

# `regrow run` opens the job itself, to refuse bad input and load torch before Prefect is up.
opened_job: ContextVar[Controller | None] = ContextVar("opened_job", default=None)


@flow(name="train", persist_result=False)
def train_job(
    job_file: str, resume: bool = False, fresh: bool = False, start_from: str | None = None
) -> State[Any]:
    """Train until the job succeeds, fails or is stopped, healing each fault on the way."""
    job = opened_job.get() or Controller(
        claim(specs.from_file(Path(job_file)), resume=resume, fresh=fresh, start_from=start_from)
    )
    try:
        job.record(ev.FlowLinked(url=_link()))
        provision_or_give_up(job)
        health_check(job)
        with pool_kept(job):
            training.train(job)
            while not job.state.closing:
                _heal(job)
            if not job.state.ended:
                training.stop(job)
        release(job)
    except BaseException as error:
        _save_what_there_is(job, error)
        raise
    finally:
        job.close()
    return _final_state(job)


def _heal(job: Controller) -> None:
    """A second fault, or a stop, can cut this short at any stage."""
    for phase, task in (
        ("detecting", training.detect_failure),
        ("placing", training.replace_node),
        ("ready", training.resume),
        ("training", training.train),
    ):
        if job.state.phase == phase and not job.state.closing:
            task(job)


def _save_what_there_is(job: Controller, error: BaseException) -> None:
    """Prefect cancels a run by raising in it, and a task may run out of retries."""
    if job.state.ended:
        return
    failed = isinstance(error, Exception)
    reason = f"the flow failed: {error!r}" if failed else "the flow was cancelled"
    job.record(ev.StopRequested(reason=reason))
    generations.save_and_halt(job)
    job.record(ev.JobEnded(outcome="failed" if failed else "stopped", reason=reason))


def _link() -> str:
    settings = get_current_settings()
    ui = prefect_server.ui_of(str(settings.ui_url or settings.api.url))
    version = "" if settings.connected_to_cloud else "/v2"
    return f"{ui}{version}/runs/flow-run/{flow_run.id}"


def _final_state(job: Controller) -> State[Any]:
    ended = job.state.ended
    assert ended
    message = printable(narrate(ended))
    if ended.outcome == "stopped":
        return Cancelled(name="Stopped", message=message)
    return Completed(message=message) if ended.outcome == "succeeded" else Failed(message=message)
