"""A job's loss and logged numbers, as append-only JSON Lines in which a redone step comes once."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model, read_versioned
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import StepProgress

# Unless a sink wants every step, points are this share of the run's age apart, up to a minute.
_SPACING = 1 / 2000
_WIDEST_SECONDS = 60.0
_MAX_UNWRITTEN = 100_000
_TAIL_BYTES = 2**20


class _Header(Model):
    format: int = 1


class CurvePoint(Model):
    """The numbers logged at one step. A step can have several points, each with other names."""

    time: float
    step: int
    history: int = 0  # the epoch of the last run with `--from`, whose steps are not redone ones
    logged: dict[str, float] = {}
    samples_per_second: float | None = None


class CurveWriter:
    """Appends points to a job's curve, skipping redone steps and thinning out a long run."""

    def __init__(self, path: Path, state: JobState, *, whole: bool) -> None:
        assert state.started
        self._path, self._began, self._whole = path, state.started.time, whole
        self.refusal: str | None = None
        try:
            check_format(path)
        except BadInput as error:  # no reason not to train
            self.refusal = f"this run's loss and logged numbers are not kept: {error}"
        tail = [] if state.progress.start_from else _tail(path)
        self._history = (
            tail[-1].history if tail else state.run_epoch if state.progress.start_from else 0
        )
        self._step = tail[-1].step if tail else -1
        self._names = {name for one in tail if one.step == self._step for name in one.logged}
        self._last_written: dict[str, float] = {}
        self._unwritten: deque[CurvePoint] = deque(maxlen=_MAX_UNWRITTEN)
        self._rest = b""  # what a full disk did not take

    def note(self, progress: StepProgress, now: float, samples_per_second: float | None) -> None:
        """Queue a point for a progress report if one is due, without touching the disk."""
        if self.refusal or progress.step < self._step:
            return
        opens_history = self._step < 0
        if progress.step > self._step:
            self._step, self._names = progress.step, set()
        logged = {name: one for name, one in progress.logged.items() if name not in self._names}
        self._names.update(logged)
        spacing = 0.0 if self._whole else min((now - self._began) * _SPACING, _WIDEST_SECONDS)
        due = [now >= self._last_written.get(name, -math.inf) + spacing for name in logged]
        if opens_history or any(due) or (logged and progress.step == progress.total):
            self._last_written.update(dict.fromkeys(logged, now))
            position = {"step": progress.step, "history": self._history}
            self._unwritten.append(
                CurvePoint(
                    time=now, **position, logged=logged, samples_per_second=samples_per_second
                )
            )

    def flush(self) -> None:
        """Write the queued points."""
        if not (self._unwritten or self._rest):
            return
        with self._path.open("a+b", buffering=0) as file:
            self._write_rest(file)
            points = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            file.seek(max(file.tell() - 1, 0))
            # A crash may have cut the last line short.
            start = {b"": _line(_Header()), b"\n": b""}.get(file.read(1), b"\n")
            self._rest = start + b"".join(map(_line, points))
            self._write_rest(file)

    def _write_rest(self, file: BinaryIO) -> None:
        while self._rest:
            self._rest = self._rest[file.write(self._rest) :]


def _line(model: Model) -> bytes:
    return model.model_dump_json().encode() + b"\n"


def check_format(path: Path) -> None:
    """Raise `BadInput` if a later release has written the curve."""
    with contextlib.suppress(OSError), _opened(path):
        pass


def read(path: Path, offset: int, most: int) -> tuple[list[CurvePoint], int]:
    """Return up to `most` points from `offset` on, and the offset that follows them."""
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), _opened(path) as file:
        offset = file.seek(max(offset, file.tell()))
        while len(lines) < most and (line := file.readline()).endswith(b"\n"):
            lines.append(line)
    return list(_parsed(lines)), offset + sum(map(len, lines))


def sample(path: Path, most: int) -> list[CurvePoint]:
    """Return all points, or about `most` that are evenly spaced in the file."""
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), _opened(path) as file:
        stride = path.stat().st_size // most
        while line := file.readline():
            lines.append(line)
            if stride > 2 * len(line):
                file.seek(stride - 2 * len(line), 1)
                file.readline()
    return list(_parsed(lines))


def _tail(path: Path) -> list[CurvePoint]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        points = list(_parsed(file))
        return [one for one in points if one.history == points[-1].history]
    return []


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        with contextlib.suppress(ValidationError):
            read_versioned(_Header, file.readline(), str(path), "curve")
        yield file


def _parsed(lines: Iterable[bytes]) -> Iterator[CurvePoint]:
    for line in lines:
        with contextlib.suppress(ValidationError):  # a lost point is no reason to show none
            yield CurvePoint.model_validate_json(line)
