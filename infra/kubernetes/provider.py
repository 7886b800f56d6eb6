"""Nodes that are pods, one to a machine."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from regrow.core import events as ev
from regrow.core import kubernetes_health as health
from regrow.core import kubernetes_volumes as volumes
from regrow.core import scaling
from regrow.core.errors import BadInput
from regrow.core.fold import apply
from regrow.core.kubernetes_pods import Terms, container_of, section
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.core.survey import Finding, Survey
from regrow.infra import journal
from regrow.infra.agent.settings import Dial
from regrow.infra.home import JobFolder
from regrow.infra.kubernetes import strays
from regrow.infra.kubernetes.api import Api, ApiError
from regrow.infra.kubernetes.fleet import Fleet
from regrow.infra.kubernetes.machines import Machines
from regrow.infra.providers.base import Grievances, Launch, LaunchRefused, ProviderError
from regrow.infra.sharing.office import is_pool
from regrow.infra.stores import open_object_store

LOW_CLASS = "regrow-low"
_KUEUE_PRIORITY = "kueue.x-k8s.io/priority-class"
_SCHEDULER_SECONDS = 3.0
_KUBELET_SECONDS = 3.0
_CLOSE_SECONDS = 60.0
_VANISH_SECONDS = 10.0


class KubernetesProvider:
    """Making one starts nothing and calls nothing."""

    def __init__(self, spec: JobSpec, folder: JobFolder, grievances: Grievances) -> None:
        self._own = section(spec)
        self.controller_host = self._own.controller_host or ""
        self.poll_seconds = 1.0
        self._spec, self._folder, self._grievances = spec, folder, grievances
        self._api = Api(self._own)
        self._fleet = Fleet(self._api, spec)
        self._machines = Machines(self._api, spec, self._tell)
        self._released: set[str] = set()
        self._inherited: Mapping[str, str | None] | None = None  # until the API server answers
        self._judged: set[str] = set()
        self._notes: deque[str] = deque()
        self._starved: deque[str] = deque()
        self._told: set[str] = set()
        self._journal, self._state = journal.Reader(folder.journal), JobState()
        self._closed = False
        self._lock, self._reading = threading.RLock(), threading.Lock()

    def acquire(self, nodes: Sequence[str], dial: Dial) -> list[Launch]:
        with self._lock:
            try:
                self._take_stock()
            except ApiError as error:
                unplaced = [node for node in nodes if not (self._inherited or {}).get(node)]
                return [ev.NodeDelayed(node=one, reason=_explain_delay(error)) for one in unplaced]
            placed = {node for node, seat in self._fleet.seats.items() if seat.machine}
            wanted = [node for node in nodes if node not in placed | self._released]
            if self._closed or not wanted:
                return []
            new, delay = [node for node in wanted if not self._fleet.pod(node)], None
            try:
                self._ask_for(wanted, dial)
            except ApiError as error:
                if not error.will_pass:
                    raise LaunchRefused(f"could not be started: {error}") from None
                delay = _explain_delay(error)
        self._fleet.mirror.wait_for(lambda: all(map(self._has_answer, new)), _SCHEDULER_SECONDS)
        with self._lock:
            return [self._news(node, delay) for node in wanted if node not in self._released]

    def adopt(self, machines: Mapping[str, str | None], dial: Dial) -> None:
        self._inherited = dict(machines)
        with contextlib.suppress(ProviderError):
            self._take_stock()

    def _take_stock(self) -> None:
        """Comes before all else that concerns a node, until it has succeeded once."""
        if self._inherited is None:
            return
        with self._lock:
            if (machines := self._inherited) is not None:
                self._fleet.adopt(machines)
                self._fleet.mirror.start()
                self._machines.mirror.start()
                placed = {node for node, machine in machines.items() if machine}
                self._released |= placed - self._fleet.seats.keys()
                self._inherited = None

    def running(self) -> set[str]:
        with contextlib.suppress(ProviderError):  # no answer is no news
            self._take_stock()
        nodes = {*(self._inherited or ()), *self._fleet.seats}
        return {node for node in nodes if not self._why_not(node)}

    def why_gone(self, node: str) -> str:
        return self._why_not(node) or "its pod is gone"

    def survey(self) -> Survey:
        self._take_stock()
        if (trouble := self._fleet.mirror.trouble) and not self._notes:
            raise trouble
        if (trouble := self._machines.mirror.trouble) and trouble.status == 403:
            self._tell("while it may not watch nodes, NotReady and HyperPod's labels go unseen")
        now = time.time()
        findings = [self._finding(node, now) for node in list(self._fleet.seats)]
        if self._own.low_priority_class or self._own.low_priority_labels:
            state = self._job_state()  # first, so that each of its nodes has a seat
            low = [node for node, seat in dict(self._fleet.seats).items() if seat.terms.low]
            findings.append(health.give_way(state, self._spec, low, now))
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        starved = [self._starved.popleft() for _ in range(len(self._starved))]
        return Survey(list(filter(None, findings)), notes=notes, out_of_memory=starved)

    def reboot(self, node: str) -> bool:
        """No pod outlives a reboot, so the node is replaced even if HyperPod is asked for one."""
        with self._lock:
            self._take_stock()
            self._judge(node, "reboot")
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        with self._lock:
            self._take_stock()
            for node in nodes:
                self._judge(node, "replace")
            self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        with self._lock:
            self._take_stock()
            for node in nodes:
                if not self._closed:
                    self._judge(node, "release")
                self._tell_of_disruption(node)
                self._fleet.delete(node)
                self._released.add(node)

    def close(self) -> None:
        self._closed, deadline = True, time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            try:
                self._give_back(deadline)
            finally:
                self._fleet.lease.stop_renewing()
                self._fleet.mirror.stop()
                self._machines.mirror.stop()
        self._folder.unreleased.unlink(missing_ok=True)
        self._fetch_output()

    def end_strays(self, *, save: bool, for_good: bool) -> int:
        ended = strays.end(self._api, self._spec, save=save)
        if for_good:
            self._folder.unreleased.unlink(missing_ok=True)
        return ended

    def kill(self, machine: str) -> str:
        return strays.kill(self._api, self._spec, machine)

    def _job_state(self) -> JobState:
        with self._reading:
            self._state = reduce(apply, self._journal.read(), self._state)
            return self._state

    @property
    def _run_id(self) -> str:
        started = self._job_state().started
        assert started
        return started.run_id

    def _ask_for(self, wanted: list[str], dial: Dial) -> None:
        """The first in line get the job's priority, until its minimum has it."""
        fleet = self._fleet
        fleet.mirror.start()
        self._machines.mirror.start()
        if not is_pool(self._folder):  # which stores nothing
            self._tell(volumes.explain_storage(self._spec, self._run_id))
        for note in _cautions(self._spec):
            self._tell(note)
        if not (waiting := [node for node in wanted if not fleet.machine(node)]):
            return
        fleet.prepare(dial, self._run_id)
        staying = self._job_state().having("requested", "joined", "admitted")
        others = {one.id for one in staying if not (one.warning or self._why_not(one.id))}
        others = others.intersection(fleet.seats).difference(waiting)
        short = scaling.sizes(self._spec)[0] - sum(not fleet.seats[n].terms.low for n in others)
        barred, avoided = self._keep_off()
        for place, node in enumerate(waiting):
            fleet.ask_for(node, Terms(place >= short, barred, avoided))

    def _keep_off(self) -> tuple[frozenset[str], frozenset[str]]:
        """A successor is asked for before the node that it follows is released."""
        barred, avoided = self._machines.barred(), set(self._machines.avoided)
        for node, seat in self._fleet.seats.items():
            pod, grievance = self._fleet.pod(node), self._grievances(node)
            if pod and seat.machine and grievance and node not in self._judged:
                if grievance.proven:
                    barred.add(seat.machine)
                elif not self._fleet.is_disrupted(node):
                    avoided.add(seat.machine)
        return frozenset(barred), frozenset(avoided)

    def _has_answer(self, node: str) -> bool:
        pod = self._fleet.pod(node)
        return not pod or bool(health.machine_of(pod) or health.why_pending(pod))

    def _news(self, node: str, delay: str | None) -> Launch:
        pod, machine = self._fleet.pod(node), self._fleet.machine(node)
        if not machine:
            reason = (health.why_pending(pod) if pod else None) or delay
            return ev.NodeDelayed(node=node, reason=reason or "its pod waits for the scheduler")
        seat = self._fleet.seats[node]
        seat.machine = machine
        low = ", at low priority" if seat.terms.low and self._own.low_priority_class else ""
        return ev.NodeLaunched(node=node, machine=machine, detail=f"pod {seat.pod}{low}")

    def _finding(self, node: str, now: float) -> Finding | None:
        if not ((pod := self._fleet.pod(node)) and health.machine_of(pod)):
            return None
        self._tell_of_disruption(node)
        if ending := self._fleet.ending(node):
            return Finding(node, "gone", f"has lost its pod, which {ending}")
        return health.warning(node, pod, self._machines.get(health.machine_of(pod)), now)

    def _why_not(self, node: str) -> str | None:
        """Why a node that has yet to join never will."""
        machine = self._fleet.machine(node)
        if ending := self._fleet.ending(node):
            return f"its pod{f' on {machine}' if machine else ''} {ending}"
        return f"{machine} is NotReady" if health.is_down(self._machines.get(machine)) else None

    def _judge(self, node: str, repair: ev.Repair) -> None:
        machine, grievance = self._fleet.machine(node), self._grievances(node)
        if not (machine and grievance) or node in self._judged:
            return
        if grievance.proven and repair != "release":
            self._machines.condemn(machine, repair, f"{node} {grievance.reason}")
        elif not (self._fleet.is_disrupted(node) or self._was_starved(node)):
            self._machines.avoided.add(machine)
        self._judged.add(node)
        for other, seat in list(self._fleet.seats.items()):  # or it would get this very machine
            unaware = machine in self._machines.barred() - seat.terms.barred
            if unaware and self._fleet.pod(other) and not self._fleet.machine(other):
                self._fleet.withdraw(other)

    def _was_starved(self, node: str) -> bool:
        """The kubelet says why a container has died some time after its link has dropped."""
        known = self._job_state().nodes.get(node)
        if known and known.loss and known.loss.how == "link_dropped":
            self._fleet.mirror.wait_for(lambda: bool(self._fleet.ending(node)), _KUBELET_SECONDS)
        pod = self._fleet.pod(node)
        if detail := pod and health.out_of_memory(pod, container_of(self._spec)["name"]):
            self._starved.append(f"{node} {detail}")
        return bool(detail)

    def _tell_of_disruption(self, node: str) -> None:
        """The agent's own notice often comes first, and knows only of a SIGTERM."""
        pod = self._fleet.pod(node)
        if pod and self._fleet.machine(node) and (how := health.disruption(pod)):
            self._tell(f"the pod of {node}, {pod['metadata']['name']}, was {how}")

    def _tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            self._notes.append(note)

    def _give_back(self, deadline: float) -> None:
        fleet = self._fleet
        up = [n for n in fleet.seats if not health.is_down(self._machines.get(fleet.machine(n)))]
        names = [fleet.seats[node].pod for node in up]
        while True:
            try:
                self._take_stock()
                self.release(list(fleet.seats))
                fleet.lease.give_up()
                break
            except ApiError as error:
                if not error.will_pass or time.monotonic() > deadline:
                    raise
            time.sleep(self.poll_seconds)
        fleet.mirror.wait_for(lambda: not any(map(fleet.mirror.exists, names)), _VANISH_SECONDS)

    def _fetch_output(self) -> None:
        if volumes.storage_of(self._spec) != "s3" or not self._job_state().members:
            return
        shelf = open_object_store(volumes.output_place(self._spec, self._run_id), self._spec)
        with contextlib.suppress(BadInput, OSError), shelf.as_bad_input("run.output_dir"):
            shelf.download_all(self._folder.output)  # the journal says where it is in any case


def _explain_delay(error: ApiError) -> str:
    if error.is_quota:
        said = str(error).partition("forbidden: ")[2]
        return f"the namespace's ResourceQuota allows no further pod ({said})"
    return f"its pod could not be created yet: {error}"


def _cautions(spec: JobSpec) -> Iterator[str]:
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
