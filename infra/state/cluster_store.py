"""The files of this home's shared cluster. Commands use them with or without a governor."""

import os
import time
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import read_versioned
from regrow.core.job import events as ev
from regrow.core.scheduler.allocations import Allocations
from regrow.core.scheduler.records import (
    ClaimRequest,
    ClusterRecord,
    ClusterStatus,
    DropRecord,
    Submission,
)
from regrow.infra.state.home import JobFolder, home, is_locked, make_folder, replace_file

M = TypeVar("M", bound=BaseModel)


def _read(kind: type[M], path: Path) -> M | None:
    try:
        return read_versioned(kind, path.read_bytes(), str(path), "cluster")
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise BadInput(f"{path} is damaged or unreadable. Repair it, or move it away.") from None


def _write(path: Path, record: BaseModel, *, durable: bool = True) -> None:
    make_folder(path.parent, "REGROW_HOME")
    replace_file(path, record.model_dump_json(), durable=durable)


class RecordFile(Generic[M]):
    """One record in a JSON file."""

    def __init__(self, kind: type[M], path: Path, *, durable: bool = True) -> None:
        self._kind, self._path, self._durable = kind, path, durable

    def read(self) -> M | None:
        """Return the record, or None if the file does not exist."""
        return _read(self._kind, self._path)

    def write(self, record: M) -> None:
        _write(self._path, record, durable=self._durable)


class RecordFolder(Generic[M]):
    """Records by name, each in its own file so that no two commands write the same one."""

    def __init__(self, kind: type[M], folder: Path) -> None:
        self.unreadable: dict[str, str] = {}
        self._kind, self._folder = kind, folder
        self._seen: dict[str, tuple[tuple[int, int], M]] = {}

    def read(self, name: str) -> M | None:
        return _read(self._kind, self._folder / f"{name}.json")

    def has(self, name: str) -> bool:
        return (self._folder / f"{name}.json").exists()

    def write(self, name: str, record: M) -> None:
        _write(self._folder / f"{name}.json", record)

    def remove(self, name: str) -> None:
        (self._folder / f"{name}.json").unlink(missing_ok=True)

    def all(self) -> dict[str, M]:
        """Return every readable record, rereading only changed files.

        See `unreadable` for the rest.
        """
        seen, self.unreadable = {}, {}
        for entry in os.scandir(self._folder) if self._folder.is_dir() else ():
            if (name := entry.name.removesuffix(".json")) == entry.name or name.startswith("."):
                continue
            try:
                stamp, known = (entry.inode(), entry.stat().st_mtime_ns), self._seen.get(name)
                if record := known[1] if known and known[0] == stamp else self.read(name):
                    seen[name] = (stamp, record)
            except FileNotFoundError:
                continue
            except BadInput as error:
                self.unreadable[name] = str(error)
        self._seen = seen
        return {name: record for name, (_, record) in seen.items()}


class ClusterStore:
    """The stored state of this home's shared cluster: its spec, queue, claims and allocations."""

    def __init__(self) -> None:
        self.path = home() / "cluster"
        self.lock = home() / "locks" / ".govern"
        self.record = RecordFile(ClusterRecord, self.path / "cluster.json")
        self.allocations = RecordFile(Allocations, self.path / "book.json")
        self.status = RecordFile(ClusterStatus, self.path / "picture.json", durable=False)
        self.queue = RecordFolder(Submission, self.path / "queue")
        self.claims = RecordFolder(ClaimRequest, self.path / "claims")
        self.dropped = RecordFolder(DropRecord, self.path / "left")

    def require_record(self) -> ClusterRecord:
        """Return the stored cluster file, or raise `BadInput` if there is no cluster."""
        if not (record := self.record.read()):
            raise BadInput(
                f"There is no cluster under {home()}. Start one with `regrow govern CLUSTER.yaml`."
            )
        return record

    @property
    def governed(self) -> bool:
        return is_locked(self.lock)

    def lock_of(self, job: str) -> Path:
        """Return the lock that a submitted job's process holds, from before it starts."""
        return home() / "locks" / f".submitted-{job}"

    def drop(self, job: str, outcome: ev.Outcome, reason: str) -> None:
        """Take a job off the queue, and record why."""
        self.dropped.write(job, DropRecord(time=time.time(), outcome=outcome, reason=reason))
        self.queue.remove(job)


def pool_name(cluster: str) -> str:
    """Return the name of the job that holds a cluster's nodes, with its own folder and journal."""
    return f"{cluster[:58]}.pool"


def is_pool(folder: JobFolder) -> bool:
    """Return whether a job folder belongs to a cluster's pool."""
    return (folder.path / "pool").exists()
