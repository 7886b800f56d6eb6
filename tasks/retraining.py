"""The tasks of a retraining, other than those of its training and scoring jobs."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from prefect.artifacts import create_markdown_artifact

from regrow.core.checkpoint import registry
from regrow.core.common.text import markdown_text
from regrow.infra.retraining.retrainer import CandidateModel, Retrainer
from regrow.tasks.prefect_events import announce
from regrow.tasks.stage import log, stage, title


class Scores(NamedTuple):
    """A new model, with its score and that of the current model."""

    files: Path
    model: CandidateModel
    candidate: float
    current: float | None


@stage
def check_data(retrainer: Retrainer) -> str | None:
    """Fingerprint the data, and return the reason to skip the retraining if there is one."""
    reason = retrainer.begin()
    title(reason or f"{'resuming' if retrainer.resuming else 'starting'} {retrainer.attempt.job}")
    return reason


@stage
def promote(retrainer: Retrainer, scores: Scores) -> registry.RetrainAttempt:
    """Make the new model the current one, if it scores better."""
    verdict = registry.compare(retrainer.policy, scores.candidate, scores.current)
    if verdict.promote:
        number = retrainer.promote(*scores)
        where = retrainer.registry.location_of(number)
        attempt = retrainer.note(outcome="promoted", reason=f"{verdict.reason}; it is {where}")
    else:
        attempt = retrainer.note(outcome="rejected", reason=verdict.reason)
    title(f"{attempt.outcome}, {verdict.reason}")
    log(f"{attempt.outcome}: {attempt.reason}")
    return attempt


def publish(name: str, retrainer: Retrainer, scores: Scores) -> None:
    """Report a retraining's result to Prefect, as an event and a table that compares the models."""
    attempt, policy = retrainer.attempt, retrainer.policy
    announce(f"model.{attempt.outcome}", name, f"{attempt.job}: {attempt.reason}")
    rows = [
        f"| New, from {markdown_text(attempt.job)} | {scores.candidate:.6g} | {scores.model.step} |"
    ]
    if retrainer.current:
        old = retrainer.current
        rows.append(f"| Version {old.number}, scored again | {scores.current:.6g} | {old.step} |")
    better = "lower" if policy.mode == "min" else "higher"
    start = (
        f"version {attempt.current}" if attempt.warm_start else "the script's own initial weights"
    )
    data = markdown_text(attempt.inputs.data)
    lines = [
        f"## {markdown_text(name)}: {attempt.outcome}\n\n{markdown_text(attempt.reason)}\n",
        f"| Model | {markdown_text(policy.metric)} ({better} is better) | Steps |",
        "| --- | --- | --- |",
        *rows,
        f"\nData: {data}, fingerprint {attempt.inputs.fingerprint[:12]}.",
        f"Training started from {start}.",
    ]
    key = "-".join(re.findall("[a-z0-9]+", f"retrain-{name.lower()}"))
    # The registry has the result, and a server that is down must not turn that into a failure.
    with contextlib.suppress(Exception):
        create_markdown_artifact("\n".join(lines), key, f"The comparison of {attempt.job}")
