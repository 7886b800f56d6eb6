"""Stores run requests. Each has a file until it ends, and a lock while a process is running it."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import read_versioned
from regrow.core.job import events as ev
from regrow.core.job.fold import fold
from regrow.core.job.state import JobState
from regrow.core.recovery import decisions
from regrow.core.recovery.run_requests import RunRequest, job_ending
from regrow.infra.jobs import takeover
from regrow.infra.providers import lookup
from regrow.infra.state import journal, live_progress
from regrow.infra.state.cluster_store import ClusterStore, is_pool
from regrow.infra.state.home import JobFolder, home, is_locked, make_folder, replace_file, take_lock

_EXCLUSIVE_TIMEOUT_SECONDS = 60.0
# A dying process releases its locks one by one.
_LOCK_TIMEOUT_SECONDS = 2.0


def _folder() -> Path:
    return home() / "prefect" / ".errands"


def lock_path(request_id: str) -> Path:
    """Return the file that a process keeps locked while it runs a request."""
    return _folder() / f"{request_id}.lock"


@contextmanager
def exclusively() -> Iterator[None]:
    """Lock all run requests, since a hook, `regrow serve` and a retry may handle one at once."""
    path = make_folder(_folder(), "REGROW_HOME") / "turn.lock"
    with take_lock(path, _EXCLUSIVE_TIMEOUT_SECONDS) or contextlib.nullcontext():
        yield


def read(request_id: str) -> RunRequest | None:
    """Return a stored run request, or None if it is missing or damaged."""
    path = _folder() / f"{request_id}.json"
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return read_versioned(RunRequest, path.read_bytes(), str(path), "run request")
    return None


def write(request: RunRequest) -> None:
    """Store a run request."""
    with contextlib.suppress(OSError):  # a full disk must not end the job
        replace_file(_folder() / f"{request.id}.json", request.model_dump_json(), durable=True)


def delete(request_id: str) -> None:
    """Delete a run request and its lock."""
    (_folder() / f"{request_id}.json").unlink(missing_ok=True)
    lock_path(request_id).unlink(missing_ok=True)


def read_all() -> list[RunRequest]:
    """Return every stored run request that this release can read."""
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(BadInput):  # a later release's, which is left to that one
            found.append(read(path.stem))
    return [request for request in found if request]


def orphaned() -> list[RunRequest]:
    """Return the run requests that no process is running."""
    return [request for request in read_all() if not is_locked(lock_path(request.id))]


def job_state(name: str) -> JobState:
    """Return a job's state, from its journal."""
    return fold(journal.JournalReader(JobFolder(name).journal).read())


def after_crash(request: RunRequest) -> RunRequest:
    """Return the request with one more crash counted, at the step that its jobs have reached."""
    steps = (live_progress.read(JobFolder(name)).step for name in request.jobs)
    return request.after_crash(max(steps, default=0))


def is_superseded(request: RunRequest) -> bool:
    """Return whether another run has taken over one of the request's jobs."""
    return any(
        request.is_superseded(job_state(folder.name))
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


def final_outcome(request: RunRequest, *, several_jobs: bool) -> ev.JobEnded | None:
    """Return how the request's jobs have ended, if they have.

    With `several_jobs`, success is no end.
    """
    for folder in map(JobFolder, request.jobs):
        # A stop that was under way is finished by the next controller, but not for a shared
        # cluster.
        has_nodes = takeover.has_nodes(folder) and not is_pool(folder)
        ended = job_ending(job_state(folder.name), has_nodes=has_nodes, stop=_stop_of(folder))
        if ended and not (several_jobs and ended.outcome == "succeeded"):
            return ended
    return None


def finish(request: RunRequest, ended: ev.JobEnded) -> None:
    """End a request: its nodes save and are released, and its jobs' journals record why."""
    for folder in map(JobFolder, request.jobs):
        if folder.journal.exists() and not _serves_other_jobs(folder):
            _end_job(folder, request, ended)
    delete(request.id)


def _serves_other_jobs(folder: JobFolder) -> bool:
    """Return whether this is a shared cluster in use. Its jobs go on without a governor."""
    if not is_pool(folder) or _stop_of(folder) or job_state(folder.name).closing:
        return False
    return bool((allocations := ClusterStore().allocations.read()) and allocations.in_use)


def _end_job(folder: JobFolder, request: RunRequest, ended: ev.JobEnded) -> None:
    if not (lock := take_lock(folder.lock, _LOCK_TIMEOUT_SECONDS)):
        return
    with lock:
        reader = journal.JournalReader(folder.journal)
        if request.is_superseded(state := fold(reader.read())):
            return
        lookup.end_orphans(folder)
        if state.ended or not state.started:
            return
        latest = live_progress.read(folder)
        stamp = {"time": time.time(), "step": decisions.last_step(state, latest.step)}
        with contextlib.closing(journal.JournalWriter(folder.journal, reader.offset)) as writer:
            writer.append(ended.model_copy(update={**stamp, "tally": latest.tally}))
            for node in state.nodes_with("requested", "joined", "admitted", "lost", "retired"):
                writer.append(ev.NodeReleased(node=node.id, time=time.time()))
