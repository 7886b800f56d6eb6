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

from regrow.core import events as ev
from regrow.core import registry as records
from regrow.core.errors import BadInput
from regrow.core.text import printable
from regrow.flows import dead_runs
from regrow.flows.outcomes import final_state, load_job, refusal
from regrow.flows.pool import in_background
from regrow.flows.restarts import Turn, after_death, as_errand
from regrow.flows.train import run_job
from regrow.infra import errands, signals
from regrow.infra.claim import Claim
from regrow.infra.controller import Controller
from regrow.infra.retraining import Candidate, Retrainer
from regrow.tasks.retraining import Scores, check_data, promote, publish

# The data may change while it is scored. After so many rounds, the next retraining has a go.
_SCORING_ROUNDS = 2


class Audience:
    """Nobody, unless `regrow retrain` runs the flow."""

    @contextmanager
    def watching(self, claimed: Claim, job: Controller) -> Iterator[None]:
        yield

    def hear(self, state: State[Any]) -> None:
        """The end, before Prefect is told of it, which blocks while its server is down."""


audience: ContextVar[Audience] = ContextVar("audience", default=Audience())  # noqa: B039


class _JobFellShort(Exception):
    def __init__(self, state: State[Any]) -> None:
        self.state = state


@flow(name="retrain", persist_result=False, on_cancellation=[after_death], on_crashed=[after_death])
def retrain_job(job_file: str, force: bool = False) -> State[Any]:
    """Train if the data has changed, and promote the new model if it beats the current one.

    Args:
        job_file: The full path, on the worker's machine, of a job file with a `retrain` section.
        force: Train anew, although nothing has changed or an earlier run is unfinished.
    """
    return as_errand(lambda turn: _retrain(turn, job_file, force=force and not turn.begun))


def _retrain(turn: Turn, job_file: str, *, force: bool) -> State[Any]:
    state: State[Any]
    scores = None
    try:
        spec = load_job(job_file)
        retrainer = Retrainer(spec, force=force, begun=turn.jobs)
        with retrainer.registry.exclusively() as other:
            if not other:
                _close_dead_runs(retrainer)
            skip = f"a retraining is still running, in {other}" if other else check_data(retrainer)
            if skip:
                state = Completed(name="Skipped", message=printable(skip))
            else:
                with signals.stop_requests() as stops:
                    found = _Jobs(retrainer, stops, turn).train_and_score()
                attempt, scores = promote(retrainer, found), found
                state = Completed(
                    name=str(attempt.outcome).title(), message=printable(attempt.reason)
                )
    except BadInput as error:
        state = refusal(error)
    except _JobFellShort as short:
        state = short.state
    audience.get().hear(state)
    if scores:
        publish(spec.name, retrainer, scores)
    return state


def _close_dead_runs(retrainer: Retrainer) -> None:
    """If the data has changed, no controller succeeds theirs."""
    for spec in retrainer.unfinished_jobs():
        with contextlib.suppress(BadInput):  # its journal may be damaged
            job = errands.state_of(spec.name)
            if job.url and not job.ended and not job.url.endswith(str(flow_run.id)):
                close = partial(dead_runs.close_run, run_id=dead_runs.run_of(job.url))
                in_background(dead_runs.insist, close, threading.Event())


class _Jobs:
    def __init__(self, retrainer: Retrainer, stops: list[ev.StopRequested], turn: Turn) -> None:
        self._retrainer = retrainer
        self._stops = stops
        self._turn = turn

    def train_and_score(self) -> Scores:
        """The current model goes first, so that a script that cannot score it costs no training."""
        retrainer, old = self._retrainer, self._retrainer.incumbent
        current = self._score(old) if old and not retrainer.is_training else None
        job = self._run(retrainer.claim_training)
        if old and current is None:
            current = self._score(old)
        files = job.folder.output / records.EXPORT
        if not (files / records.WEIGHTS).is_file():
            raise BadInput(
                f"{job.spec.name} has left no model in {files}. To be retrained, a script must use "
                f"@regrow.resilient and run.steps. If it does, see `regrow events {job.spec.name}`."
            )
        place, step = (
            f"{job.output_store or job.folder.output}/{records.EXPORT}",
            job.state.progress.step,
        )
        new = Candidate(place, step, ended_early=step < (job.meter.latest.total or 0))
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

    def _score(self, model: Candidate) -> float:
        metrics = self._run(lambda: self._retrainer.claim_scoring(model)).meter.latest.metrics
        if (metric := self._retrainer.policy.metric) not in metrics:
            raise BadInput(
                f"retrain.metric: the script did not log {metric!r} in its last step or after its "
                f"loop. It logged: {', '.join(metrics) or 'nothing'}. Add run.log({metric}=...) "
                "after the loop, on rank 0."
            )
        return metrics[metric]

    def _run(self, claim: Callable[[], Claim]) -> Controller:
        """A job that was stopped or got no nodes is resumed next time. A failed script is not."""
        if self._stops:  # it came as the job before this one was ending
            raise _JobFellShort(
                final_state(ev.JobEnded(outcome="stopped", reason=self._stops[0].reason))
            )
        self._turn.begin((claimed := claim()).spec.name)
        job = Controller(claimed)
        with audience.get().watching(claimed, job):
            ended = run_job(job, self._stops)
        if ended.outcome == "succeeded":
            self._stops += filter(None, [job.state.stop])
            return job
        if job.state.verdict:
            self._retrainer.note(outcome="failed", reason=ended.reason)
        raise _JobFellShort(final_state(ended, job.spec.name))
