"""The process behind `regrow serve`. It keeps a Prefect worker running, and Regrow's own server."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from regrow.core.errors import BadInput
from regrow.infra import processes
from regrow.infra.home import home, make_folder, serve_lock, take_lock

POOL = "regrow"
_LOOK_SECONDS = 2.0
_EXIT_SECONDS = 60.0
_WORKER_DEFAULTS = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}


@contextmanager
def alone() -> Iterator[None]:
    make_folder(serve_lock().parent, "REGROW_HOME")
    if not (lock := take_lock(serve_lock(), 1.0)):
        raise BadInput(f"`regrow serve` is already running for {home()}. `regrow down` stops it.")
    with lock:
        processes.remember(home() / "serve.pid", os.getpid())
        yield


def keep_worker(tend_server: Callable[[], object], before_exit: Callable[[set[int]], None]) -> None:
    """Returns after SIGTERM or Ctrl-C. `before_exit` gets the pids of the worker's family."""
    told = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: told.set())
    worker = _start_worker()
    try:
        while not told.wait(_LOOK_SECONDS):
            tend_server()
            if worker.poll() is not None:
                worker = _start_worker()
    finally:
        processes.send_signal(
            [worker], signal.SIGSTOP
        )  # it must start nothing more, and kill nothing yet
        family = processes.family(worker)
        before_exit({process.pid for process in family})
        processes.send_signal([worker], signal.SIGTERM)
        processes.send_signal([worker], signal.SIGCONT)
        if not processes.wait_gone(family, _EXIT_SECONDS):
            processes.send_signal(family, signal.SIGKILL)


def stop() -> bool:
    if not (server := processes.recall(home() / "serve.pid")):
        return False
    processes.send_signal([server], signal.SIGTERM)
    if not processes.wait_gone([server], 2 * _EXIT_SECONDS):
        processes.kill_family(server)
    return True


def _start_worker() -> psutil.Popen:
    words = ["worker", "start", "--pool", POOL, "--type", "process", "--install-policy", "never"]
    return psutil.Popen(
        [sys.executable, "-P", "-m", "prefect", *words],
        env={**_WORKER_DEFAULTS, **os.environ, "REGROW_HOME": str(home())},
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # or Ctrl-C would reach it before the jobs have saved
        preexec_fn=lambda: processes.on_parent_death(signal.SIGKILL),
    )
