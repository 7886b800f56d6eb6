"""The errands under this home. Each has a file until it ends, and a lock while a process has it."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from regrow.core import events as ev
from regrow.core import recovery
from regrow.core.errands import Errand, job_ending
from regrow.core.errors import BadInput
from regrow.core.fold import fold
from regrow.core.model import read_versioned
from regrow.core.state import JobState
from regrow.infra import journal, live, takeover
from regrow.infra.home import JobFolder, home, is_locked, make_folder, replace_file, take_lock
from regrow.infra.providers import lookup
from regrow.infra.sharing.office import Office, is_pool

_TURN_SECONDS = 60.0
# A process that is dying lets go of its locks one by one.
_LOCK_PATIENCE_SECONDS = 2.0


def _folder() -> Path:
    return home() / "prefect" / ".errands"


def lock_of(errand_id: str) -> Path:
    return _folder() / f"{errand_id}.lock"


@contextmanager
def turn() -> Iterator[None]:
    """A hook, `regrow serve` and a retry may all come for one errand at the same time."""
    path = make_folder(_folder(), "REGROW_HOME") / "turn.lock"
    with take_lock(path, _TURN_SECONDS) or contextlib.nullcontext():
        yield


def read(errand_id: str) -> Errand | None:
    path = _folder() / f"{errand_id}.json"
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return read_versioned(Errand, path.read_bytes(), str(path), "errand")
    return None


def write(errand: Errand) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the job
        replace_file(_folder() / f"{errand.id}.json", errand.model_dump_json(), durable=True)


def forget(errand_id: str) -> None:
    (_folder() / f"{errand_id}.json").unlink(missing_ok=True)
    lock_of(errand_id).unlink(missing_ok=True)


def every() -> list[Errand]:
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(BadInput):  # a later release's, which is left to that one
            found.append(read(path.stem))
    return [errand for errand in found if errand]


def unattended() -> list[Errand]:
    return [errand for errand in every() if not is_locked(lock_of(errand.id))]


def state_of(name: str) -> JobState:
    return fold(journal.Reader(JobFolder(name).journal).read())


def after_crash(errand: Errand) -> Errand:
    steps = (live.read(JobFolder(name)).step for name in errand.jobs)
    return errand.after_crash(max(steps, default=0))


def is_superseded(errand: Errand) -> bool:
    return any(
        errand.has_lost(state_of(folder.name)) or (not _stop_of(folder) and _is_led(folder))
        for folder in map(JobFolder, errand.jobs)
    )


def _is_led(folder: JobFolder) -> bool:
    if lock := take_lock(folder.lock, _LOCK_PATIENCE_SECONDS):
        lock.close()
    return not lock


def _stop_of(folder: JobFolder) -> str | None:
    with contextlib.suppress(OSError, ValidationError):
        return ev.StopRequested.model_validate_json(folder.stop_request.read_bytes()).reason
    return None


def ending(errand: Errand, *, several_jobs: bool) -> ev.JobEnded | None:
    """The end that its jobs have come to. With `several_jobs`, one's success is not the end."""
    for folder in map(JobFolder, errand.jobs):
        # A stop that was under way is finished by a successor, which a pool has none for.
        has_nodes = takeover.has_nodes(folder) and not is_pool(folder)
        ended = job_ending(state_of(folder.name), has_nodes=has_nodes, stop=_stop_of(folder))
        if ended and not (several_jobs and ended.outcome == "succeeded"):
            return ended
    return None


def wind_up(errand: Errand, ended: ev.JobEnded) -> None:
    """Its nodes save and are released, and the journal is told why."""
    for folder in map(JobFolder, errand.jobs):
        if folder.journal.exists() and not _serves_other_jobs(folder):
            _end_job(folder, errand, ended)
    forget(errand.id)


def _serves_other_jobs(folder: JobFolder) -> bool:
    """A pool's jobs go on with no governor, until somebody stops the pool."""
    if not is_pool(folder) or _stop_of(folder) or state_of(folder.name).closing:
        return False
    return bool((allocations := Office().allocations.read()) and allocations.in_use)


def _end_job(folder: JobFolder, errand: Errand, ended: ev.JobEnded) -> None:
    if not (lock := take_lock(folder.lock, _LOCK_PATIENCE_SECONDS)):
        return
    with lock:
        reader = journal.Reader(folder.journal)
        if errand.has_lost(state := fold(reader.read())):
            return
        lookup.end_orphans(folder)
        if state.ended or not state.started:
            return
        latest = live.read(folder)
        stamp = {"time": time.time(), "step": recovery.last_step(state, latest.step)}
        with contextlib.closing(journal.Writer(folder.journal, reader.offset)) as writer:
            writer.append(ended.model_copy(update={**stamp, "tally": latest.tally}))
            for node in state.having("requested", "joined", "admitted", "lost", "retired"):
                writer.append(ev.NodeReleased(node=node.id, time=time.time()))
