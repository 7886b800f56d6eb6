"""Stops a job from another process."""

import contextlib
import signal
import time

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.infra.jobs import run_requests
from regrow.infra.providers import lookup
from regrow.infra.state.home import JobFolder, make_folder, replace_file, take_lock
from regrow.infra.system import processes

_POLL_SECONDS = 0.05
_FORCE_SECONDS = 15.0


def request_stop(folder: JobFolder, reason: str, *, force: bool) -> None:
    """Ask a job's controller to stop, without waiting for it."""
    request = ev.StopRequested(reason=reason, force=force)
    controller = processes.read_pid_file(folder.controller_pid)
    try:
        replace_file(folder.stop_request, request.model_dump_json())
    except OSError:  # the home's disk is full
        if not controller:
            raise
        processes.send_signal([controller], signal.SIGTERM)
    if controller:
        processes.send_signal([controller], signal.SIGCONT)  # it may have been suspended


def wait_stopped(folder: JobFolder, *, force: bool, for_good: bool = True) -> int:
    """Wait for the controller to exit, end the nodes that it has left, and return their number.

    With `for_good`, no deployment restarts the job.
    """
    deadline = time.monotonic() + _FORCE_SECONDS
    make_folder(folder.lock.parent, "REGROW_HOME")
    # With the lock, a run that starts just now cannot have its nodes taken for orphans.
    while not (lock := take_lock(folder.lock, _POLL_SECONDS)):
        overdue = force and time.monotonic() > deadline
        if overdue and (controller := processes.read_pid_file(folder.controller_pid)):
            processes.send_signal([controller], signal.SIGKILL)
    with lock:
        if for_good and any(folder.name in request.jobs for request in run_requests.read_all()):
            _forbid_restart(folder)
        return lookup.end_orphans(folder, save=not force)


def _forbid_restart(folder: JobFolder) -> None:
    stop = ev.StopRequested(reason="it was stopped while it had no controller")
    with contextlib.suppress(OSError):  # its nodes must still be ended
        replace_file(folder.stop_request, stop.model_dump_json())


def end_all_nodes(spec: JobSpec, *, force: bool) -> int:
    """Do as `wait_stopped`, and also end the job's remote nodes that this home does not know of."""
    ended = wait_stopped(JobFolder(spec.name), force=force, for_good=False)
    if spec.remote:
        ended += lookup.remote_provider(lookup.with_defaults(spec)).end_orphans(
            save=not force, final=True
        )
    return ended
