"""Stores run requests. Each has a file until it ends, and a lock while a process is running it."""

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

_EXCLUSIVE_TIMEOUT_SECONDS = 60.0
# A dying process releases its locks one by one.
_LOCK_TIMEOUT_SECONDS = 2.0


def _folder() -> Path:
    return home() / "prefect" / ".errands"


def lock_of(request_id: str) -> Path:
    """Return the file that a process keeps locked while it runs a request."""
    return _folder() / f"{request_id}.lock"


@contextmanager
def turn() -> Iterator[None]:
    """Lock all run requests, since a hook, `regrow serve` and a retry may handle one at once."""
    path = make_folder(_folder(), "REGROW_HOME") / "turn.lock"
    with take_lock(path, _EXCLUSIVE_TIMEOUT_SECONDS) or contextlib.nullcontext():
        yield


def read(request_id: str) -> Errand | None:
    """Return a stored run request, or None if it is missing or damaged."""
    path = _folder() / f"{request_id}.json"
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return read_versioned(Errand, path.read_bytes(), str(path), "run request")
    return None


def write(request: Errand) -> None:
    """Store a run request."""
    with contextlib.suppress(OSError):  # a full disk must not end the job
        replace_file(_folder() / f"{request.id}.json", request.model_dump_json(), durable=True)


def forget(request_id: str) -> None:
    """Delete a run request and its lock."""
    (_folder() / f"{request_id}.json").unlink(missing_ok=True)
    lock_of(request_id).unlink(missing_ok=True)


def every() -> list[Errand]:
    """Return every stored run request that this release can read."""
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(BadInput):  # a later release's, which is left to that one
            found.append(read(path.stem))
    return [request for request in found if request]


def unattended() -> list[Errand]:
    """Return the run requests that no process is running."""
    return [request for request in every() if not is_locked(lock_of(request.id))]


def state_of(name: str) -> JobState:
    """Return a job's state, from its journal."""
    return fold(journal.Reader(JobFolder(name).journal).read())


def after_crash(request: Errand) -> Errand:
    """Return the request with one more crash counted, at the step that its jobs have reached."""
    steps = (live.read(JobFolder(name)).step for name in request.jobs)
    return request.after_crash(max(steps, default=0))


def is_superseded(request: Errand) -> bool:
    """Return whether another run has taken over one of the request's jobs."""
    return any(
        request.is_superseded(state_of(folder.name))
        or (not _stop_of(folder) and _has_controller(folder))
        for folder in map(JobFolder, request.jobs)
    )


def _has_controller(folder: JobFolder) -> bool:
    if lock := take_lock(folder.lock, _LOCK_TIMEOUT_SECONDS):
        lock.close()
    return not lock


def _stop_of(folder: JobFolder) -> str | None:
    with contextlib.suppress(OSError, ValidationError):
        return ev.StopRequested.model_validate_json(folder.stop_request.read_bytes()).reason
    return None


def ending(request: Errand, *, several_jobs: bool) -> ev.JobEnded | None:
    """Return how the request's jobs have ended, if they have.

    With `several_jobs`, success is no end.
    """
    for folder in map(JobFolder, request.jobs):
        # A stop that was under way is finished by the next controller, but not for a shared
        # cluster.
        has_nodes = takeover.has_nodes(folder) and not is_pool(folder)
        ended = job_ending(state_of(folder.name), has_nodes=has_nodes, stop=_stop_of(folder))
        if ended and not (several_jobs and ended.outcome == "succeeded"):
            return ended
    return None


def wind_up(request: Errand, ended: ev.JobEnded) -> None:
    """End a request: its nodes save and are released, and its jobs' journals record why."""
    for folder in map(JobFolder, request.jobs):
        if folder.journal.exists() and not _serves_other_jobs(folder):
            _end_job(folder, request, ended)
    forget(request.id)


def _serves_other_jobs(folder: JobFolder) -> bool:
    """Return whether this is a shared cluster in use. Its jobs go on without a governor."""
    if not is_pool(folder) or _stop_of(folder) or state_of(folder.name).closing:
        return False
    return bool((allocations := Office().allocations.read()) and allocations.in_use)


def _end_job(folder: JobFolder, request: Errand, ended: ev.JobEnded) -> None:
    if not (lock := take_lock(folder.lock, _LOCK_TIMEOUT_SECONDS)):
        return
    with lock:
        reader = journal.Reader(folder.journal)
        if request.is_superseded(state := fold(reader.read())):
            return
        lookup.end_orphans(folder)
        if state.ended or not state.started:
            return
        latest = live.read(folder)
        stamp = {"time": time.time(), "step": recovery.last_step(state, latest.step)}
        with contextlib.closing(journal.Writer(folder.journal, reader.offset)) as writer:
            writer.append(ended.model_copy(update={**stamp, "tally": latest.tally}))
            for node in state.nodes_with("requested", "joined", "admitted", "lost", "retired"):
                writer.append(ev.NodeReleased(node=node.id, time=time.time()))
