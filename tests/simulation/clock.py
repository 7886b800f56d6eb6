"""Time and threads that a seed decides. Threads are greenlets, so one runs until it waits."""

import heapq
import itertools
import math
import traceback
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

TICK = 0.5
_PREEMPTION_CHANCE = 0.05


class Clock:
    def __init__(self, random):
        self.random, self.now = random, 1000.0
        self._queue, self._order = [], itertools.count()

    def at(self, time, work, *args):
        heapq.heappush(self._queue, (time, next(self._order), work, args))

    def within(self, seconds, work, *args):
        self.at(self.now + self.random.random() * seconds, work, *args)

    def skip(self, seconds):
        """Move the time on, and all that is scheduled with it."""
        self.now += seconds
        self._queue = [(time + seconds, *rest) for time, *rest in self._queue]

    def tick(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, work, args = heapq.heappop(self._queue)
            work(*args)
        self.now = end


class Process:
    """It can be killed or frozen wherever one of its threads is."""

    def __init__(self, clock):
        self.clock, self.alive, self.frozen = clock, True, False
        self._threads, self._overdue = [], []

    def spawn(self, work, *args):
        self._threads.append(thread := SimulatedThread(self, work, args))
        self.clock.within(0.01, self.resume, thread, 0)
        return thread

    def resume(self, thread, turn):
        if self.frozen:
            self._overdue.append((thread, turn))
        elif self.alive and thread.turn == turn:
            thread.turn += 1
            thread.switch()

    def kill(self):
        self.alive = False
        if getcurrent() in self._threads:
            getcurrent().parent.switch()

    def freeze(self):
        self.frozen = True
        if (thread := getcurrent()) in self._threads:
            self._overdue.append((thread, thread.turn))  # first, as it may hold a lock
            thread.parent.switch()

    def thaw(self):
        self.frozen, overdue, self._overdue = False, self._overdue, []
        for thread, turn in overdue:
            self.resume(thread, turn)

    def stacks(self):
        """For each thread that waits, the functions that it is in."""
        frames = [thread.gr_frame for thread in self._threads if thread.gr_frame]
        stacks = [[one for one, _ in traceback.walk_stack(frame)] for frame in frames]
        return [
            " < ".join(f.f_code.co_name for f in stack if f.f_code.co_filename != __file__)
            for stack in stacks
        ]

    def free_threads(self):
        """Frees the stacks. What they would do on the way out ends at their first lock."""
        self.alive = False
        for thread in self._threads:
            thread.throw()


class SimulatedThread(greenlet):
    def __init__(self, process, work, args):
        scheduler = getcurrent()
        super().__init__(
            parent=scheduler.parent if isinstance(scheduler, SimulatedThread) else scheduler
        )
        self.process, self.clock, self.turn = process, process.clock, 0
        self.done, self._work, self._args = Event(), work, args

    def run(self):
        self._work(*self._args)
        self.done.set()

    def sleep_until(self, time):
        if not self.process.alive:
            raise GreenletExit
        if time < math.inf:
            self.clock.at(time, self.process.resume, self, self.turn)
        self.parent.switch()


def sleep(seconds):
    thread = getcurrent()
    thread.sleep_until(thread.clock.now + seconds)


class Condition:
    """A lock too. No thread is preempted while it holds one, and any may be as it lets go."""

    def __init__(self):
        self._depth, self._waiting = 0, {}

    def __enter__(self):
        if not getcurrent().process.alive:
            raise GreenletExit
        self._depth += 1

    def __exit__(self, kind, *_):
        self._depth -= 1
        random = getcurrent().clock.random
        if not (self._depth or kind) and random.random() < _PREEMPTION_CHANCE:
            sleep(random.random() * 0.1)

    def wait(self, timeout=None):
        """Timeouts are rounded up to a tick, or polling would be most of a simulation's cost."""
        thread, depth, self._depth = getcurrent(), self._depth, 0
        end = math.inf if timeout is None else ((thread.clock.now + timeout) // TICK + 1) * TICK
        self._waiting[thread] = thread.turn
        thread.sleep_until(end)
        self._waiting.pop(thread, None)
        self._depth = depth

    def notify_all(self):
        for thread, turn in self._waiting.items():
            thread.clock.within(0.06, thread.process.resume, thread, turn)
        self._waiting.clear()


class Event:
    def __init__(self):
        self._set, self._changed = False, Condition()

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        self._changed.notify_all()

    def wait(self, timeout=None):
        if not self._set:
            self._changed.wait(timeout)
        return self._set


class Thread:
    def __init__(self, target, args=(), **_):
        self._work = target, *args

    def start(self):
        self._thread = getcurrent().process.spawn(*self._work)

    def join(self, timeout=None):
        self._thread.done.wait(timeout)


class Timer(Thread):
    def __init__(self, seconds, work, args):
        cancelled = Event()
        self.cancel = cancelled.set
        super().__init__(lambda: cancelled.wait(seconds) or work(*args))


def _now():
    return getcurrent().clock.now


# In place of the modules.
time = SimpleNamespace(time=_now, monotonic=_now, sleep=sleep, thread_time=float)
threading = SimpleNamespace(
    Condition=Condition, Lock=Condition, Event=Event, Thread=Thread, Timer=Timer
)
