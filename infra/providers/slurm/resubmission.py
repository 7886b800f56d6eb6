"""Continues a job in a new allocation when the controller's own allocation must end."""

import contextlib
import math
import os
import sys
import time

from regrow.core.common.errors import BadInput
from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.config.spec import JobSpec
from regrow.core.job.fold import fold
from regrow.core.job.state import JobState
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.slurm import launching
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.state import journal
from regrow.infra.state.cluster_store import is_pool
from regrow.infra.state.home import JobFolder, home, replace_file
from regrow.infra.system import signals

_CONTROLLER_MEMORY = "4G"


class Resubmitter:
    """Requeues the user's batch script, or submits a job that runs `regrow run` again."""

    def __init__(
        self, spec: JobSpec, section: SlurmSpec, folder: JobFolder, client: SlurmClient
    ) -> None:
        self._spec = spec
        self._section = section
        self._folder = folder
        self._client = client
        self._record = folder.nodes / "next-slurm-job"

    def resubmit_if_needed(self, job: SlurmJob) -> bool:
        """Queue the next run if Slurm has stopped this one. Returns whether one will follow."""
        try:
            state = fold(journal.JournalReader(self._folder.journal).read())
        except (BadInput, OSError):
            return False
        if not slurm.should_resubmit(state, job, time.time()):
            return False
        if self._would_resume(job, state):
            replace_file(self._record, job.id)
            signals.defer_until_reported(lambda: self._requeue(job))
            return True
        return self._submit(job)

    def waiting(self, jobs: dict[str, SlurmJob]) -> set[str]:
        """Return the Slurm jobs that an earlier run has queued to continue in."""
        recorded = ""
        with contextlib.suppress(OSError):
            recorded = self._record.read_text()
        return {
            job.id
            for job in jobs.values()
            if (job.id == recorded and (job.active or job.state == "COMPLETING"))
            or (job.name == self._name and job.waiting)
        } - {self._client.own_job or ""}

    def forget(self) -> None:
        """Delete the record of the queued job, which also calls off a requeue."""
        self._record.unlink(missing_ok=True)

    @property
    def _name(self) -> str:
        return f"{launching.name_of(self._spec.name)}.next"

    def _would_resume(self, job: SlurmJob, state: JobState) -> bool:
        """The user's script keeps its flags and its other work, but must not start over."""
        assert state.started
        once = state.started.fresh or state.started.start_from
        return job.requeue == "1" and not once and "regrow" in self._client.script_of(job)

    def _requeue(self, job: SlurmJob) -> None:
        # The id of an array's last task stands for the whole array.
        task = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        try:
            if self._record.exists():  # `regrow stop` may have come meanwhile
                self._print(f"goes on by itself when Slurm runs job {job.id} again")
                self._client.run("scontrol", "requeue", "_".join(filter(None, task)) or job.id)
        except ProviderError:
            try:
                self._submit(job)
            except (ProviderError, OSError) as error:
                self._print(f"got no new allocation, so run it again: {error}")

    def _submit(self, job: SlurmJob) -> bool:
        if is_pool(self._folder):  # it is no job that `regrow run` could go on with
            self._print(
                "has no new allocation. Its jobs stay queued until `regrow govern` runs again"
            )
            return False
        elsewhere = self._section.model_copy(update={"controller_host": None})
        file = self._folder.nodes / "next-job.json"
        replace_file(file, self._spec.model_copy(update={"provider": elsewhere}).model_dump_json())
        flags = slurm.flags_like(job, int(job.nodes))
        if self._section.use_allocation:
            flags += [*self._section.flags, *(f"--exclude={one}" for one in self._section.excluded)]
        else:
            cpus = math.ceil(int(job.cpus) / int(job.nodes))
            flags += [f"--mincpus={cpus}", f"--mem={_CONTROLLER_MEMORY}"]
        flags += [f"--job-name={self._name}", f"--dependency=afterany:{job.id}"]
        flags += ["--export=ALL", "--output=/dev/null", f"--chdir={self._spec.workdir}"]
        program = [sys.executable, "-P", "-m", "regrow", "run", str(file)]
        text = launching.script(program, self._folder.controller_log)
        variables = self._client.environment | {"REGROW_HOME": str(home())}
        new = self._client.submit(flags, text.replace("\n", "\n#SBATCH --no-kill\n", 1), variables)
        replace_file(self._record, new)
        self._print(f"goes on by itself in Slurm job {new}")
        return True

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(f"{self._spec.name} {text}.", file=sys.__stdout__, flush=True)
