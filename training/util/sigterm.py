"""Turns SIGTERM to a worker into a request to stop the job, so that the worker lives to save."""

import os
import signal
import threading

from regrow.core.job import events as ev
from regrow.training.util.agent_link import AgentLink


def guard(link: AgentLink) -> bool:
    """Install the handler. False if the script has its own, or this thread may not set one."""

    def ask() -> None:
        link.send(ev.StopRequested(reason=f"worker {pid} received SIGTERM"))

    def handle(number: int, _: object) -> None:
        if os.getpid() == pid:
            threading.Thread(target=ask).start()  # the main thread may be sending just now
        else:  # a child of the script's, which has inherited this handler
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    pid = os.getpid()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return False
    signal.signal(signal.SIGTERM, handle)
    return True
