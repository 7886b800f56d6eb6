"""The retraining flow: train when the data has changed, and keep the new model if it is better."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Completed, State

from regrow.core.checkpoint import registry
from regrow.core.common.errors import BadInput
from regrow.core.common.text import printable
from regrow.core.job import events as ev
from regrow.flows import dead_runs
from regrow.flows.node_pool import in_background
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.flows.restarts import RunAttempt, after_death, as_run_request
from regrow.flows.train import run_job
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import run_requests
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.retraining.retrainer import CandidateModel, Retrainer
from regrow.infra.system import signals
from regrow.tasks.retraining import Scores, check_data, promote, publish

# The data may change while it is scored. After this many rounds, the next retraining tries again.
_SCORING_ROUNDS = 2


class RetrainObserver:
    """Follows a retraining's progress. This one does nothing, and `regrow retrain` sets its own."""

    @contextmanager
    def watching(self, opened: OpenedJob, job: Controller) -> Iterator[None]:
        """Follow one of the retraining's jobs while it runs."""
        yield

    def on_final_state(self, state: State[Any]) -> None:
        """Receive the final state before Prefect does, which blocks while its server is down."""


observer: ContextVar[RetrainObserver] = ContextVar("audience", default=RetrainObserver())  # noqa: B039


class _JobUnsuccessful(Exception):
    def __init__(self, state: State[Any]) -> None:
        self.state = state


@flow(name="retrain", persist_result=False, on_cancellation=[after_death], on_crashed=[after_death])
def retrain_job(job_file: str, force: bool = False) -> State[Any]:
    """Train if the data has changed, and promote the new model if it beats the current one.

    Args:
        job_file: The full path, on the worker's machine, of a job file with a `retrain` section.
        force: Train anew, although nothing has changed or an earlier run is unfinished.
    """
    return as_run_request(
        lambda attempt: _retrain(attempt, job_file, force=force and not attempt.begun)
    )


def _retrain(attempt: RunAttempt, job_file: str, *, force: bool) -> State[Any]:
    state: State[Any]
    scores = None
    try:
        spec = load_job(job_file)
        retrainer = Retrainer(spec, force=force, begun=attempt.jobs)
        with retrainer.registry.exclusively() as other:
            if not other:
                _close_dead_runs(retrainer)
            skip = f"a retraining is still running, in {other}" if other else check_data(retrainer)
            if skip:
                state = Completed(name="Skipped", message=printable(skip))
            else:
                with signals.stop_requests() as stops:
                    found = _Jobs(retrainer, stops, attempt).train_and_score()
                result, scores = promote(retrainer, found), found
                state = Completed(
                    name=str(result.outcome).title(), message=printable(result.reason)
                )
    except BadInput as error:
        state = refusal(error)
    except _JobUnsuccessful as unsuccessful:
        state = unsuccessful.state
    observer.get().on_final_state(state)
    if scores:
        publish(spec.name, retrainer, scores)
    return state


def _close_dead_runs(retrainer: Retrainer) -> None:
    """Close the flow runs of unfinished jobs. If the data has changed, no later controller will."""
    for spec in retrainer.unfinished_jobs():
        with contextlib.suppress(BadInput):  # its journal may be damaged
            job = run_requests.job_state(spec.name)
            if job.url and not job.ended and not job.url.endswith(str(flow_run.id)):
                close = partial(dead_runs.close_run, run_id=dead_runs.run_of(job.url))
                in_background(dead_runs.retry_until_reachable, close, threading.Event())


class _Jobs:
    def __init__(
        self, retrainer: Retrainer, stops: list[ev.StopRequested], attempt: RunAttempt
    ) -> None:
        self._retrainer = retrainer
        self._stops = stops
        self._attempt = attempt

    def train_and_score(self) -> Scores:
        """Score the current model first, so that a script that cannot do that costs no training."""
        retrainer, old = self._retrainer, self._retrainer.current_model
        current = self._score(old) if old and not retrainer.is_training else None
        job = self._run(retrainer.open_training)
        if old and current is None:
            current = self._score(old)
        files = job.folder.output / registry.EXPORT
        if not (files / registry.WEIGHTS).is_file():
            raise BadInput(
                f"{job.spec.name} has left no model in {files}. To be retrained, a script must use "
                f"@regrow.resilient and run.steps. If it does, see `regrow events {job.spec.name}`."
            )
        location = f"{job.output_store or job.folder.output}/{registry.EXPORT}"
        step = job.state.progress.step
        new = CandidateModel(location, step, ended_early=step < (job.meter.latest.total or 0))
        candidate = job.meter.latest.metrics.get(retrainer.policy.metric)
        if candidate is None:  # logged before a crash, perhaps
            candidate = self._score(new)
        seen, rounds = retrainer.attempt.inputs.fingerprint, 0
        while old and seen != (seen := retrainer.fingerprint()):
            if (rounds := rounds + 1) > _SCORING_ROUNDS:
                raise BadInput(
                    f"retrain.data: {retrainer.policy.data} keeps changing, so the two models "
                    "cannot be scored on the same data. Retrain at a time when it is at rest."
                )
            candidate, current = self._score(new), self._score(old)
        return Scores(files, new, candidate, current)

    def _score(self, model: CandidateModel) -> float:
        metrics = self._run(lambda: self._retrainer.open_scoring(model)).meter.latest.metrics
        if (metric := self._retrainer.policy.metric) not in metrics:
            raise BadInput(
                f"retrain.metric: the script did not log {metric!r} in its last step or after its "
                f"loop. It logged: {', '.join(metrics) or 'nothing'}. Add run.log({metric}=...) "
                "after the loop, on rank 0."
            )
        return metrics[metric]

    def _run(self, opener: Callable[[], OpenedJob]) -> Controller:
        """Run one job.

        If it is stopped or gets no nodes it is resumed next time, but not if it fails.
        """
        if self._stops:  # it came as the job before this one was ending
            raise _JobUnsuccessful(
                final_state(ev.JobEnded(outcome="stopped", reason=self._stops[0].reason))
            )
        self._attempt.begin((opened := opener()).spec.name)
        job = Controller(opened)
        with observer.get().watching(opened, job):
            ended = run_job(job, self._stops)
        if ended.outcome == "succeeded":
            self._stops += filter(None, [job.state.stop])
            return job
        if job.state.fatal_diagnosis:
            self._retrainer.note(outcome="failed", reason=ended.reason)
        raise _JobUnsuccessful(final_state(ended, job.spec.name))
