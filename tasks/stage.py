"""What every stage's task has in common."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Failed, State

from regrow.core.errors import BadInput
from regrow.core.text import one_line, printable

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_NAME = 140


def stage(work: Callable[P, R]) -> Task[P, R]:
    """A task that is retried when it raises. It reads its position from the job's state."""
    made: Task[P, R] = task(
        work,  # type: ignore[call-overload]
        name=work.__name__,
        retries=3,
        retry_delay_seconds=[0.1, 1, 5],
        retry_condition_fn=lambda _task, _run, state: _may_pass(state.data),
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    return made


def _may_pass(result: object) -> bool:
    return isinstance(result, Exception) and not isinstance(result, BadInput)


def title(about: str) -> None:
    """Name the running task. The name travels with its next state, so no request is made."""
    context = TaskRunContext.get()
    assert context
    context.task_run.name = one_line(f"{context.task.name}: {about}", _LONGEST_NAME)


def log(text: str) -> None:
    get_run_logger().info("%s", printable(text))


def red(reason: str) -> State[Any]:
    """The task did its work, and what it watched over failed. That is not retried."""
    return Failed(message=printable(reason))
