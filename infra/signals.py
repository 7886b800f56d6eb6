"""Signals that ask a controller to stop its job."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from regrow.core import events as ev

# One key press can arrive twice, from the terminal and from a wrapper such as make.
_SAME_PRESS_SECONDS = 0.5


@contextlib.contextmanager
def stop_requests() -> Iterator[list[ev.StopRequested]]:
    """A handler only notes the signal. A second Ctrl-C gives up on the checkpoint."""
    requests: list[ev.StopRequested] = []
    presses: list[float] = []

    def handle(number: int, _: object) -> None:
        if number != signal.SIGINT:
            requests.append(ev.StopRequested(reason=f"received {signal.Signals(number).name}"))
            return
        presses.append(time.monotonic())
        again = presses[-1] - presses[0] > _SAME_PRESS_SECONDS
        requests.append(ev.StopRequested(reason="Ctrl-C was pressed", force=again))

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # whoever has the main thread has the signals
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
