"""`regrow retrain`: runs the retraining flow in this process, and shows its jobs.

Prefect reads its settings as it is imported, so this module is loaded after the server is known.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from prefect.states import State

from regrow.cli.common.job_view import JobView
from regrow.cli.jobs.run import EXIT_CODES, exit_now, print_error
from regrow.core.common.text import printable
from regrow.flows.hosting import LAST_REPORT_SECONDS, drain_reports
from regrow.flows.outcomes import outcome_of
from regrow.flows.retrain import RetrainObserver, observer, retrain_job
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.prefect import local_server

_VIEW_SECONDS = 0.1
_POLL_SECONDS = 0.5


def run_retraining_flow(file: Path, api: str, *, force: bool) -> NoReturn:
    """Run the retraining flow for a job file, and exit with its code."""
    # Prefect's own lines are in its UI. On the terminal they would bury the job's.
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)
    observer.set(terminal := _Terminal(api))
    state = retrain_job(str(file.absolute()), force, return_state=True)
    code = report_outcome(state) if terminal.code is None else terminal.code
    drain_reports()
    exit_now(code)


def report_outcome(state: State[Any]) -> int:
    """Print a flow run's final state, and return the exit code."""
    if (outcome := outcome_of(state)) in ("succeeded", "stopped"):
        print(printable(f"{state.name}: {state.message}"), flush=True)
    else:
        print_error(f"Error: {state.message}")
    return EXIT_CODES[outcome]


class _Terminal(RetrainObserver):
    def __init__(self, api: str) -> None:
        self.code: int | None = None
        self._api = api

    @contextmanager
    def watching(self, opened: OpenedJob, job: Controller) -> Iterator[None]:
        def follow() -> None:
            while not job.closed.wait(_VIEW_SECONDS):
                view.update(job.state)

        view, follower = JobView(opened), threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            follower.join()
            view.close(job.state)
        if (verdict := job.state.fatal_diagnosis) and verdict.evidence:
            print_error(f"\n{verdict.evidence}\nThe workers' log: {job.folder.log}")

    def on_final_state(self, state: State[Any]) -> None:
        self.code = report_outcome(state)
        threading.Thread(target=self._exit_if_prefect_stalls, args=[self.code], daemon=True).start()

    def _exit_if_prefect_stalls(self, code: int) -> None:
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while time.monotonic() < deadline and local_server.is_reachable(self._api, 5):
            time.sleep(_POLL_SECONDS)
        exit_now(code)
