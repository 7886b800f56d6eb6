"""Ends a protected worker's generation: it hands its state to its agent, which then kills it."""

import atexit
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from typing import NoReturn

from regrow.core.common.adapters import PROTECTED
from regrow.core.protocol import failure_reports
from regrow.core.protocol import messages as msg
from regrow.training.health import watchdog
from regrow.training.protection.session import ProtectedSession
from regrow.training.util import devices, sigterm
from regrow.training.util.agent_link import AgentLink


class Handover:
    """Carries out the agent's commands in another thread, while the script runs in the main one.

    No exception is injected into the script, which could catch it or save half a step on it.
    """

    def __init__(self, link: AgentLink) -> None:
        self._link, self._pid = link, os.getpid()
        self._joined: Future[ProtectedSession] = Future()
        self._pause, self._pause_now = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._step: int | None = None
        self._is_done = False
        link.send(msg.Attached())
        link.listen(self._on_command)
        self.session = self._joined.result()
        atexit.register(self._at_exit)

    def guard_sigterm(self) -> None:
        """Make SIGTERM stop the job, in place of the script's handler, which could lose a step."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sigterm.guard(self._link)

    def leave(self, cause: BaseException | None = None) -> NoReturn:
        """In the main thread: report why, if there is a cause, hand over and wait to be killed."""
        if cause and not self.session.interrupted:
            plan, step = self.session.plan, self.session.step
            self._link.send(failure_reports.from_exception(cause, plan.generation, step))
        self._hand_over(exiting=False)
        with watchdog.long_section():
            while True:
                time.sleep(3600)

    def leave_if_due(self) -> None:
        """Leave if the job is stopping, as no step will come at which the ranks could agree."""
        if self._pause_now.is_set() and self.session.is_between_loops:
            self.leave()

    def _on_command(self, command: msg.WorkerCommand) -> None:
        if isinstance(command, msg.Join):
            self._joined.set_result(
                ProtectedSession(command, self._link, PROTECTED, pause=self._pause)
            )
            return
        session = self._joined.result()
        if isinstance(command, msg.Pause):
            session.flushes |= command.flush
            self._pause.set()
            if command.final or command.flush:
                self._pause_now.set()
            # After its loop, a script may be left to end, which cancels a resize.
            if session.is_in_loop or (session.is_between_loops and not self._pause_now.is_set()):
                return
        elif isinstance(command, msg.Interrupt) and command.generation < session.plan.generation:
            return
        else:
            session.interrupted = True
        # Not in this thread, which must go on passing the agent's replies to the main one.
        threading.Thread(target=self._hand_over, kwargs={"exiting": False}, daemon=True).start()

    def _hand_over(self, *, exiting: bool) -> None:
        with self._lock:
            if not self._is_done:
                with devices.exiting_if_broken():
                    self._step, self._is_done = self.session.hand_over(), True
            self._link.send(msg.HandedOver(step=self._step, exiting=exiting))

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        session = self.session
        has_failed = getattr(sys, "last_value", None) is not None or session.interrupted
        if session.is_between_loops and not has_failed:
            self._link.send(msg.HandedOver(step=None, exiting=True))
            return
        self._hand_over(exiting=True)
        if not has_failed:
            session.ask_for_save()
            session.writer.wait()
