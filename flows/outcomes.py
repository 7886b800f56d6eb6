"""Converts between a flow run's parameters and states, and a job's spec and outcome."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect.logging import get_run_logger
from prefect.states import Cancelled, Completed, Failed, State

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.common.text import printable
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.infra.jobs import specs

_REFUSED = "Refused"


def load_job(job_file: str, given: Mapping[str, Any] | None = None) -> JobSpec:
    """Load the job file that a flow run names, from disk or S3, with the run's overrides."""
    overrides = {key: value for key, value in (given or {}).items() if value not in (None, "")}
    if not is_s3(job_file):
        full = os.path.expanduser(job_file.strip())  # noqa: PTH111 - Path's raises on `~nobody`
        if not (Path(full).is_absolute() or os.path.isfile(full)):  # noqa: PTH113
            raise BadInput(f"job_file is {job_file!r}. Give its full path on the worker's machine.")
        return specs.to_run(Path(full).absolute(), overrides, _warn)
    from regrow.infra.jobs import sending

    path = sending.receive(job_file)
    sending.load_secrets(specs.from_file(path))
    return specs.from_file(path, overrides)


def _warn(line: str) -> None:
    get_run_logger().warning("%s", line)


def refusal(error: BadInput) -> State[Any]:
    """Return the final state of a flow run whose input is bad."""
    return Failed(name=_REFUSED, message=printable(str(error)))


def final_state(ended: ev.JobEnded, job: str | None = None) -> State[Any]:
    """Return the flow run's final state for the way that its job has ended."""
    message = printable(f"{job or ''} {narrate(ended)}".strip())
    if ended.outcome == "stopped":
        return Cancelled(name="Stopped", message=message)
    if ended.outcome == "refused":
        return Failed(name=_REFUSED, message=message)
    return Completed(message=message) if ended.outcome == "succeeded" else Failed(message=message)


def outcome_of(state: State[Any]) -> ev.Outcome:
    """Return the job's outcome that a flow run's final state stands for."""
    if state.name == _REFUSED:
        return "refused"
    return "succeeded" if state.is_completed() else "stopped" if state.is_cancelled() else "failed"
