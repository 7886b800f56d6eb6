"""Runs blocking work in threads while the caller stays free to give up."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.02
_MAX_THREADS = 32


def map_in_threads(
    work: Callable[[T], R],
    items: Iterable[T],
    while_waiting: Callable[[], None] = lambda: None,
    threads: int = _MAX_THREADS,
) -> list[R]:
    """Returns `work` of each item, in order. `while_waiting` may raise, to give up.

    An executor would hold the process up at its exit.
    """
    jobs: list[tuple[T, Future[R]]] = [(item, Future()) for item in items]
    waiting: SimpleQueue[tuple[T, Future[R]]] = SimpleQueue()
    for job in jobs:
        waiting.put(job)

    def serve() -> None:
        with contextlib.suppress(Empty):
            while True:
                item, future = waiting.get_nowait()
                try:
                    future.set_result(work(item))
                except Exception as error:  # noqa: BLE001 - raised again by the caller
                    future.set_exception(error)

    try:
        for _ in jobs[:threads]:
            threading.Thread(target=serve, name="regrow-io", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        serve()
    return _results([future for _, future in jobs], while_waiting)


def _results(futures: Sequence[Future[R]], while_waiting: Callable[[], None]) -> list[R]:
    while True:
        done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
        while_waiting()
