"""Ends everything that a job has in Slurm, which is found by its name."""

import time
from collections.abc import Callable

from regrow.core.providers import slurm
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.slurm.client import SlurmClient, SlurmUnavailable
from regrow.infra.providers.slurm.launching import name_of
from regrow.infra.providers.slurm.node_config import NodeConfigFile
from regrow.infra.state.home import JobFolder

_UNAVAILABLE_SECONDS = 60.0
_MIN_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 10.0


def _poll_until(done: Callable[[], bool], seconds: float) -> bool:
    """Poll with backoff. Raises `SlurmUnavailable` if slurmctld is still silent at the deadline."""
    deadline, pause = time.monotonic() + seconds, _MIN_PAUSE_SECONDS
    while True:
        try:
            if done():
                return True
            if time.monotonic() > deadline:
                return False
        except SlurmUnavailable:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(1.5 * pause, _MAX_PAUSE_SECONDS)


class SlurmCleanup:
    """Ends a job's batch jobs and steps, whichever controller started them."""

    def __init__(self, folder: JobFolder, client: SlurmClient) -> None:
        self._folder = folder
        self._client = client
        self._name = name_of(folder.name)

    def end_orphans(self, save_seconds: float) -> int:
        """End the nodes of earlier runs, with so long to save. Returns how many there were."""
        try:
            jobs, steps = self._jobs(), self._steps()
        except ProviderError:
            if not save_seconds:
                self.revoke_all()
            raise
        if not (jobs or steps):
            self._delete_configs()
            return 0
        # The others have been released, and a dead machine would never answer.
        working = {
            one
            for one, node in (jobs | steps).items()
            if NodeConfigFile.of(self._folder, node).read()
        }
        if save_seconds and working:
            self._client.cancel(jobs.keys() - working)
            # A cancellation would allow only the cluster's KillWait, by default 30 s.
            self._client.cancel(working, "--signal=TERM")
            _poll_until(
                lambda: working.isdisjoint([*self._jobs(), *(self._steps() if steps else ())]),
                save_seconds,
            )
        self.revoke_all()
        self._client.cancel(steps, "--signal=TERM")
        self.cancel_all()
        return len(jobs) + len(steps)

    def revoke_all(self) -> None:
        """Revoke every node's config, which makes it exit."""
        for config_file in NodeConfigFile.all(self._folder):
            config_file.revoke()

    def cancel_all(self) -> None:
        """Cancel every batch job, and wait until Slurm lists none."""

        def none_is_left() -> bool:
            self._client.cancel(left := self._jobs())
            return not left

        if not _poll_until(none_is_left, _UNAVAILABLE_SECONDS):
            raise ProviderError(f"Slurm has not cancelled the jobs named {self._name}")

    def _delete_configs(self) -> None:
        """Only once nothing runs: a node must be able to see that its config is revoked."""
        for config_file in NodeConfigFile.all(self._folder):
            config_file.path.unlink(missing_ok=True)

    def _jobs(self) -> dict[str, str]:
        jobs = [job for job in self._client.jobs().values() if job.name == self._name]
        return {job.id: slurm.node_in(job.comment) for job in jobs if job.active}

    def _steps(self) -> dict[str, str]:
        steps = self._client.steps().items()
        return {
            one: slurm.node_in(name) for one, name in steps if name.startswith(f"{self._name}:")
        }
