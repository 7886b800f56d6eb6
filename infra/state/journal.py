"""Reads and writes a job's journal: its events, as append-only JSON Lines."""

import contextlib
import errno
import json
import operator
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev

KINDS = [one for one in vars(ev).values() if "kind" in getattr(one, "model_fields", ())]
_ANY_EVENT: Any = Annotated[reduce(operator.or_, KINDS), Field(discriminator="kind")]
_RESERVE_BYTES = 2**18
_OPENING = (ev.JobStarted, ev.TakenOver)
_EVENT: TypeAdapter[ev.Event] = TypeAdapter(_ANY_EVENT, config=ConfigDict(defer_build=True))


class JournalReader:
    """Reads a journal incrementally."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = 0
        self.offset = 0
        self.last: ev.Event | None = None

    def read(self) -> Iterator[ev.Event]:
        """Yield the events that were appended since the last call."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or cut short by a crash
                    return
                self._lines += 1
                self.offset += len(line)
                self.last = self._parse(line)
                yield self.last

    def _parse(self, line: bytes) -> ev.Event:
        try:
            return parse(line)
        except BadInput as error:
            raise BadInput(f"{self._path} {error}.") from None
        except ValueError:
            raise BadInput(
                f"{self._path}, line {self._lines}, is not an event. Repair that line, or move "
                "the file away: the job then resumes from its checkpoints, without its history."
            ) from None


def parse(line: bytes) -> ev.Event:
    """Parse one line.

    Raise `BadInput` if a later release wrote it, and `ValueError` if it is damaged.
    """
    try:
        event = _EVENT.validate_json(line)
        version = event.format if isinstance(event, _OPENING) else ev.JOURNAL_FORMAT
    except ValidationError:
        event, version = None, _version_of(line)
    if version > ev.JOURNAL_FORMAT:
        raise BadInput(
            f"has journal format {version}, and this release reads up to {ev.JOURNAL_FORMAT}. "
            "Upgrade Regrow"
        )
    if event is None:
        raise ValueError("is not an event")
    return event


def _version_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["format"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0


def fence_last_writer(path: Path) -> None:
    """Fence off the journal's last writer, by replacing the file with a copy.

    A writer checks after each append whether it is `superseded`. If it was not, the copy has the
    line.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with path.open("rb") as old, draft.open("wb") as new:
        shutil.copyfileobj(old, new)
        new.flush()
        os.fsync(new.fileno())
        draft.replace(path)
        shutil.copyfileobj(old, new)


class JournalWriter:
    """Appends events to a journal.

    The job's lock allows only one, so that it is safe even on NFS.
    """

    def __init__(self, path: Path, whole_bytes: int) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.ftruncate(self._descriptor, whole_bytes)
        self._unwritten = b""
        self._dirty = False
        # Freed when the disk is full, so that the journal can still record that.
        self._reserve = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
        with contextlib.suppress(OSError):
            self._reserve.write(os.urandom(_RESERVE_BYTES))  # zeros might be compressed

    def append(self, event: ev.Event) -> None:
        """Append an event. On a full disk, it is kept and written with the next one."""
        failing = bool(self._unwritten)
        self._unwritten += event.model_dump_json().encode() + b"\n"
        for last_try in (False, True):
            try:
                while self._unwritten:
                    written = os.write(self._descriptor, self._unwritten)
                    self._unwritten, self._dirty = self._unwritten[written:], True
            except OSError as error:  # a full disk must not end the job; the next append goes on
                with contextlib.suppress(OSError):
                    self._reserve.truncate(max(self._reserve.seek(0, os.SEEK_END) - 2**13, 0))
                if last_try and not failing:
                    print(f"Cannot write {self._path}: {error.strerror}", file=sys.__stderr__)

    @property
    def superseded(self) -> bool:
        """Whether another controller has fenced off this writer, as it can if the lock is lost."""
        try:
            return not os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError as error:  # NFS forgets an open file that another machine has replaced
            return error.errno == errno.ESTALE and os.path.exists(self._path)  # noqa: PTH110

    def sync(self) -> None:
        """Flush to disk. `append` does not, so that no recovery waits for a disk."""
        if self._dirty:
            self._dirty = False
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
        self._reserve.close()
