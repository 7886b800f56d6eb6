"""The process behind `regrow serve`. It keeps a Prefect worker running, and Regrow's own server."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from regrow.core.common.errors import BadInput, ServerError
from regrow.infra.jobs import run_requests, stopping
from regrow.infra.prefect import local_server
from regrow.infra.providers.base import ProviderError
from regrow.infra.state.home import (
    JobFolder,
    home,
    make_folder,
    replace_file,
    serve_lock,
    take_lock,
)
from regrow.infra.system import processes

POOL = "regrow"
_POLL_SECONDS = 2.0
_REPORT_SECONDS = 10.0
_EXIT_SECONDS = 60.0
_SERVED_VARIABLE = "REGROW_SERVED"
_WORKER_DEFAULTS = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}


@contextmanager
def holding_serve_lock() -> Iterator[None]:
    """Hold the lock that allows one `regrow serve` for each home."""
    make_folder(serve_lock().parent, "REGROW_HOME")
    if not (lock := take_lock(serve_lock(), 1.0)):
        raise BadInput(f"`regrow serve` is already running for {home()}. `regrow down` stops it.")
    with lock:
        replace_file(home() / "serve.pid", "")  # for its mode: `regrow down` signals that process
        processes.write_pid_file(home() / "serve.pid", os.getpid())
        yield


def keep_worker(*, own_server: bool) -> None:
    """Keep a worker running until SIGTERM or Ctrl-C, and then have its jobs save and stop."""
    stopping_asked = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping_asked.set())
    worker = _start_worker()
    while not stopping_asked.wait(_POLL_SECONDS):
        if own_server:
            with contextlib.suppress(ServerError):  # its log says why, and the jobs go on
                local_server.start_own()
        if worker.poll() is not None:
            worker = _start_worker()
    # It must start nothing more, and kill nothing yet.
    processes.send_signal([worker], signal.SIGSTOP)
    running = [*_stop_served_jobs(), *processes.with_descendants(worker)[1:]]
    # A retraining may be between two jobs. A run that has ended is still telling Prefect so.
    if not processes.wait_gone(running, _REPORT_SECONDS):
        processes.send_signal(running, signal.SIGTERM)
        processes.wait_gone(running, _EXIT_SECONDS)
    processes.send_signal([worker, *running], signal.SIGKILL)


def _stop_served_jobs() -> list[psutil.Process]:
    """Stop the jobs that a worker has started. They may outlive it, so a variable marks them."""
    served = {}
    for folder in JobFolder.all():
        with contextlib.suppress(psutil.Error):
            controller = processes.read_pid_file(folder.controller_pid)
            if folder.running and controller and _SERVED_VARIABLE in controller.environ():
                stopping.request_stop(folder, "`regrow serve` is stopping", force=False)
                served[folder] = controller
    unattended = [JobFolder(name) for request in run_requests.orphaned() for name in request.jobs]
    for folder in [*served, *(folder for folder in unattended if not folder.running)]:
        with contextlib.suppress(ProviderError):  # the job's journal says what is left
            stopping.wait_stopped(folder, force=False)
    return list(served.values())


def stop() -> bool:
    """Stop `regrow serve`, and return whether it was running."""
    if not (server := processes.read_pid_file(home() / "serve.pid")):
        return False
    processes.send_signal([server], signal.SIGTERM)
    if not processes.wait_gone([server], 2 * _EXIT_SECONDS):
        processes.kill_tree(server)
    return True


def _start_worker() -> psutil.Popen:
    return psutil.Popen(
        [sys.executable, "-P", "-m", "regrow.flows.worker"],
        env={**_WORKER_DEFAULTS, **os.environ, "REGROW_HOME": str(home()), _SERVED_VARIABLE: "1"},
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # or Ctrl-C would reach it before the jobs have saved
        preexec_fn=lambda: processes.on_parent_death(signal.SIGKILL),
    )
