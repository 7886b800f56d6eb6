"""Turns a stage of a job into a Prefect task, and lets it name itself and log."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.results import ResultRecord
from prefect.states import Failed, State

from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line, printable
from regrow.infra.prefect import compat

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_NAME = 140


@dataclass(frozen=True)
class Fault:
    """The result of a task that did its work and saw a node or a worker fail."""

    reason: str


def stage(work: Callable[P, R]) -> Callable[P, R]:
    """Run a function as the Prefect task of the same name, and retry it when it raises.

    A retry reads its position from the job's state. A task that returns a `Fault` is shown as
    failed and is not retried, and its caller gets the `Fault`.
    """

    @wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> R | State[Any]:
        compat.forget_finished_tasks()
        result = work(*args, **kwargs)
        if isinstance(result, Fault):
            return Failed(message=printable(result.reason), data=result)
        return result

    as_task = task(
        run,  # type: ignore[call-overload]
        name=work.__name__.removeprefix("_"),
        retries=3,
        retry_delay_seconds=[0.1, 1, 5],
        retry_condition_fn=lambda _task, _run, state: _is_retryable(state.data),
        cache_policy=NO_CACHE,
        persist_result=False,
    )

    @wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if isinstance(result := as_task(*args, **kwargs), State):
            result = result.data.result if isinstance(result.data, ResultRecord) else result.data
        return cast(R, result)

    return call


def _is_retryable(result: object) -> bool:
    return isinstance(result, Exception) and not isinstance(result, BadInput)


def title(about: str) -> None:
    """Name the running task. The name is sent with its next state, so no request is made."""
    context = TaskRunContext.get()
    assert context
    context.task_run.name = one_line(f"{context.task.name}: {about}", _LONGEST_NAME)


def log(text: str) -> None:
    """Write a line to the running task's log in Prefect."""
    get_run_logger().info("%s", printable(text))
