"""A job's latest step and speed, which stay out of the journal so that a long job's stays small."""

import contextlib
import time
from collections import deque
from itertools import pairwise
from statistics import median

from pydantic import ValidationError

from regrow.core.common.model import Model
from regrow.core.job.events import ProgressSample
from regrow.core.protocol.messages import StepProgress
from regrow.infra.state.home import JobFolder

_RATE_WINDOW_STEPS = 20


class ProgressFigures(Model):
    """A job's latest step, loss, metrics and throughput."""

    step: int = 0
    total: int | None = None
    loss: float | None = None
    metrics: dict[str, float] = {}
    samples_per_second: float | None = None


class LiveProgress(ProgressFigures):
    """The contents of a job's `progress.json`."""

    tally: ProgressSample | None = None


def read(folder: JobFolder) -> LiveProgress:
    """Return a job's stored progress, or an empty one."""
    with contextlib.suppress(OSError, ValidationError):
        return LiveProgress.model_validate_json(folder.progress.read_bytes())
    return LiveProgress()


class ProgressMeter:
    """Tracks a running job's latest progress, and its speed over the last steps."""

    def __init__(self, latest: LiveProgress | None = None) -> None:
        self.latest = latest or LiveProgress()
        self._generation = 0
        self._seen: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_STEPS)

    @property
    def step_seconds(self) -> float:
        """The median time of a step, which one long evaluation does not move. 0 while unknown."""
        each = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(self._seen)]
        return median(each or [0.0])

    def note(self, progress: StepProgress, now: float) -> None:
        """Take in a progress report that was made at the monotonic time `now`."""
        if progress.generation != self._generation:
            self._generation = progress.generation
            self._seen.clear()
        rate = self.latest.samples_per_second
        if not self._seen or progress.step > self._seen[-1][1]:
            self._seen.append((now, progress.step))
            then, step = self._seen[0]
            if now > then and progress.samples_per_step:
                rate = (progress.step - step) * progress.samples_per_step / (now - then)
        tally = self.latest.tally
        if (stalled := progress.stall_seconds) is not None:
            position = {"generation": progress.generation, "step": progress.step}
            ended = time.time() - (time.monotonic() - now)
            tally = ProgressSample(**position, time=ended, stall_seconds=stalled)
        self.latest = LiveProgress(
            step=progress.step,
            total=progress.total or (None if progress.samples_per_step else self.latest.total),
            loss=self.latest.loss if progress.loss is None else progress.loss,
            metrics=self.latest.metrics | progress.metrics,
            samples_per_second=rate,
            tally=tally,
        )
