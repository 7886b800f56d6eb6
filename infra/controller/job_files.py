"""The files that a running controller writes beside its journal, and the requests that it reads."""

import contextlib
import threading
from pathlib import Path

from pydantic import ValidationError

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.controller.recorder import JobRecorder
from regrow.infra.controller.step_history import StepHistory
from regrow.infra.state import curve
from regrow.infra.state.home import replace_file
from regrow.infra.system import log_files

_POLL_SECONDS = 0.1


class JobFiles:
    """Writes a job's progress, loss curve and worker log, and reads its stop and scale requests.

    It has its own thread, so that a slow disk delays neither messages nor tasks.
    """

    def __init__(self, job: JobRecorder) -> None:
        self.steps = StepHistory(job.folder)
        self.curve = curve.CurveWriter(
            job.folder.curve, job.state, whole=bool(job.spec.metrics.trackers)
        )
        self._job = job
        self._log = log_files.LogWriter(job.folder.log)
        self._writing, self._written = threading.Lock(), job.meter.latest
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Start writing and reading in the background."""
        self._thread.start()

    def add_output(self, node: str, output: msg.Output) -> None:
        """Queue a node's output for the worker log, with each line labelled by its source."""
        text = "".join(
            f"[{node if rank is None else f'rank {rank}'}] {line}\n" for rank, line in output.lines
        )
        self._log.add(text)

    def flush(self) -> None:
        """Write the progress file and the loss curve, and sync the journal to disk."""
        with self._writing, contextlib.suppress(OSError):
            if (latest := self._job.meter.latest) is not self._written:
                replace_file(self._job.folder.progress, latest.model_dump_json())
                self._written = latest
            self._job.journal.sync()
            self.curve.flush()

    def close(self) -> None:
        """Wait for the last writes, which the thread makes once the job is sealed."""
        self._thread.join()
        self._log.flush()
        if not self._job.superseded:
            self.steps.save()

    def _run(self) -> None:
        job, last_round = self._job, False
        while not last_round:
            last_round = job.sealed.wait(_POLL_SECONDS)
            if job.journal.superseded:
                job.step_down()
            if job.superseded:
                return
            self._take_request(job.folder.stop_request, ev.StopRequested)
            self._take_request(job.folder.scale_request, ev.ScaleRequested)
            self.flush()
            self._log.flush()
            log_files.copy_truncate(job.folder.controller_log)

    def _take_request(self, path: Path, kind: type[ev.Event]) -> None:
        with contextlib.suppress(OSError, ValidationError):
            # Moved first, so that a request which arrives just now is not deleted unread.
            taken = path.replace(path.with_suffix(".taken"))
            self._job.record(kind.model_validate_json(taken.read_bytes()))
            taken.unlink()
