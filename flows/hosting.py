"""Runs the training flow in a thread of the `regrow run` process, with no Prefect worker."""

import threading
import time
import traceback

from regrow.core.job import events as ev
from regrow.infra.controller import generations
from regrow.infra.controller.controller import Controller
from regrow.infra.prefect import local_server
from regrow.infra.system import imports

LAST_REPORT_SECONDS = 30.0
_POLL_SECONDS = 0.5


class HostedFlow:
    """The training flow, running in a background thread for a job that is already open."""

    def __init__(self, job: Controller) -> None:
        self._job = job
        self._api: str | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait_until_reported(self) -> bool:
        """Wait briefly for the flow to report its end, and return whether it has, or never began.

        Prefect itself would block for as long as its server is down.
        """
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while self._api and self._job.state.url and time.monotonic() < deadline:
            self._thread.join(_POLL_SECONDS)
            if not self._thread.is_alive():
                return True
            if not local_server.is_reachable(self._api, 5):
                break
        return self._job.state.url is None

    def _run(self) -> None:
        job = self._job
        try:
            self._api = local_server.connect()
            self._call_flow()
        except Exception as error:  # noqa: BLE001 - the job ends with it as the reason
            traceback.print_exc()
            reason = f"the Prefect flow could not run: {error} (see {job.folder.controller_log})"
            if job.taken_over and not job.state.ended:  # its nodes have trained meanwhile
                job.record(ev.StopRequested(reason=reason))
                generations.take_over(job)
                generations.save_and_halt(job)
            job.record(ev.JobEnded(outcome="failed", reason=reason))
        finally:
            job.close()

    def _call_flow(self) -> None:
        # Prefect reads its settings as it is imported, which must therefore follow `connect`.
        with imports.gc_frozen():
            from regrow.flows.run_sync import log_plain_lines
            from regrow.flows.train import opened_job, train_job

        log_plain_lines()  # before Prefect announces the flow run
        opened_job.set(self._job)
        named = train_job.with_options(flow_run_name=self._job.spec.name)
        named(str(self._job.folder.spec), return_state=True)
        drain_reports()


def drain_reports() -> None:
    """Send the logs and events that Prefect has queued."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all()
    EventsWorker.drain_all()
