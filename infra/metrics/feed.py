"""Sends each point of a job's training curve to an experiment tracker, once."""

import contextlib
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from regrow.core.common.model import Model, read_versioned
from regrow.infra.state import curve
from regrow.infra.state.home import JobFolder, replace_file

_BATCH = 500


class ExperimentTracker(Protocol):
    """A tool that stores every step's metrics: TensorBoard or MLflow."""

    name: str
    place: str  # where it writes; if that changes, the whole curve is sent again

    def write(self, points: Sequence[curve.CurvePoint], *, rolled_back: bool) -> None:
        """Write points of one history. `rolled_back` marks the first ones after `--from`."""

    def caught_up(self, history: int) -> None:
        """Learn that every point so far has been written."""


class FeedBookmark(Model):
    """How much of the curve a tracker has received, as stored in the job's folder."""

    format: int = 1
    place: str
    offset: int = 0
    history: int = 0


def _path(folder: JobFolder, tracker: str) -> Path:
    return folder.path / f"sent-to-{tracker}.json"


def read_bookmark(folder: JobFolder, tracker: str) -> FeedBookmark | None:
    """Return a tracker's bookmark, or None if it is missing or damaged."""
    path = _path(folder, tracker)
    with contextlib.suppress(OSError, ValidationError):
        return read_versioned(FeedBookmark, path.read_bytes(), str(path), "bookmark")
    return None


class TrackerFeed:
    """The sink that sends a tracker the curve's new points, and bookmarks its progress."""

    seconds_between = 1.0

    def __init__(self, folder: JobFolder, tracker: ExperimentTracker) -> None:
        self._folder, self._tracker = folder, tracker
        kept = read_bookmark(folder, tracker.name)
        self._bookmark = (
            kept if kept and kept.place == tracker.place else FeedBookmark(place=tracker.place)
        )

    def send(self) -> None:
        while True:
            points, offset = self._next_batch()
            if offset == self._bookmark.offset:
                return self._tracker.caught_up(self._bookmark.history)
            history = points[0].history if points else self._bookmark.history
            if points:
                self._tracker.write(points, rolled_back=history != self._bookmark.history)
            self._bookmark = FeedBookmark(place=self._tracker.place, offset=offset, history=history)
            replace_file(_path(self._folder, self._tracker.name), self._bookmark.model_dump_json())

    def _next_batch(self) -> tuple[list[curve.CurvePoint], int]:
        """Read points of one history, so that one write is either bookmarked or retried."""
        points, offset = curve.read(self._folder.curve, self._bookmark.offset, _BATCH)
        alike = len(list(takewhile(lambda one: one.history == points[0].history, points)))
        if alike < len(points):
            return curve.read(self._folder.curve, self._bookmark.offset, alike)
        return points, offset
