"""Writes a job's curve as TensorBoard's event files."""

import io
from collections.abc import Sequence
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from regrow.core.job.events import JobStarted
from regrow.infra.state.curve import CurvePoint


class TensorBoard:
    """The TensorBoard tracker.

    It appends to the file itself, as TensorBoard's writer thread would hide a full disk.
    """

    name = "tensorboard"

    def __init__(self, folder: str, started: JobStarted) -> None:
        self._folder = Path(folder, f"{started.name}-{started.run_id[:8]}")
        self._file = self._folder / f"events.out.tfevents.{started.time:.0f}.{started.epoch:06d}"
        self.place = str(self._folder)
        self._may_repeat = True  # a killed process may have written past its bookmark

    def write(self, points: Sequence[CurvePoint], *, rolled_back: bool) -> None:
        first, events = points[0], list[Any]()
        if rolled_back:  # TensorBoard drops what it has from this step on, but not at a first start
            restart = SessionLog(status=SessionLog.START)
            events += [Event(wall_time=first.time, step=first.step + 1, session_log=restart)] * 2
        for point in [one for one in points if one.logged]:
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in point.logged.items()]
            events.append(
                Event(wall_time=point.time, step=point.step, summary=Summary(value=values))
            )
        if not events:
            return
        records = b"".join(map(_record, events))
        if not (size := self._file.stat().st_size if self._file.exists() else 0):
            records = _record(Event(wall_time=first.time, file_version="brain.Event:2")) + records
        elif self._may_repeat:
            repeated = self._bytes_from(_record(events[0]))
            self._may_repeat, records = repeated > len(records), records[repeated:]
        self._append(records, size)

    def _bytes_from(self, record: bytes) -> int:
        with self._file.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            return len(content) - at if (at := content.find(record)) >= 0 else 0

    def _append(self, records: bytes, size: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab", buffering=0) as file:
            try:
                while records:
                    records = records[file.write(records) :]
            except OSError:
                self._may_repeat = True
                file.truncate(size)  # TensorBoard reads nothing after half a record
                raise

    def caught_up(self, history: int) -> None:
        pass


def _record(event: Any) -> bytes:
    RecordWriter(framed := io.BytesIO()).write(event.SerializeToString())
    return framed.getvalue()
