"""Turns the signals that a controller receives into requests to stop its job."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from regrow.core.job import events as ev

CTRL_C = "Ctrl-C was pressed"
# One key press can arrive twice, from the terminal and from a wrapper such as make.
_SAME_PRESS_SECONDS = 0.5
# For each active `stop_requests`, the callbacks to run as it ends.
_deferred: list[list[Callable[[], None]]] = []


def defer_until_reported(action: Callable[[], None]) -> None:
    """Defer an action that kills this process until the job's end has been reported."""
    if _deferred:
        _deferred[0].append(action)
    else:
        action()


@contextlib.contextmanager
def stop_requests() -> Iterator[list[ev.StopRequested]]:
    """Yield a list to which each signal adds a request. A second Ctrl-C skips the checkpoint."""
    requests: list[ev.StopRequested] = []
    presses: list[float] = []

    def handle(number: int, _: object) -> None:
        if number != signal.SIGINT:
            requests.append(ev.StopRequested(reason=f"received {signal.Signals(number).name}"))
            return
        presses.append(time.monotonic())
        again = presses[-1] - presses[0] > _SAME_PRESS_SECONDS
        requests.append(ev.StopRequested(reason=CTRL_C, force=again))

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    if "SLURM_JOB_ID" in os.environ:  # what `sbatch --signal` is commonly given
        numbers += [signal.SIGUSR1, signal.SIGUSR2]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # whoever has the main thread has the signals
    before = {number: signal.signal(number, handle) for number in numbers}
    if numbers:
        _deferred.append([])
    try:
        yield requests
    finally:
        for action in _deferred.pop() if numbers else []:
            action()
        for number, handler in before.items():
            signal.signal(number, handler)
