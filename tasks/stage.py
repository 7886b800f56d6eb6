"""What every stage's task has in common."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Failed, State

from regrow.core.errors import BadInput
from regrow.core.text import one_line, printable

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_NAME = 140


def stage(work: Callable[P, R]) -> Task[P, R]:
    """A task that is retried when it raises. It reads its position from the job's state."""

    @wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        _forget_earlier_tasks()
        return work(*args, **kwargs)

    made: Task[P, R] = task(
        run,  # type: ignore[call-overload]
        name=work.__name__,
        retries=3,
        retry_delay_seconds=[0.1, 1, 5],
        retry_condition_fn=lambda _task, _run, state: _may_pass(state.data),
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    return made


def _forget_earlier_tasks() -> None:
    """Prefect keeps a record of each for the run's life, to draw arrows that no stage has."""
    for name in ("run_results", "task_run_assets"):
        getattr(FlowRunContext.get(), name, {}).clear()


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
