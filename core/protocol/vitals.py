"""A rank's vitals: what its worker and agent observe, and whether that shows work or a hang."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal

from regrow.core.common.model import Model

STACK_SIGNAL = 61  # a real-time signal that nothing common uses
# No watchdog report for this long means that native code holds the interpreter.
WATCHDOG_SILENCE_SECONDS = 1.5
# A loop that only polls or spins shows fewer distinct stacks than this.
_STACKS_OF_WORK = 4
_BULK_BYTES_PER_SECOND = 100_000
# A tracker's or a logger's thread moves less than this while the main one hangs.
_SLOW_BYTES_PER_SECOND = 1_000
_BUSY_CORES = 0.1
_GAPS_REMEMBERED = 20

GpuState = Literal[
    "stalled",  # it has a kernel to run, and gets nowhere
    "in_collective",  # it has started one of NCCL's, which has not ended
    "finished",  # with NCCL's, and the rank waits for the others to say the same
    "queued",  # NCCL has a collective, and it is not known whether the GPU is at it or works
    "failed",  # NCCL has reported an error
]


class StepTiming(Model):
    """The seconds of a step that a rank spends outside Regrow's collectives."""

    batches: float  # the micro-batches that it has in a step
    batch_seconds: float  # for each of them, usually
    other_seconds: float
    best_seconds: float  # for all of it, in the quickest fifth of the time


class StackSource(Model):
    """How to get a worker's stacks: `STACK_SIGNAL` to `thread` has them written to `descriptor`."""

    pid: int
    thread: int
    descriptor: int
    flag: int | None = None  # a descriptor, whose first byte is 1 in a micro-batch's body


class WatchdogReport(Model):
    """What a worker's watchdog thread reports to the agent, a few times a second."""

    kind: Literal["watchdog"] = "watchdog"
    source: StackSource | None = None  # only the agent needs it
    progress: int  # changes with each step, and with each collective that ends
    done: int = 0  # the last step that it has completed
    looping: bool = False  # past its first step, and not past its last
    waiting: bool = False  # for other ranks
    in_long_section: bool = False  # in a section that the script has declared long
    exiting: bool = False  # the last report: the script and its exit handlers have ended
    stack: str = ""  # this and the rest, only while there is no progress
    place: str = ""
    own_code: bool = False  # outside forward, backward, the optimizer and collectives
    spinning: bool = False  # in a Python loop that calls nothing, or on a stuck kernel
    device_active: bool = False
    gpu: GpuState | None = None
    socket_bytes: int = 0
    pace: StepTiming | None = None


@dataclass(frozen=True)
class ProcessUsage:
    """The kernel's counters for a worker and its children. Only their growth matters."""

    cpu_seconds: float = 0.0
    io_bytes: int = 0
    main_written: int = 0  # bytes, by the main thread
    main_seconds: float = 0.0  # in which the main thread ran, or waited for a CPU
    on_disk: bool = False
    stopped: bool = False


class RankVitals(Model):
    """One rank's latest report, and for how long it has shown no sign of work."""

    rank: int
    watchdog: WatchdogReport | None  # None for a program that is not Python
    stalled: float = 0.0  # seconds with no progress,
    unmoved: float = 0.0  # with no sure sign of work,
    idle: float = 0.0  # with not even CPU use or a trickle of I/O,
    stopped: float = 0.0  # and stopped by a signal
    since_own_code: float | None = None  # seconds since it was last seen there
    gap: float = 0.0  # the second longest of the recent intervals between progress

    @property
    def waiting(self) -> bool:
        return bool(self.watchdog and self.watchdog.waiting and not self.stopped)

    @property
    def idle_in_training(self) -> float:
        """The part of `idle` that it has spent outside the script's own code."""
        return self.idle if self.since_own_code is None else min(self.idle, self.since_own_code)

    @property
    def gpu(self) -> GpuState | None:
        return self.watchdog.gpu if self.watchdog else None


