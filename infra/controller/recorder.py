"""Keeps a running job's state in step with its journal, and lets threads wait for changes."""

import logging
import math
import threading
import time
from collections.abc import Callable

from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.recovery import decisions, takeover
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.state import live_progress

# Some conditions depend on the time since an event. A waiting thread therefore checks again after a
# share of the time since the last one, within these bounds.
_POLL_SHARE, _MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 0.05, 0.25
# The share of a core that one waiting thread may use, when it is woken rarely and when often.
_IDLE_SHARE, _BUSY_SHARE = 0.005, 0.1
_CHEAP_SECONDS = 0.0003

_LOG = logging.getLogger(__name__)


class JobRecorder:
    """A running job's state, which any thread may change by recording an event in the journal."""

    def __init__(self, opened: OpenedJob) -> None:
        self.spec, self.folder, self.state = opened.spec, opened.folder, opened.state
        self.meter = live_progress.ProgressMeter(
            live_progress.read(self.folder) if opened.previous_leader else None
        )
        self.journal = opened.writer
        self.lock = threading.Condition()  # held to change the state, and notified afterwards
        self.sealed = threading.Event()  # once set, nothing is recorded and no thread waits
        self._changed_at = time.monotonic()
        self.superseded = False  # a newer controller has taken the job over

    def record(self, event: ev.Event) -> None:
        """Append an event to the journal, apply it to the state and wake the waiting threads."""
        with self.lock:
            if self.sealed.is_set() or (self.state.ended and isinstance(event, ev.JobEnded)):
                return
            stamp: dict[str, object] = {"time": time.time()}
            if isinstance(event, ev.WithProgress):
                stamp["tally"] = self.meter.latest.tally
            if isinstance(event, ev.GenerationEnded):
                stamp["step"] = max(self.state.progress.step, self.meter.latest.step)
            elif isinstance(event, ev.JobEnded):
                stamp["step"] = decisions.last_step(self.state, self.meter.latest.step)
            event = event.model_copy(update=stamp)
            self.journal.append(event)
            if self.journal.superseded:
                self.step_down()
                return
            _LOG.debug("recorded %s %s", type(event).__name__, getattr(event, "reason", ""))
            self.state = apply(self.state, event)
            self.wake()
            self._on_recorded(event)

    def _on_recorded(self, event: ev.Event) -> None:
        """Let a subclass act on an event, with the lock still held."""

    def decide(self, rule: Callable[[JobState], ev.Event | None]) -> ev.Event | None:
        """Record and return the event that `rule` chooses, with no change of state in between."""
        with self.lock:
            if event := rule(self.state):
                self.record(event)
            return None if self.sealed.is_set() else event  # or a loop over it would never end

    def wait_for(self, condition: Callable[[JobState], object], seconds: float = math.inf) -> None:
        """Block until `condition` holds, `seconds` have passed or the controller closes."""
        deadline = time.monotonic() + seconds
        while True:
            with self.lock:
                began = time.thread_time()
                if condition(self.state) or self.sealed.is_set() or time.monotonic() > deadline:
                    return
                cost, now = time.thread_time() - began, time.monotonic()
                quiet = now - self._changed_at
                poll = min(quiet * _POLL_SHARE, _MAX_POLL_SECONDS, deadline - now)
                self.lock.wait(max(poll, _MIN_POLL_SECONDS, cost / _IDLE_SHARE))
            # A thousand replies may each wake it, and checking a thousand nodes takes a while.
            if cost > _CHEAP_SECONDS:
                time.sleep(cost / _BUSY_SHARE)

    def wake(self) -> None:
        """Make the waiting threads check again, as after a change that is not in the state."""
        with self.lock:
            self._changed_at = time.monotonic()
            self.lock.notify_all()

    def step_down(self) -> None:
        """Yield to a newer controller: from now on, record, command and release nothing."""
        with self.lock:
            _LOG.debug("a newer controller has taken the job over")
            self.superseded = True
            self.sealed.set()
            ended = ev.JobEnded(outcome="failed", reason=takeover.SUPERSEDED, time=time.time())
            self.state = apply(self.state, ended)
            self.lock.notify_all()
