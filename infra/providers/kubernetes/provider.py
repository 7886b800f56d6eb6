"""The Kubernetes provider: each node is a pod, one to a machine."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.providers import kubernetes_health, kubernetes_volumes
from regrow.core.providers.kubernetes_pods import Scheduling, container_of, section
from regrow.core.recovery import scaling
from regrow.infra.providers.base import LaunchEvent, LaunchRefused, ProviderError, RemovalReasons
from regrow.infra.providers.kubernetes import orphans
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi
from regrow.infra.providers.kubernetes.job_pods import JobPods
from regrow.infra.providers.kubernetes.machines import ClusterMachines
from regrow.infra.state import journal
from regrow.infra.state.cluster_store import is_pool
from regrow.infra.state.home import JobFolder
from regrow.infra.storage.factory import open_object_store

LOW_CLASS = "regrow-low"
_KUEUE_PRIORITY = "kueue.x-k8s.io/priority-class"
_SCHEDULER_SECONDS = 3.0
_KUBELET_SECONDS = 3.0
_CLOSE_SECONDS = 60.0
_DELETION_SECONDS = 10.0


class KubernetesProvider:
    """Runs a job's nodes as pods. Making one starts nothing and calls nothing."""

    def __init__(self, spec: JobSpec, folder: JobFolder, removal_reasons: RemovalReasons) -> None:
        self._own = section(spec)
        self.controller_host = self._own.controller_host or ""
        self.poll_seconds = 1.0
        self._spec, self._folder, self._removal_reasons = spec, folder, removal_reasons
        self._api = KubernetesApi(self._own)
        self._pods = JobPods(self._api, spec)
        self._machines = ClusterMachines(self._api, spec, self._notify)
        self._released: set[str] = set()
        self._adopting: Mapping[str, str | None] | None = None  # until the API server answers
        self._assessed: set[str] = set()
        self._notes: deque[str] = deque()
        self._out_of_memory: deque[str] = deque()
        self._notified: set[str] = set()
        self._journal, self._state = journal.JournalReader(folder.journal), JobState()
        self._closed = False
        self._lock, self._reading = threading.RLock(), threading.Lock()

    def acquire(self, nodes: Sequence[str], controller: ControllerEndpoint) -> list[LaunchEvent]:
        with self._lock:
            try:
                self._finish_adoption()
            except ApiError as error:
                unplaced = [node for node in nodes if not (self._adopting or {}).get(node)]
                return [ev.NodeDelayed(node=one, reason=_explain_delay(error)) for one in unplaced]
            placed = {node for node, request in self._pods.requests.items() if request.machine}
            wanted = [node for node in nodes if node not in placed | self._released]
            if self._closed or not wanted:
                return []
            new, delay = [node for node in wanted if not self._pods.pod(node)], None
            try:
                self._request_pods(wanted, controller)
            except ApiError as error:
                if not error.is_transient:
                    raise LaunchRefused(f"could not be started: {error}") from None
                delay = _explain_delay(error)
        self._pods.informer.wait_for(lambda: all(map(self._has_answer, new)), _SCHEDULER_SECONDS)
        with self._lock:
            return [
                self._launch_event(node, delay) for node in wanted if node not in self._released
            ]

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        self._adopting = dict(machines)
        with contextlib.suppress(ProviderError):
            self._finish_adoption()

    def _finish_adoption(self) -> None:
        """Find the adopted nodes' pods. It precedes all else until it has succeeded once."""
        if self._adopting is None:
            return
        with self._lock:
            if (machines := self._adopting) is not None:
                self._pods.adopt(machines)
                self._pods.informer.start()
                self._machines.informer.start()
                placed = {node for node, machine in machines.items() if machine}
                self._released |= placed - self._pods.requests.keys()
                self._adopting = None

    def running(self) -> set[str]:
        with contextlib.suppress(ProviderError):  # without an answer, nothing is known to be gone
            self._finish_adoption()
        nodes = {*(self._adopting or ()), *self._pods.requests}
        return {node for node in nodes if not self._why_not(node)}

    def why_gone(self, node: str) -> str:
        return self._why_not(node) or "its pod is gone"

    def poll_status(self) -> ProviderStatus:
        self._finish_adoption()
        if (failure := self._pods.informer.failure) and not self._notes:
            raise failure
        if (failure := self._machines.informer.failure) and failure.status == 403:
            self._notify("while it may not watch nodes, NotReady and HyperPod's labels go unseen")
        now = time.time()
        findings = [self._finding(node, now) for node in list(self._pods.requests)]
        if self._own.low_priority_class or self._own.low_priority_labels:
            state = self._job_state()  # first, so that each of its nodes has a request
            low = [
                node
                for node, request in dict(self._pods.requests).items()
                if request.scheduling.low
            ]
            findings.append(kubernetes_health.replace_low_priority(state, self._spec, low, now))
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        out_of_memory = [self._out_of_memory.popleft() for _ in range(len(self._out_of_memory))]
        return ProviderStatus(
            list(filter(None, findings)), notes=notes, out_of_memory=out_of_memory
        )

    def reboot(self, node: str) -> bool:
        """No pod outlives a reboot, so the node is replaced even if HyperPod is asked for one."""
        with self._lock:
            self._finish_adoption()
            self._assess_machine(node, "reboot")
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        with self._lock:
            self._finish_adoption()
            for node in nodes:
                self._assess_machine(node, "replace")
            self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        with self._lock:
            self._finish_adoption()
            for node in nodes:
                if not self._closed:
                    self._assess_machine(node, "release")
                self._notify_of_disruption(node)
                self._pods.delete(node)
                self._released.add(node)

    def close(self) -> None:
        self._closed, deadline = True, time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            try:
                self._delete_all(deadline)
            finally:
                self._pods.lease.stop_renewing()
                self._pods.informer.stop()
                self._machines.informer.stop()
        self._folder.unreleased.unlink(missing_ok=True)
        self._fetch_output()

    def end_orphans(self, *, save: bool, final: bool) -> int:
        ended = orphans.end(self._api, self._spec, save=save)
        if final:
            self._folder.unreleased.unlink(missing_ok=True)
        return ended

    def kill(self, machine: str) -> str:
        return orphans.kill(self._api, self._spec, machine)

    def _job_state(self) -> JobState:
        with self._reading:
            self._state = reduce(apply, self._journal.read(), self._state)
            return self._state

    @property
    def _run_id(self) -> str:
        started = self._job_state().started
        assert started
        return started.run_id

    def _request_pods(self, wanted: list[str], controller: ControllerEndpoint) -> None:
        """The first pods get the job's priority, until there are enough for its minimum size."""
        job_pods = self._pods
        job_pods.informer.start()
        self._machines.informer.start()
        if not is_pool(self._folder):  # which stores nothing
            self._notify(kubernetes_volumes.explain_storage(self._spec, self._run_id))
        for note in _priority_warnings(self._spec):
            self._notify(note)
        if not (waiting := [node for node in wanted if not job_pods.machine(node)]):
            return
        job_pods.prepare(controller, self._run_id)
        staying = self._job_state().nodes_with("requested", "joined", "admitted")
        others = {one.id for one in staying if not (one.warning or self._why_not(one.id))}
        others = others.intersection(job_pods.requests).difference(waiting)
        short = scaling.sizes(self._spec)[0] - sum(
            not job_pods.requests[n].scheduling.low for n in others
        )
        excluded, avoided = self._machines_to_avoid()
        for place, node in enumerate(waiting):
            job_pods.request_pod(node, Scheduling(place >= short, excluded, avoided))

    def _machines_to_avoid(self) -> tuple[frozenset[str], frozenset[str]]:
        """A replacement is requested before the node that it replaces is released."""
        excluded, avoided = self._machines.excluded(), set(self._machines.avoided)
        for node, request in self._pods.requests.items():
            pod, removal = self._pods.pod(node), self._removal_reasons(node)
            if pod and request.machine and removal and node not in self._assessed:
                if removal.proven:
                    excluded.add(request.machine)
                elif not self._pods.is_disrupted(node):
                    avoided.add(request.machine)
        return frozenset(excluded), frozenset(avoided)

    def _has_answer(self, node: str) -> bool:
        pod = self._pods.pod(node)
        return not pod or bool(
            kubernetes_health.machine_of(pod) or kubernetes_health.why_pending(pod)
        )

    def _launch_event(self, node: str, delay: str | None) -> LaunchEvent:
        pod, machine = self._pods.pod(node), self._pods.machine(node)
        if not machine:
            reason = (kubernetes_health.why_pending(pod) if pod else None) or delay
            return ev.NodeDelayed(node=node, reason=reason or "its pod waits for the scheduler")
        request = self._pods.requests[node]
        request.machine = machine
        low = ", at low priority" if request.scheduling.low and self._own.low_priority_class else ""
        return ev.NodeLaunched(node=node, machine=machine, detail=f"pod {request.pod}{low}")

    def _finding(self, node: str, now: float) -> NodeFinding | None:
        if not ((pod := self._pods.pod(node)) and kubernetes_health.machine_of(pod)):
            return None
        self._notify_of_disruption(node)
        if why_ended := self._pods.why_ended(node):
            return NodeFinding(node, "gone", f"has lost its pod, which {why_ended}")
        return kubernetes_health.warning(
            node, pod, self._machines.get(kubernetes_health.machine_of(pod)), now
        )

    def _why_not(self, node: str) -> str | None:
        """Why a node that has yet to join never will."""
        machine = self._pods.machine(node)
        if why_ended := self._pods.why_ended(node):
            return f"its pod{f' on {machine}' if machine else ''} {why_ended}"
        return (
            f"{machine} is NotReady"
            if kubernetes_health.is_down(self._machines.get(machine))
            else None
        )

    def _assess_machine(self, node: str, repair: ev.Repair) -> None:
        machine, removal = self._pods.machine(node), self._removal_reasons(node)
        if not (machine and removal) or node in self._assessed:
            return
        if removal.proven and repair != "release":
            self._machines.report_faulty(machine, repair, f"{node} {removal.reason}")
        elif not (self._pods.is_disrupted(node) or self._ran_out_of_memory(node)):
            self._machines.avoided.add(machine)
        self._assessed.add(node)
        for other, request in list(
            self._pods.requests.items()
        ):  # or it would get this very machine
            unaware = machine in self._machines.excluded() - request.scheduling.excluded
            if unaware and self._pods.pod(other) and not self._pods.machine(other):
                self._pods.withdraw(other)

    def _ran_out_of_memory(self, node: str) -> bool:
        """The kubelet says why a container has died some time after its link has dropped."""
        known = self._job_state().nodes.get(node)
        if known and known.loss and known.loss.how == "link_dropped":
            self._pods.informer.wait_for(lambda: bool(self._pods.why_ended(node)), _KUBELET_SECONDS)
        pod = self._pods.pod(node)
        if detail := pod and kubernetes_health.out_of_memory(pod, container_of(self._spec)["name"]):
            self._out_of_memory.append(f"{node} {detail}")
        return bool(detail)

    def _notify_of_disruption(self, node: str) -> None:
        """The agent's own notice often comes first, and knows only of a SIGTERM."""
        pod = self._pods.pod(node)
        if pod and self._pods.machine(node) and (how := kubernetes_health.disruption(pod)):
            self._notify(f"the pod of {node}, {pod['metadata']['name']}, was {how}")

    def _notify(self, note: str) -> None:
        if note not in self._notified:
            self._notified.add(note)
            self._notes.append(note)

    def _delete_all(self, deadline: float) -> None:
        job_pods = self._pods
        up = [
            n
            for n in job_pods.requests
            if not kubernetes_health.is_down(self._machines.get(job_pods.machine(n)))
        ]
        names = [job_pods.requests[node].pod for node in up]
        while True:
            try:
                self._finish_adoption()
                self.release(list(job_pods.requests))
                job_pods.lease.release()
                break
            except ApiError as error:
                if not error.is_transient or time.monotonic() > deadline:
                    raise
            time.sleep(self.poll_seconds)
        job_pods.informer.wait_for(
            lambda: not any(map(job_pods.informer.exists, names)), _DELETION_SECONDS
        )

    def _fetch_output(self) -> None:
        if kubernetes_volumes.storage_of(self._spec) != "s3" or not self._job_state().members:
            return
        store = open_object_store(
            kubernetes_volumes.output_location(self._spec, self._run_id), self._spec
        )
        with contextlib.suppress(BadInput, OSError), store.as_bad_input("run.output_dir"):
            store.download_all(self._folder.output)  # the journal says where it is in any case


def _explain_delay(error: ApiError) -> str:
    if error.is_quota:
        message = str(error).partition("forbidden: ")[2]
        return f"the namespace's ResourceQuota allows no further pod ({message})"
    return f"its pod could not be created yet: {error}"


def _priority_warnings(spec: JobSpec) -> Iterator[str]:
    own = section(spec)
    if scaling.sizes(spec)[-1] + spec.spares == scaling.sizes(spec)[0]:
        return
    effect = "so a preemption may take a pod that the job's minimum needs"
    if not own.low_priority_class:
        yield (
            f"all pods have one priority, {effect}. Set provider.low_priority_class, or create "
            f"the PriorityClass {LOW_CLASS} below the job's"
        )
    assert own.template
    labels = ((own.template.get("metadata") or {}).get("labels") or {}) | own.labels
    if _KUEUE_PRIORITY in labels and _KUEUE_PRIORITY not in own.low_priority_labels:
        yield (
            f"to Kueue all pods have one priority, {effect}. Give {_KUEUE_PRIORITY} a lower class "
            "in provider.low_priority_labels"
        )
