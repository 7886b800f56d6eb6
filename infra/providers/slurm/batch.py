"""Runs nodes as one Slurm batch job each."""

import contextlib
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.providers.base import LaunchRefused, ProviderError
from regrow.infra.providers.slurm import launching
from regrow.infra.providers.slurm.bad_hosts import BadHosts
from regrow.infra.providers.slurm.client import SlurmClient, SlurmRefused, SlurmUnavailable

TRANSIENT_REFUSAL = re.compile(r"Submit\w*Limit|partition not available|node not available")


class SlurmDelay(Exception):
    """There is no machine yet, and the message says why."""


@dataclass
class _Request:
    id: str
    time: float
    avoided: frozenset[str]
    presumed: str = "PENDING"  # its state until a listing is new enough to show it


class BatchJobs:
    """Submits, tracks and cancels the batch jobs of a run's nodes."""

    def __init__(
        self,
        section: SlurmSpec,
        client: SlurmClient,
        launcher: launching.SlurmLauncher,
        bad: BadHosts,
    ) -> None:
        self._section = section
        self._client = client
        self._launcher = launcher
        self._bad = bad
        self._requests: dict[str, _Request] = {}
        self._unconfirmed: dict[str, float] = {}  # sbatch gave no reply, and yet the job may exist
        self._cancelled: set[str] = set()
        self._reconciled = -math.inf

    def __contains__(self, node: str) -> bool:
        return node in self._requests

    def __len__(self) -> int:
        return len(self._requests)

    def job_of(self, node: str) -> SlurmJob:
        """Return the node's job as Slurm last listed it."""
        request, listing = self._requests[node], self._client.listing
        unlisted = SlurmJob(request.id, request.presumed if listing.time < request.time else "")
        return listing.jobs.get(request.id, unlisted)

    def adopt(self, node: str, job: str | None) -> None:
        """Take over a node's job. If none is known, the next listing tells whether there is one."""
        if job:
            self._requests[node] = _Request(job, time.monotonic(), frozenset(), "RUNNING")
        else:
            self._unconfirmed[node] = time.monotonic()

    def submit(self, node: str, run: int, defaults: Sequence[str]) -> None:
        """Submit the node's job, excluding suspect machines unless they are all that there is."""
        if self._reconciled < self._unconfirmed.get(node, -math.inf):
            raise SlurmDelay("Slurm is not answering: it is not known whether sbatch got through")
        everything, proven = self._bad.avoided(time.monotonic()), self._bad.avoided()
        for avoided in dict.fromkeys([everything, proven]):  # they may be all that there is
            try:
                flags = [*defaults, *launching.batch_flags(self._section, avoided)]
                job = self._launcher.submit(node, run, flags)
            except SlurmUnavailable as error:
                self._unconfirmed[node] = time.monotonic()
                raise SlurmDelay(str(error)) from error
            except SlurmRefused as error:
                refusal = str(error)
                if TRANSIENT_REFUSAL.search(refusal):
                    raise SlurmDelay(f"Slurm takes no job just now: {refusal}") from error
            else:
                self._unconfirmed.pop(node, None)
                self._requests[node] = _Request(job, time.monotonic(), avoided)
                return
        if proven:
            raise SlurmDelay(
                f"Slurm has no machine apart from {', '.join(sorted(proven))}: {refusal}"
            )
        raise LaunchRefused(f"could not be submitted: {refusal}")

    def release(self, nodes: Sequence[str]) -> None:
        """Cancel these nodes' jobs. If slurmctld does not answer, `reconcile` does so later."""
        for node in nodes:
            self._unconfirmed.pop(node, None)
        if ids := {self._requests.pop(node).id for node in nodes if node in self._requests}:
            with contextlib.suppress(ProviderError):
                # First, or a pending job would get the machine that is released.
                self._update_exclusions()
                self._client.cancel(ids)
                self._cancelled |= ids

    def reconcile(self) -> None:
        """Once for each listing, adopt jobs whose sbatch got no reply and cancel unwanted ones."""
        listing = self._client.listing
        if listing.time <= self._reconciled:
            return
        ours = [job for job in listing.jobs.values() if job.name == self._launcher.name]
        for job in ours:
            if job.active and (node := slurm.node_in(job.comment)) in self._unconfirmed:
                del self._unconfirmed[node]
                self._requests[node] = _Request(job.id, listing.time, frozenset())
        self._reconciled = listing.time
        held = {request.id for request in self._requests.values()}
        self._update_exclusions()
        self._client.cancel({job.id for job in ours if job.active} - held - self._cancelled)
        self._cancelled.clear()

    def _update_exclusions(self) -> None:
        """A pending job is changed and not submitted again, so that it keeps its queue position."""
        changes: dict[frozenset[str], list[_Request]] = {}
        for node, request in self._requests.items():
            wanted = self._bad.avoided(request.time)
            if wanted != request.avoided and self.job_of(node).waiting:
                changes.setdefault(wanted, []).append(request)
        for wanted, requests in changes.items():
            ids = ",".join(request.id for request in requests)
            hosts = launching.exclusions(self._section, wanted)
            with contextlib.suppress(SlurmRefused):  # it has started meanwhile
                self._client.run("scontrol", "update", f"JobId={ids}", f"ExcNodeList={hosts}")
            for request in requests:
                request.avoided = wanted