class VitalsTracker:
    """Computes the vitals of one worker in one generation. Times are monotonic."""

    def __init__(self, now: float) -> None:
        self.watchdog: WatchdogReport | None = None
        self.reported_at = self.progressed_at = now
        self._worked_at = self._active_at = self._ran_at = self._measured_at = now
        self.dumped = self.dumped_place = ""  # the stack of a worker whose watchdog is silent
        self.dumped_own_code = False
        self._in_own_code: float | None = None
        self._stacks: set[str] = set()
        self._stack_counts: Counter[tuple[str, str]] = Counter()  # since it surely worked
        self._usage: ProcessUsage | None = None
        self._socket_bytes = 0
        self._gaps: deque[float] = deque(maxlen=_GAPS_REMEMBERED)

    def add_report(self, report: WatchdogReport, now: float) -> None:
        """Take in a report from the worker's watchdog."""
        before, self.watchdog = self.watchdog, report
        self.reported_at = self._ran_at = now
        if report.own_code or self.dumped_own_code:
            self._in_own_code = now
        self.dumped = self.dumped_place = ""
        self.dumped_own_code = False
        self._stacks.add(report.stack)
        if report.stack and not report.waiting:
            self._stack_counts[report.stack, report.place] += 1
        if before and before.stack and report.stack:
            self._socket_bytes += max(report.socket_bytes - before.socket_bytes, 0)
        if not before or report.progress != before.progress:
            self._gaps.append(now - self.progressed_at if before and before.looping else 0.0)
            self.progressed_at, self._usage = now, None
            self._note_work(now)
        elif (
            report.in_long_section
            or report.device_active
            or (before.waiting and not report.waiting)
        ):
            self._note_work(now)

    def add_usage(self, usage: ProcessUsage, now: float) -> None:
        """Take in the kernel's counters, and decide whether they show work."""
        before, self._usage = self._usage, usage
        seconds, self._measured_at = now - self._measured_at, now
        sent, self._socket_bytes = self._socket_bytes, 0
        if not (before and usage.stopped and usage.cpu_seconds == before.cpu_seconds):
            self._ran_at = now
        if not before or usage.stopped:
            return
        io_bytes = usage.io_bytes - before.io_bytes + sent
        # With no report, native code holds the interpreter, so a long section is still open.
        if io_bytes >= _BULK_BYTES_PER_SECOND * seconds or (
            self.watchdog and self.watchdog.in_long_section
        ):
            self._note_work(now)
        computing = usage.cpu_seconds - before.cpu_seconds > _BUSY_CORES * seconds
        computing |= usage.on_disk or usage.main_seconds - before.main_seconds > seconds / 2
        if len(self._stacks) >= _STACKS_OF_WORK:  # with no CPU use, it may be a loop of retries
            self._active_at, self._stacks = now, set()
            if computing:
                self._note_work(now)
        trickle = io_bytes >= _SLOW_BYTES_PER_SECOND * seconds
        trickle |= usage.main_written > before.main_written  # a loop that polls only reads
        spinning = (
            self.watchdog
            and self.watchdog.spinning
            and now < self.reported_at + WATCHDOG_SILENCE_SECONDS
        )
        if trickle or (computing and not spinning):
            self._active_at = now

    def vitals(self, rank: int, now: float) -> RankVitals:
        """Return the vitals to send to the controller."""
        changes: dict[str, object] = {"source": None}
        in_own_code = now if self.dumped_own_code else self._in_own_code
        if self.watchdog and self.watchdog.exiting:
            changes["place"] = "the interpreter's exit"
        elif now > self.reported_at + WATCHDOG_SILENCE_SECONDS:
            changes |= {"stack": self.dumped, "place": self.dumped_place}
            changes |= {"waiting": False, "gpu": None}
        elif self.watchdog and self.watchdog.waiting:  # a thousand of these would say nothing
            changes["stack"] = ""
        elif self._stack_counts:  # not the latest, which may be just past the end of a pause
            [((changes["stack"], changes["place"]), _)] = self._stack_counts.most_common(1)
        return RankVitals(
            rank=rank,
            watchdog=self.watchdog and self.watchdog.model_copy(update=changes),
            stalled=now - self.progressed_at,
            unmoved=now - self._worked_at,
            idle=now - self._active_at,
            stopped=max(self._measured_at - self._ran_at, 0),
            since_own_code=None if in_own_code is None else now - in_own_code,
            gap=sorted([0.0, 0.0, *self._gaps])[-2],
        )

    def _note_work(self, now: float) -> None:
        self._worked_at = self._active_at = now
        self._stacks, self._stack_counts = set(), Counter()
