"""A thread for background work that, unlike an executor, still takes work as the process exits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundThread:
    """Runs functions one at a time, in order, on a daemon thread."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], T]) -> Future[T]:
        """Queue `work`, and return a future for its result."""
        future: Future[T] = Future()
        self._jobs.put((work, future))
        return future

    def close(self, seconds: float | None = None) -> None:
        """End the thread after the queued work, and wait up to `seconds` for that."""
        self._jobs.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job[1].set_result(job[0]())
            except Exception as error:  # noqa: BLE001 - the future raises it again
                job[1].set_exception(error)
            del job  # it may hold a model's tensors
