"""The retraining flow: train when the data has changed, and keep the new model if it is better."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from prefect import flow
from prefect.states import Completed, State

from regrow.core import registry as records
from regrow.core.errors import BadInput
from regrow.core.text import printable
from regrow.flows.control import clean_up, control
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.infra.claim import Claim
from regrow.infra.controller import Controller
from regrow.infra.retraining import Retrainer
from regrow.tasks.retraining import Scores, check_data, promote, publish

# The data may change while it is scored. After so many rounds, the next retraining has a go.
_SCORING_ROUNDS = 2

# `regrow retrain` shows each job on the terminal.
Audience = Callable[[Claim, Controller], AbstractContextManager[None]]
audience: ContextVar[Audience | None] = ContextVar("audience", default=None)


class _JobFellShort(Exception):
    def __init__(self, state: State[Any]) -> None:
        self.state = state


@flow(name="retrain", persist_result=False, on_cancellation=[clean_up])
def retrain_job(job_file: str, force: bool = False) -> State[Any]:
    """Train if the data has changed, and promote the new model if it beats the current one.

    Args:
        job_file: The full path, on the worker's machine, of a job file with a `retrain` section.
        force: Train although nothing has changed.
    """
    try:
        spec = load_job(job_file)
        retrainer = Retrainer(spec, force=force)
        with retrainer.registry.exclusively() as other:
            if (
                reason := f"a retraining is still running, in {other}"
                if other
                else check_data(retrainer)
            ):
                return Completed(name="Skipped", message=printable(reason))
            scores = _train_and_score(retrainer)
            attempt = promote(retrainer, scores)
    except BadInput as error:
        return refusal(error)
    except _JobFellShort as short:
        return short.state
    publish(spec.name, retrainer, scores)
    return Completed(name=str(attempt.outcome).title(), message=printable(attempt.reason))


def _train_and_score(retrainer: Retrainer) -> Scores:
    """The current model is scored first, so that a script that cannot do that costs no training."""
    metric, old = retrainer.policy.metric, retrainer.current_place
    if old and metric not in retrainer.attempt.scores:
        retrainer.note(scores={metric: _score(retrainer, old)})
    job = _run(retrainer, retrainer.claim_training())
    files = job.folder.output / records.EXPORT
    if not (files / records.WEIGHTS).is_file():
        raise BadInput(
            f"{job.spec.name} has left no model in {files}. To be retrained, a script must use "
            f"@regrow.resilient and run.steps. If it does, see `regrow events {job.spec.name}`."
        )
    new = f"{job.output_store or job.folder.output}/{records.EXPORT}"
    candidate, current = job.meter.latest.metrics.get(metric), retrainer.attempt.scores.get(metric)
    if candidate is None:  # logged before a crash, perhaps
        candidate = _score(retrainer, new)
    seen, rounds = retrainer.attempt.inputs.fingerprint, 0
    while old and seen != (seen := retrainer.fingerprint()):
        if (rounds := rounds + 1) > _SCORING_ROUNDS:
            raise BadInput(
                f"retrain.data: {retrainer.policy.data} keeps changing, so the two models cannot "
                "be scored on the same data. Retrain at a time when it is at rest."
            )
        candidate, current = _score(retrainer, new), _score(retrainer, old)
    return Scores(files, job.state.step, candidate, current)


def _score(retrainer: Retrainer, model: str) -> float:
    metrics = _run(retrainer, retrainer.claim_scoring(model)).meter.latest.metrics
    if (metric := retrainer.policy.metric) not in metrics:
        raise BadInput(
            f"retrain.metric: the script did not log {metric!r} in its last step or after its "
            f"loop. It logged: {', '.join(metrics) or 'nothing'}. Add run.log({metric}=...) after "
            "the loop, on rank 0."
        )
    return metrics[metric]


def _run(retrainer: Retrainer, claimed: Claim) -> Controller:
    """A job that was stopped or got no nodes is resumed next time. A failed script is not."""
    job, watch = Controller(claimed), audience.get()
    with watch(claimed, job) if watch else nullcontext():
        ended = control(job)
    if ended.outcome == "succeeded":
        return job
    if job.state.verdict:
        retrainer.note(outcome="failed", reason=ended.reason)
    raise _JobFellShort(final_state(ended, job.spec.name))
