"""Processes that load micro-batches ahead of the loop.

torch's DataLoader cannot serve here. It raises a loader's death from a signal handler, which may
be in the middle of the optimizer, and it drops what it has prefetched when the order changes.
"""

import contextlib
import gc
import os
import queue
import signal
import socket
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn

import torch

from regrow.training.data import batch_transport

Key = tuple[int, int]  # a step, and a micro-batch's index in it
Load = Callable[[int, int], Any]

_POLL_SECONDS = 0.05
_kept: dict[Hashable, "LoaderPool"] = {}


def keep(new: "LoaderPool", purpose: Hashable) -> "LoaderPool":
    """Return the loaders from before a recovery if they have the same purpose, or else `new`."""
    if purpose not in _kept:
        close_kept()
    return _kept.setdefault(purpose, new)


def close_kept() -> None:
    """End the loaders that were kept across recoveries."""
    while _kept:
        _kept.popitem()[1].close()


class _Died(Exception):
    pass


class _Process:
    def __init__(self, load: Load) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:  # each stays open for as long as a file that is made of it
            self._pid = os.fork()
            self._file = (ours if self._pid else theirs).makefile("rwb")
        if not self._pid:
            self._serve(load)

    def ask(self, key: Key, pinned_for: torch.device | None) -> Any:
        try:
            batch_transport.send(self._file, key)
            batch, error = batch_transport.receive(self._file, pinned_for)
        except (EOFError, ConnectionError):
            raise _Died from None
        if error:
            raise error
        return batch

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _serve(self, load: Load) -> NoReturn:
        """Load batches until the worker's end of the socket closes."""
        try:
            gc.freeze()  # a process group or a GPU tensor must not be freed in a fork
            torch.set_num_threads(1)
            for number in (signal.SIGTERM, signal.SIGINT):  # the worker decides what they mean
                signal.signal(number, signal.SIG_IGN)
            while True:
                key = batch_transport.receive(self._file)
                try:
                    batch_transport.send(self._file, (load(*key), None))
                except Exception as error:  # noqa: BLE001 - raised again in the worker
                    batch_transport.send(self._file, (None, _portable(error)))
        finally:
            os._exit(0)


def _portable(error: Exception) -> Exception:
    trace = "".join(traceback.format_exception(error)).rstrip()
    if not batch_transport.survives(error):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"\nIn a loader process:\n{trace}")
    return error


class LoaderPool:
    """A pool of loader processes. It refers to nothing of the script's, so old models are freed."""

    def __init__(self, count: int, pinned_for: torch.device | None) -> None:
        self._count = count
        self._pinned_for = pinned_for
        self._processes: list[_Process] = []
        self._pending: dict[Key, Future[Any]] = {}

    def take(
        self, load: Load, key: Key, upcoming: list[Key], while_waiting: Callable[[], None]
    ) -> Any:
        """Return one batch, and start loading the upcoming ones."""
        # An error in prefetching may have been transient, so new processes try once more.
        with contextlib.suppress(Exception):
            return self._take(load, key, upcoming, while_waiting)
        try:
            return self._take(load, key, upcoming, while_waiting)
        except _Died:
            raise RuntimeError(
                f"A loader process died twice over a batch of step {key[0]}. It may have run out "
                "of memory, or crashed in the dataset's code: num_workers=0 shows which."
            ) from None

    def _take(
        self, load: Load, key: Key, upcoming: list[Key], while_waiting: Callable[[], None]
    ) -> Any:
        self.open(load)
        for past in [one for one in self._pending if one[0] < key[0]]:
            self._pending.pop(past).cancel()
        for wanted in [key, *upcoming]:
            if wanted not in self._pending:
                self._pending[wanted] = self._threads.submit(self._ask, wanted)
        while not wait([self._pending[key]], _POLL_SECONDS).done:
            while_waiting()
        answer = self._pending.pop(key)
        if answer.exception():
            self.close()
        return answer.result()

    def close(self) -> None:
        """Kill the processes, and drop what they have prefetched."""
        processes, self._processes, self._pending = self._processes, [], {}
        for process in processes:
            process.kill()
        if processes:
            self._threads.shutdown(cancel_futures=True)
        for process in processes:
            process.close()

    def open(self, load: Load) -> None:
        """Fork the processes, unless they are running."""
        if self._processes:
            return
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self._count, "regrow-loader")
        for _ in range(self._count):
            self._processes.append(_Process(load))
            self._idle.put(self._processes[-1])

    def _ask(self, key: Key) -> Any:
        process = self._idle.get()
        try:
            return process.ask(key, self._pinned_for)
        finally:
            self._idle.put(process)
