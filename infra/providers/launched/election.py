"""Leader election among launchers that share a home: who runs the flow next, and where it listens.

Each candidate holds a locked file whose name sorts by its position, so dead ones drop out by
themselves. The positions only give an order. The job's own lock is what prevents two leaders.
"""

import contextlib
import glob
import itertools
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic import ConfigDict, Field, ValidationError

from regrow.core.common.model import Model
from regrow.core.compat.launch_flags import RendezvousOptions
from regrow.infra.providers.launched.protocol import Candidacy, ServerAddress
from regrow.infra.state.home import JobFolder, home, is_locked, replace_file, take_lock
from regrow.infra.state.identity import LeaderRecord
from regrow.infra.system import mounts

# A launcher that hangs keeps its file locked, and is passed over after this long.
_TURN_SECONDS = 15.0
_SLOW_CHECK_SECONDS = 3.0
_LOCK_SECONDS = 2.0
_READ_TRIES, _READ_PAUSE_SECONDS = 5, 0.1


class ServerRecord(Model):
    """The file that says where a run's rendezvous server is now."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    rendezvous: str
    run_id: str
    epoch: int
    term: int
    location: ServerAddress | None = Field(
        validation_alias="door", serialization_alias="door"
    )  # None: at the endpoint


def rendezvous_key(plan: RendezvousOptions) -> str:
    """Return a string that is equal for the launchers of one rendezvous, and only for those."""
    machine = socket.gethostname() if plan.endpoint.on_loopback else ""
    return ascii([machine, str(plan.endpoint), plan.id])


def _folder_of(folder: JobFolder) -> Path:
    return folder.path / "launchers"


def publish(folder: JobFolder, record: ServerRecord) -> None:
    """Write the server's record. A new run first clears the files of the last one."""
    if not record.term:
        shutil.rmtree(_folder_of(folder), ignore_errors=True)
    _folder_of(folder).mkdir(exist_ok=True)
    replace_file(_folder_of(folder) / "lobby.json", record.model_dump_json())


def _read(folder: JobFolder) -> ServerRecord | None:
    with contextlib.suppress(OSError, ValidationError):
        os.close(
            os.open(_folder_of(folder), os.O_RDONLY)
        )  # or NFS may show the old file for a minute
        return ServerRecord.model_validate_json((_folder_of(folder) / "lobby.json").read_bytes())
    return None


def _is_live(folder: JobFolder, record: ServerRecord) -> bool:
    """Whether the record's run has a controller, or is about to get one."""
    folder.refresh_nfs_cache()
    with contextlib.suppress(OSError, ValidationError):
        same_run = (
            LeaderRecord.model_validate_json(folder.leader_record.read_bytes()).epoch
            == record.epoch
        )
        return same_run and (has_candidates(folder) or folder.running)
    return False


def _candidates(folder: JobFolder, before: Path | None = None) -> Iterator[Path]:
    paths = sorted(_folder_of(folder).glob("*.turn"))
    return (path for path in paths if (not before or path < before) and is_locked(path))


def has_candidates(folder: JobFolder) -> bool:
    """Whether any live launcher could take the job over."""
    return any(_candidates(folder))


def find(name: str, plan: RendezvousOptions) -> ServerRecord | None:
    """Find the live run that began at this endpoint, also if its name has a hash appended."""
    hashed = (home() / "jobs").glob(f"{glob.escape(name[:54])}-{'[0-9a-f]' * 8}")
    for folder in map(JobFolder, [name, *(path.name for path in hashed)]):
        record = _read(folder)
        if record and record.rendezvous == rendezvous_key(plan) and _is_live(folder, record):
            return record
    return None


class HomeNotShared(Exception):
    """This launcher cannot be a candidate. The message follows the words "this node"."""


class Candidate:
    """One launcher's entry in the election, which it holds for as long as it lives."""

    def __init__(self, candidacy: Candidacy, *, one_machine: bool) -> None:
        self.folder = JobFolder(candidacy.job)
        self._run = (candidacy.run_id, candidacy.epoch)
        self._path = (
            _folder_of(self.folder) / f"{'-'.join(f'{n:09}' for n in candidacy.order)}.turn"
        )
        self._free_since: float | None = None
        self._next_check = 0.0
        # The job's paths are absolute, so the same files in another place are of no use.
        if str(home()) != candidacy.home or not self.record():
            raise HomeNotShared(f"does not share its REGROW_HOME ({candidacy.home})")
        if not one_machine and (option := mounts.local_locks(home())):
            raise HomeNotShared(
                f"has REGROW_HOME mounted with {option}, which hides the job's lock"
            )
        self._lock: BinaryIO | None = None
        with contextlib.suppress(OSError):  # with a full disk it can still follow another
            self._lock = take_lock(self._path, _LOCK_SECONDS)

    def record(self) -> ServerRecord | None:
        """Read the server's record, unless it belongs to another run."""
        found = _read(self.folder)
        return found if found and (found.run_id, found.epoch) == self._run else None

    def run_is_live(self) -> bool:
        """Whether the run has a controller or a candidate.

        On NFS, a file that is being replaced can fail to open, so it tries several times.
        """
        for _ in range(_READ_TRIES):
            if (record := self.record()) and _is_live(self.folder, record):
                return True
            time.sleep(_READ_PAUSE_SECONDS)
        return False

    def should_lead(self) -> bool:
        """Whether the job has no controller, and it is this launcher's turn to take it over."""
        if not self._lock or (now := time.monotonic()) < self._next_check:
            return False
        first = not any(_candidates(self.folder, self._path))
        # Testing the job's lock holds it for an instant, so many testers could keep it from all.
        self._next_check = now + (0 if first else _SLOW_CHECK_SECONDS)
        if self.folder.running:
            self._free_since = None
            return False
        self._free_since = self._free_since or now
        overdue = int((now - self._free_since) / _TURN_SECONDS)
        return not any(itertools.islice(_candidates(self.folder, self._path), overdue, None))

    def reset_wait(self) -> None:
        """Forget how long the job has been without a controller."""
        self._free_since, self._next_check = None, 0.0

    def withdraw(self) -> None:
        """Leave the election."""
        lock, self._lock = self._lock, None
        if lock:
            lock.close()
            with contextlib.suppress(OSError):
                self._path.unlink()
