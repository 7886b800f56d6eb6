"""Starts and watches the controller processes of submitted jobs."""

import subprocess
import sys
from collections.abc import Mapping

from regrow.core.common.errors import BadInput
from regrow.core.job.fold import fold
from regrow.core.job.narrate import narrate
from regrow.core.scheduler.records import Submission
from regrow.infra.state import journal, live_progress
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder, is_locked, make_folder, take_lock

_MAX_CRASHES = 3


class JobProcesses:
    """The submitted jobs' processes. Each has its own session, and outlives its governor."""

    def __init__(self, store: ClusterStore, environment: Mapping[str, str]) -> None:
        self._store = store
        # With a Prefect worker's variables, a job would take the governor's flow run for its own.
        self._environment = {k: v for k, v in environment.items() if not k.startswith("PREFECT__")}
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._crashes: dict[str, tuple[int, int]] = {}  # how many, and at which step the last

    def is_alive(self, job: str) -> bool:
        """Return whether a job has a process, which an earlier governor may have started."""
        if child := self._children.get(job):
            if child.poll() is None:
                return True
            del self._children[job]
        return is_locked(self._store.lock_of(job))

    def start(self, job: str) -> bool:
        """Start a job's process. Return False if it already has one."""
        if not (lock := take_lock(self._store.lock_of(job), 0)):
            return False
        folder = JobFolder(job)
        make_folder(folder.path, "REGROW_HOME")
        with lock, folder.controller_log.open("ab") as log:
            self._children[job] = subprocess.Popen(
                [sys.executable, "-P", "-m", "regrow.cli.cluster.submitted_job", job],
                cwd=self._store.path,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        return True

    def settle(self, job: str, submission: Submission | None, *, ran: bool) -> str | None:
        """Dequeue a job that has no process, or let it wait again.

        Return a line that says which.
        """
        store, folder = self._store, JobFolder(job)
        if not submission:
            self._crashes.pop(job, None)
            drop = store.dropped.read(job) if ran else None
            return f"{job} {drop.outcome}: {drop.reason}" if drop else None
        try:
            state = fold(journal.JournalReader(folder.journal).read())
        except BadInput as error:
            store.drop(job, "refused", str(error))
            return f"{job} refused: {error}"
        if state.ended and submission.is_over(state):
            store.queue.remove(job)
            self._crashes.pop(job, None)
            return f"{job} {narrate(state.ended)}"
        if not ran:
            return None
        if state.ended and submission.has_begun(state):
            self._crashes.pop(job, None)
            return f"{job} is suspended at step {state.progress.step}, and waits again"
        times, last = self._crashes.pop(job, (0, 0))
        step = max(state.progress.step, live_progress.read(folder).step)
        if (times := 1 if step > last else times + 1) < _MAX_CRASHES:
            self._crashes[job] = times, step
            return f"the controller of {job} has died, so its nodes save and it waits again"
        reason = (
            f"its controller has died {times} times at step {step}; see {folder.controller_log}"
        )
        store.drop(job, "failed", reason)
        return f"{job} failed: {reason}"
