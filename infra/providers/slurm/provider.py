"""The Slurm provider: steps in the controller's own allocation, or a batch job for each node."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from regrow.core.common.text import one_line
from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.providers.base import TAKEN_OVER, LaunchEvent, ProviderError, RemovalReasons
from regrow.infra.providers.slurm import config_warnings
from regrow.infra.providers.slurm.allocation import Allocation
from regrow.infra.providers.slurm.bad_hosts import BadHosts
from regrow.infra.providers.slurm.batch import BatchJobs, SlurmDelay
from regrow.infra.providers.slurm.cleanup import SlurmCleanup
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.providers.slurm.launching import SlurmLauncher
from regrow.infra.providers.slurm.node_config import NodeConfigFile, SlurmNodeConfig
from regrow.infra.providers.slurm.resubmission import Resubmitter
from regrow.infra.state.home import JobFolder

_MAX_POLL_SECONDS = 3.0
_ORPHAN_SAVE_SECONDS = 900.0


class SlurmProvider:
    """Requests a job's nodes from Slurm, and keeps it off machines that have failed."""

    def __init__(self, spec: JobSpec, folder: JobFolder, removal_reasons: RemovalReasons) -> None:
        section = spec.provider
        assert isinstance(section, SlurmSpec)
        self.controller_host = section.controller_host or ""
        self.poll_seconds = min(section.status_interval, _MAX_POLL_SECONDS)
        self._spec, self._section, self._folder = spec, section, folder
        self._removal_reasons = removal_reasons
        self._notes: list[str] = []
        self._client = client = SlurmClient()
        self._launcher = SlurmLauncher(spec, folder, client)
        self._bad = BadHosts(spec, section, client, self._notes)
        self._batch = BatchJobs(section, client, self._launcher, self._bad)
        self._allocation = Allocation(client, self._launcher, self._bad)
        self._cleanup = SlurmCleanup(folder, client)
        self._resubmitter = Resubmitter(spec, section, folder, client)
        self._hosts: dict[str, str] = {}  # of the nodes that are launched and not released
        self._launched_or_released: set[str] = set()  # launched or released, so never started again
        self._unrecorded: set[str] = (
            set()
        )  # launched by an earlier controller that did not record it
        self._to_reboot: set[str] = set()
        self._on_compute_node = "SLURMD_NODENAME" in os.environ
        self._warned = self._closed = self._cleaned_up = False
        self._lock = threading.RLock()

    def acquire(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterator[LaunchEvent]:
        delay_reason, refreshed = "", False
        for node in nodes:
            with self._lock:
                if self._closed or node in self._launched_or_released:
                    continue
                try:
                    if not (refreshed or node in self._unrecorded):
                        refreshed = True
                        self._refresh(self.poll_seconds)
                    event = self._launch(node, controller, delay_reason)
                except (SlurmDelay, OSError) as delay:
                    event = ev.NodeDelayed(node=node, reason=(delay_reason := str(delay)))
            yield event

    def _launch(self, node: str, controller: ControllerEndpoint, delay_reason: str) -> LaunchEvent:
        """After one request has been delayed, the rest are not tried."""
        config_file = NodeConfigFile.of(self._folder, node)
        config = partial(SlurmNodeConfig, node=node, controller=controller, spec=self._spec)
        if node in self._unrecorded:
            return self._launched(node, self._hosts[node], TAKEN_OVER)
        if node not in self._batch:
            if delay_reason:
                raise SlurmDelay(delay_reason)
            config_file.write(None)
            like = self._own_job() if self._section.use_allocation else None
            if like and (host := self._allocation.pick(like, len(self._batch), self.poll_seconds)):
                config_file.write(config(slurm_job=like.id, host=host, in_allocation=True))
                self._allocation.start(node, controller.epoch, like, host)
                return self._launched(node, host, f"a step of Slurm job {like.id}")
            self._batch.submit(node, controller.epoch, slurm.flags_like(like, 1) if like else [])
        job = self._batch.job_of(node)
        if job.waiting:
            return ev.NodeDelayed(node=node, reason=slurm.why_waiting(job))
        # Only now, so that a node never connects before its machine is known.
        if job.placed:
            config_file.write(config(slurm_job=job.id, host=job.hosts))
        return self._launched(node, job.hosts, f"Slurm job {job.id}")

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        """The node configs say what was started, so this needs no answer from slurmctld."""
        with self._lock:
            for node, machine in machines.items():
                if (config := NodeConfigFile.of(self._folder, node).read()) and self._adopt_node(
                    config
                ):
                    self._hosts[node] = config.host
                    self._unrecorded |= set() if machine else {node}
                elif not machine:
                    self._batch.adopt(node, None)
                self._launched_or_released |= {node} if machine else set()

    def _adopt_node(self, config: SlurmNodeConfig) -> bool:
        if config.in_allocation:
            return self._allocation.adopt(config.node, config.host)
        self._batch.adopt(config.node, config.slurm_job)
        return True

    def _launched(self, node: str, host: str, detail: str) -> LaunchEvent:
        self._hosts[node] = host
        self._launched_or_released.add(node)
        return ev.NodeLaunched(node=node, machine=host, detail=detail)

    def _own_job(self) -> SlurmJob | None:
        job_id, listing = self._client.own_job, self._client.listing
        if not (self._section.use_allocation or self._on_compute_node):
            return None  # salloc's shell is on the login node, which outlives the allocation
        return listing.jobs.get(job_id, SlurmJob(job_id)) if job_id and listing.time > 0 else None

    def _refresh(self, max_age: float) -> None:
        """One listing serves every node. Raises `SlurmDelay` if there is none."""
        self._allocation.reap()
        for node, host in self._hosts.items():
            if host and (removal := self._removal_reasons(node)):
                self._bad.record_loss(host, node, removal)
        try:
            self._client.jobs(max_age)
            self._batch.reconcile()
        except ProviderError as error:
            if not (self._section.use_allocation and self._own_job()):
                raise SlurmDelay(str(error)) from error

    def running(self) -> set[str]:
        with self._lock:
            if not self._closed and any(node in self._batch for node in self._hosts):
                with contextlib.suppress(
                    SlurmDelay
                ):  # without an answer, nothing is known to be gone
                    self._refresh(self.poll_seconds)
            return {node for node in self._hosts if not self._why_over(node)}

    def _why_over(self, node: str) -> str:
        if node in self._batch:
            job = self._batch.job_of(node)
            return "" if job.active else slurm.why_over(job)
        return self._allocation.why_over(node)

    def why_gone(self, node: str) -> str:
        log = self._launcher.log_of(node)
        with self._lock:
            over = f"it {self._why_over(node) or 'is gone'}"
        try:
            lines = log.read_text(errors="replace").strip().splitlines()
        except OSError:
            return f"{over}, and left no log. If it ever started, is {log.parent} shared with it?"
        ours = [line for line in lines if not re.match(r"srun: |slurmstepd", line)] or lines[-1:]
        message = " after ".join(
            ours[:-3:-1] if ours and ours[-1].startswith("regrow: `") else ours[-1:]
        )
        return f"{one_line(message.removeprefix('regrow: '), 400) or over}; see {log}"

    def poll_status(self) -> ProviderStatus:
        with self._lock:
            if self._closed:
                return ProviderStatus()
            failure, failing = None, set()
            try:
                self._client.jobs(self._section.status_interval / 2)
                self._refresh(self._section.status_interval)
                failing = self._failing()
            except (ProviderError, SlurmDelay) as error:
                failure = error
            job = self._own_job()
            findings = [*filter(None, (self._finding(node, failing) for node in self._hosts))]
            # A time limit that is known still counts, as Slurm will enforce it once it is back.
            if failure and not (findings or self._notes):
                raise ProviderError(str(failure))
            if not self._warned:
                self._warned = True
                self._notes += config_warnings.find(self._spec, self._section, job, self._client)
            notes, self._notes[:] = self._notes[:], []
            return ProviderStatus(findings, slurm.capacity_end(job) if job else None, notes)

    def _failing(self) -> set[str]:
        """HyperPod's own health checks put a machine in this state."""
        names = ",".join(sorted(filter(None, set(self._hosts.values()))))
        found = self._client.hosts(names=names) if names else {}
        return {name for name, host in found.items() if host.failing}

    def _finding(self, node: str, failing: set[str]) -> NodeFinding | None:
        if node in self._batch:
            if found := slurm.finding(node, self._batch.job_of(node), self._spec, time.time()):
                return found
        elif over := self._allocation.why_over(node):
            return NodeFinding(node, "gone", over)
        if (host := self._hosts[node]) in failing:
            return NodeFinding(node, "release", f"is on {host}, which Slurm says is failing")
        return None

    def reboot(self, node: str) -> bool:
        """No Slurm job outlives a reboot, so the machine gets it as the node is replaced."""
        self._to_reboot.add(node)
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        with self._lock:
            for node in nodes:
                if host := self._hosts.get(node):
                    self._bad.record_loss(host, node, removal := self._removal_reasons(node))
                    self._bad.report(host, removal, reboot=node in self._to_reboot)
            self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        with self._lock:
            self._launched_or_released.update(nodes)
            for node in nodes:
                if (host := self._hosts.pop(node, None)) and self._is_suspect(node):
                    self._bad.record_loss(host, node, None)
                NodeConfigFile.of(self._folder, node).revoke()
            self._allocation.release(nodes)
            self._batch.release(nodes)

    def _is_suspect(self, node: str) -> bool:
        """Slurm would hand a machine on which no node can start to every new request."""
        removal = self._removal_reasons(node)
        return removal is not None and not removal.proven

    def close(self) -> None:
        with self._lock:
            if self._cleaned_up:
                return
            self._closed = True
            self._cleanup.revoke_all()
            self._hosts.clear()
            self._allocation.close()
            self._cleanup.cancel_all()
            self._cleaned_up = True
            try:
                if not ((job := self._own_job()) and self._resubmitter.resubmit_if_needed(job)):
                    self._folder.unreleased.unlink(missing_ok=True)
            except (ProviderError, OSError) as error:
                raise ProviderError(f"there is no new allocation to go on in: {error}") from error

    def end_orphans(self, *, save: bool, final: bool) -> int:
        seconds = self._spec.recovery.stop_timeout or _ORPHAN_SAVE_SECONDS
        ended = self._cleanup.end_orphans(seconds if save else 0.0)
        self._client.cancel(queued := self._resubmitter.waiting(self._client.listing.jobs))
        self._resubmitter.forget()
        if final:
            self._folder.unreleased.unlink(missing_ok=True)
        return ended + len(queued)

    def kill(self, machine: str) -> str:
        for config_file in NodeConfigFile.all(self._folder):
            if (config := config_file.read()) and config.host == machine:
                config_file.revoke()
                return f"had SIGKILL sent to every process of the job on {machine}"
        raise ProviderError(f"the job has nothing on {machine}")
