"""Times a rank's steps, apart from its waits for other ranks, so that stragglers can be found."""

import contextlib
import os
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from regrow.core.health import stragglers
from regrow.core.protocol.vitals import StepTiming

TimeKind = Literal["batch", "other", "waiting"]


class _Clock(Protocol):
    def now(self) -> Any: ...

    def seconds(self, start: Any, end: Any) -> float | None:
        """Return the time between two readings. None while the device has not reached `end`."""

    def close(self) -> None: ...


class _HostClock:
    def __init__(self, *, shared_machine: bool) -> None:
        self._schedule = None
        if shared_machine:
            with contextlib.suppress(OSError):
                self._schedule = Path("/proc/thread-self/schedstat").open("rb", 0)  # noqa: SIM115

    def now(self) -> int:
        if not self._schedule:
            return time.monotonic_ns()
        return time.monotonic_ns() - int(os.pread(self._schedule.fileno(), 128, 0).split()[1])

    def seconds(self, start: int, end: int) -> float:
        return (end - start) / 1e9

    def close(self) -> None:
        if self._schedule:
            self._schedule.close()


class _GpuClock:
    """Times by events in the GPU's stream, so that the host never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def now(self) -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
        return start.elapsed_time(end) / 1e3 if start.query() and end.query() else None

    def close(self) -> None:
        pass


class StepTimer:
    """Splits each step's time into micro-batches, other work and waiting, and averages it."""

    def __init__(self, device: torch.device, *, shared_machine: bool) -> None:
        on_gpu = device.type == "cuda"
        self._clock: _Clock = (
            _GpuClock(device) if on_gpu else _HostClock(shared_machine=shared_machine)
        )
        self._stretches: deque[stragglers.TimingWindow] = deque(maxlen=stragglers.WINDOWS)
        self._steps: deque[list[tuple[TimeKind, int, Any]]] = deque(
            [[]]
        )  # laps, not yet in the sums
        self._sums: Counter[str] = Counter()
        self._began, self._last = time.monotonic(), self._clock.now()

    def lap(self, kind: TimeKind, batches: int = 0) -> None:
        """Attribute the time since the last lap to `kind`."""
        self._steps[-1].append((kind, batches, self._clock.now()))

    def step(self) -> StepTiming | None:
        """End a step. Returns the rank's pace, when there is a new figure for it."""
        self.lap("other")
        while self._steps and self._count(self._steps[0]):
            self._steps.popleft()
        self._steps.append([])
        sums = self._sums
        if time.monotonic() < self._began + stragglers.WINDOW_SECONDS or not sums["steps"]:
            return None
        means = (sums[name] / sums["steps"] for name in ("batches", "batch", "other"))
        self._stretches.append(stragglers.TimingWindow(*means))
        self._began, self._sums = time.monotonic(), Counter()
        full = len(self._stretches) == stragglers.WINDOWS
        return stragglers.timing_of(self._stretches) if full else None

    def close(self) -> None:
        self._clock.close()

    def _count(self, laps: list[tuple[TimeKind, int, Any]]) -> bool:
        """Add a step to the sums, unless the device is still working on it."""
        step: Counter[str] = Counter(steps=1)
        last = self._last
        for kind, batches, end in laps:
            if (seconds := self._clock.seconds(last, end)) is None:
                return False
            step.update({kind: seconds, "batches": batches})
            last = end
        self._sums.update(step)
        self._last = last
        return True
