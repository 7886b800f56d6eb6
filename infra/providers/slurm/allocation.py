"""Runs nodes as steps in the allocation in which the controller was started."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import psutil

from regrow.core.common.units import count
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.slurm.bad_hosts import BadHosts
from regrow.infra.providers.slurm.batch import SlurmDelay
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.providers.slurm.launching import SlurmLauncher
from regrow.infra.system import processes

# A node sees within a second that its config is revoked, unless its machine is dead or frozen.
_EXIT_SECONDS = 5.0
# A slurmctld that has just started refuses every step on a machine until it has heard from it.
REFUSAL_SECONDS = 30.0


class _Step(NamedTuple):
    host: str
    srun: psutil.Process
    restart: Callable[[], psutil.Process] | None = None
    first_refused: float = math.inf

    @property
    def over(self) -> bool:
        if processes.is_alive(self.srun):
            return False
        if isinstance(self.srun, psutil.Popen):  # an adopted one is not ours to reap
            self.srun.poll()
        return True

    def end(self) -> None:
        """On SIGTERM, srun has its step killed. For a dead machine it would then wait."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            processes.send_signal([self.srun], number)
            processes.wait_gone([self.srun], 1.0)


class Allocation:
    """Chooses a machine of the allocation for each node, and tracks the `srun` of its step."""

    def __init__(self, client: SlurmClient, launcher: SlurmLauncher, bad: BadHosts) -> None:
        self._client = client
        self._launcher = launcher
        self._bad = bad
        self._steps: dict[str, _Step] = {}
        self._leaving: dict[_Step, float] = {}
        self._size = 0
        self._gres: dict[str, str] = {}
        self._healthy: list[str] = []
        self._refreshed = -math.inf

    def pick(self, job: SlurmJob, outside: int, max_age: float) -> str | None:
        """Choose a free machine. None means that a batch job must replace one that was lost."""
        if not job.placed or job.preempted:
            raise SlurmDelay(f"Slurm job {job.id} is ending")
        self._refresh_hosts(job, max_age)
        usable = [host for host in self._healthy if not self._bad.is_excluded(host, self._healthy)]
        taken = {step.host for step in [*self._steps.values(), *self._leaving]}
        if free := [host for host in usable if host not in taken]:
            return min(free, key=self._bad.losses)
        if len(usable) + outside < self._size:
            return None
        raise SlurmDelay(f"Slurm job {job.id} has {count(self._size, 'node')}, and none is free")

    def _refresh_hosts(self, job: SlurmJob, max_age: float) -> None:
        if time.monotonic() < self._refreshed + max_age:
            return
        try:
            hosts = self._client.hosts(names=job.hosts)
            if not self._size:
                self._gres = self._client.gres_of(job)
        except ProviderError as error:
            raise SlurmDelay(str(error)) from error
        self._healthy = [name for name, host in hosts.items() if not host.unhealthy]
        self._size, self._refreshed = max(self._size, len(hosts)), time.monotonic()

    def start(self, node: str, run: int, job: SlurmJob, host: str) -> None:
        """Start the node's step on that machine."""
        start = partial(self._launcher.start_step, node, run, job.id, host, self._gres.get(host))
        self._steps[node] = _Step(host, start(), start)

    def adopt(self, node: str, host: str) -> bool:
        """Take over a step that an earlier controller started. Returns whether it still runs."""
        if srun := self._launcher.find_step(node):
            self._steps[node] = _Step(host, srun)
        return srun is not None

    def why_over(self, node: str) -> str:
        """Say why the node's step is over, if it is. One that Slurm refused is started again."""
        step = self._steps.get(node)
        if not (step and step.over) or self._retry_step(node, step):
            return ""
        return f"has ended its step on {step.host}"

    def _retry_step(self, node: str, step: _Step) -> bool:
        now = time.monotonic()
        since = min(step.first_refused, now)
        if not (
            step.restart and now < since + REFUSAL_SECONDS and self._launcher.was_refused(node)
        ):
            return False
        try:
            self._launcher.log_of(node).unlink()  # or a later end would pass for a refusal too
            self._steps[node] = step._replace(srun=step.restart(), first_refused=since)
        except OSError:
            return False
        return True

    def release(self, nodes: Sequence[str]) -> None:
        """Begin to wait for these nodes' steps to exit."""
        for node in nodes:
            if step := self._steps.pop(node, None):
                self._leaving[step] = time.monotonic()

    def reap(self) -> None:
        """Forget released steps that have exited, and kill those that are overdue."""
        for step, since in list(self._leaving.items()):
            overdue = time.monotonic() > since + _EXIT_SECONDS
            if overdue:
                step.end()
            if step.over or overdue:
                del self._leaving[step]

    def close(self) -> None:
        """Release every step, and wait until all are gone."""
        self.release(list(self._steps))
        while self._leaving:
            self.reap()
            time.sleep(0.05)
