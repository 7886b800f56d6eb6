"""`regrow run`: the process that controls a job, in the foreground or detached."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from regrow.cli.common.job_view import JobView
from regrow.core.common.text import printable
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.core.job.state import JobState
from regrow.core.recovery import decisions
from regrow.flows.hosting import HostedFlow
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import OpenedJob, open_job
from regrow.infra.prefect import local_server
from regrow.infra.providers.base import Provider, RemovalReasons
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder
from regrow.infra.system import signals

EXIT_CODES = {"succeeded": 0, "failed": 1, "refused": 2, "stopped": 3}
_POLL_SECONDS = 0.1
# During a recovery, Prefect's reporting threads would hold the interpreter for 5 ms at a time.
_SWITCH_SECONDS = 0.0005


def run_job(
    spec: JobSpec, *, detach: bool, resume: bool, fresh: bool, start_from: str | None
) -> None:
    """Open a job, control it until it ends, and exit with its code."""
    if spec.team or spec.priority is not None:
        print_error("Warning: `team` and `priority` count only under `regrow submit`.")
    local_server.require_users_server()
    opened = open_job(spec, resume=resume, fresh=fresh, start_from=start_from)
    if detach and _fork_controller(opened.folder):
        opened.lock.close()  # the controller holds it now
        sys.exit(_announce(opened))
    view = JobView(opened, with_output=not detach)
    exit_now(report_end(control_job(opened, view), opened.folder, view))


def control_job(
    opened: OpenedJob,
    view: JobView,
    on_poll: Callable[[Controller], None] = lambda _: None,
    open_provider: Callable[[RemovalReasons], Provider] | None = None,
) -> JobState:
    """Run a job to its end. The flow gets a thread, and this one handles the view and signals."""
    # Prefect prints long errors of its own, and none of them stops the job.
    sys.stderr = opened.folder.controller_log.open("a", buffering=1, errors="backslashreplace")
    sys.setswitchinterval(_SWITCH_SECONDS)
    with signals.stop_requests() as requests:
        job = Controller(opened, open_provider)
        flow = HostedFlow(job)
        try:
            while not job.closed.wait(_POLL_SECONDS):
                while requests:
                    job.record(requests.pop(0))
                # Until Prefect has started, only nodes that were taken over have state to save.
                stop = job.state.stop
                if stop and not job.state.url and (stop.force or not job.taken_over):
                    job.record(decisions.final_event(job.state))
                    job.close()
                on_poll(job)
                view.update(job.state)
        except BaseException:
            sys.stderr = sys.__stderr__
            raise
        finally:
            view.close(job.state)
        if not flow.wait_until_reported():
            view.say(
                "The Prefect server is not answering, so its record of this run is incomplete."
            )
    return job.state


def report_end(state: JobState, folder: JobFolder, view: JobView) -> int:
    """Print how the job ended, and return the exit code."""
    ended = state.ended
    assert ended
    if ended.outcome in ("succeeded", "stopped"):
        advice = "Run it again to resume" if ended.outcome == "stopped" else ""
        where = f"Its files are in {folder.path}"
        view.say(f"{folder.name} {narrate(ended)}. {advice or where}.", style="bold")
    elif ended.outcome == "refused":
        print_error(f"Error: {ended.reason}")
    else:
        evidence = state.fatal_diagnosis.evidence if state.fatal_diagnosis else ""
        print_error(f"\n{evidence}\n{folder.name} {narrate(ended)}\nThe workers' log: {folder.log}")
    return EXIT_CODES[ended.outcome]


def print_error(text: str) -> None:
    """Print to the real standard error, even while `sys.stderr` goes to the controller's log."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.__stderr__, flush=True)


def exit_now(code: int) -> NoReturn:
    """Exit without running exit handlers, as Prefect's would wait for a server that may be down."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


def _fork_controller(folder: JobFolder) -> bool:
    """Fork a controller with no terminal, which outlives a logout. Return True in the caller."""
    sys.stdout.flush()
    if child := os.fork():
        os.waitpid(child, 0)
        return True
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if os.fork():
        os._exit(0)
    with open(os.devnull, "rb") as nothing, folder.controller_log.open("ab") as log:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    return False


def _announce(opened: OpenedJob) -> int:
    """Wait for the Prefect run's link, which shows that the job has started, and print it."""
    folder, name = opened.folder, opened.folder.name
    print(f"{name} is starting in the background. Ctrl-C here does not stop it.", flush=True)
    reader = journal.JournalReader(folder.journal)
    reader.offset = opened.journal_offset
    running = True
    while running:
        running = folder.running
        for event in reader.read():
            if isinstance(event, ev.FlowLinked):
                print(f"{narrate(event)}\nNext: regrow status {name}, regrow logs -f {name}")
                return 0
            if isinstance(event, ev.JobEnded):
                print_error(f"{name} {narrate(event)}")
                return EXIT_CODES[event.outcome]
        time.sleep(_POLL_SECONDS)
    print_error(f"The controller exited before the job started. See {folder.controller_log}.")
    return EXIT_CODES["failed"]
