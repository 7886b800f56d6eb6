"""A seeded world of nodes, delays and faults around the production decisions in `regrow.core`.

Training is a number here: a worker holds a step, and a generation counts it up.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, field

from regrow.core import admission, blame, diagnosis, healing, pool, recovery, scaling, survey
from regrow.core import events as ev
from regrow.core.fold import apply, fold
from regrow.core.spec import JobSpec
from regrow.core.state import JobState

TICK = 0.05
TOTAL_STEPS = 400
CHECKPOINT_EVERY = 10
VICTIM = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
FAULTS = ("kill worker", "kill node", "freeze node", "leave and return", "kill all", "bad node")
CLOUD_FAULTS = ("failed status check", "scheduled event", "no capacity")
ELASTIC_FAULTS = ("scale", "notice", "notice to all", "rebalance", "no capacity")
GPU_FAULTS = ("gpu error", "gpu warning")
NOTICE_SECONDS = 20


@dataclass
class Machine:
    boots_at: float
    healthy: bool = True
    up: bool = True
    linked: bool = False
    frozen_at: float | None = None
    taken_at: float = math.inf
    held: int | None = None
    generation: int = 0  # in which its worker runs, or 0
    mail: deque = field(default_factory=deque)  # in order, as over one link


class World:
    def __init__(self, seed, nodes, spares, faults=FAULTS, away=(0.1, 5, 60), elastic=None):
        self.random = random.Random(seed)
        self.spec = JobSpec(
            name="sim", command=["t.py"], nodes=nodes, spares=spares, elastic=elastic
        )
        self.kinds, self.away = faults, away
        self.now, self.journal, self.state = 0.0, [], JobState()
        self.machines, self.fired = {}, []
        self.step, self.checkpoint, self.restored_in = 0, 0, 0
        self.next_is_bad, self.capacity_from = False, 0.0
        self.total, self.batch = TOTAL_STEPS, (64, 1)
        started = {"name": "sim", "run_id": "id", "command": [], "workdir": "", "checkpoints": ""}
        self.record(ev.JobStarted(**started, epoch=1, nodes=nodes, spares=spares, reason=""))

    def run(self, stormy_seconds, fault_chance):
        """Faults for a while, and then none: from there on the job must finish."""
        while not self.state.ended:
            self.now += TICK
            assert self.now < stormy_seconds + 300, f"no progress: {self.journal[-5:]}"
            if self.step and self.now < stormy_seconds and self.random.random() < fault_chance:
                self.fault(self.random.choice(self.kinds))
            self.tick()
        assert fold(self.journal) == self.state
        return self

    def calm_for(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.tick()
        return self

    def tick(self):
        self.deliver()
        self.keep_pool()
        self.control()
        self.train()

    def events(self, kind):
        return [event for event in self.journal if isinstance(event, kind)]

    def record(self, event):
        if isinstance(event, ev.GenerationEnded | ev.JobEnded):
            event = event.model_copy(update={"step": max(self.state.progress.step, self.step)})
        self.journal.append(event.model_copy(update={"time": self.now}))
        self.state = apply(self.state, self.journal[-1])

    def post(self, node, event):
        self.machines[node].mail.append((self.now + self.random.uniform(0, 0.2), event))

    def deliver(self):
        for name, machine in self.machines.items():
            if name not in self.state.nodes:  # released long ago, so the controller refuses it
                continue
            if machine.linked and self.now >= machine.taken_at:
                self.strike(name, "kill node")
            if machine.up and not machine.linked and self.now >= machine.boots_at:
                machine.linked, machine.frozen_at = True, None
                if self.state.nodes[name].delay:
                    self.record(ev.NodeLaunched(node=name, machine=name))
                self.post(name, ev.NodeJoined(node=name, host="", pid=1))
            while machine.mail and machine.mail[0][0] <= self.now:
                event = machine.mail.popleft()[1]
                known = self.state.nodes[name].status in ("joined", "admitted")
                is_sign = isinstance(event, ev.WorkerFailed)
                if is_sign and not diagnosis.is_news(self.state.generation.signs, event):
                    continue
                if known or isinstance(event, ev.NodeJoined):
                    self.record(event)
                if isinstance(event, ev.NodeJoined) and machine.taken_at < math.inf:
                    self.warn(name, "notice")  # as an agent repeats it on each new link

    def keep_pool(self):
        frozen = {n: self.now - m.frozen_at for n, m in self.machines.items() if m.frozen_at}
        for event in pool.overdue(self.state, self.spec, self.now, frozen):
            self.record(event)
        for request in pool.requests(self.state, self.spec, self.now):
            self.record(request)
            assert request.node not in self.machines
            boot = self.launch(request.node)
            self.machines[request.node] = Machine(boot, healthy=not self.next_is_bad)
            self.next_is_bad = False
        for node, peer in admission.pairs_to_check(self.state):
            for one in {node, peer} & {joined.id for joined in self.state.nodes_with("joined")}:
                probe = ev.Probe(name="compute", passed=self.machines[one].healthy, detail="")
                self.machines[one].held, self.machines[one].generation = None, 0
                self.record(ev.NodeChecked(node=one, peer=peer, probes=[probe]))
        while verdict := admission.judge_checks(self.state, self.spec):
            self.record(verdict)
        for warming in pool.spares_to_warm(self.state):
            self.record(warming)
            self.post(
                warming.node,
                ev.ScriptLoaded(node=warming.node, pids=[], seconds=self.random.uniform(0, 2)),
            )
        self.repair()

    def launch(self, node):
        """When its machine will have booted."""
        if self.now < self.capacity_from:
            self.record(ev.NodeDelayed(node=node, reason="no capacity"))
        return max(self.now, self.capacity_from) + self.random.uniform(0.1, 3)

    def repair(self):
        while withdrawn := pool.to_withdraw(self.state, self.spec):
            self.record(withdrawn)
            self.machines[withdrawn.node].up = False
        for node in pool.to_release(self.state):
            machine = self.machines[node]
            if pool.repair_for(self.spec, self.state.nodes[node]) == "reboot":
                self.record(ev.NodeRebooted(node=node))
                self.machines[node] = Machine(
                    self.now + self.random.uniform(0.1, 3), machine.healthy
                )
            else:
                self.record(ev.NodeReleased(node=node))
                machine.up &= self.state.nodes[node].loss is not None
                if machine.linked:
                    self.strike(node, "kill node")

    def control(self):
        """The controller is sometimes slow, so that faults land between any two decisions."""
        while self.random.random() < 0.7:
            self.pause()
            if not (event := recovery.decide(self.state, self.spec, self.now)):
                return
            assert not isinstance(event, ev.Decision) or event.reason
            self.record(event)
            if isinstance(event, ev.GenerationStarted):
                self.assign(event.generation)
            elif isinstance(event, ev.SaveRequested):
                self.save()
            elif isinstance(event, ev.WorkersDismissed):
                number = self.state.generation.number
                for rank, node in enumerate(self.state.members):
                    if self.working(node):
                        self.post(node, ev.WorkerFinished(generation=number, rank=rank))

    def pause(self):
        """The ranks leave off together, some time after they were asked to."""
        state, generation = self.state, self.state.generation
        whole = all(map(self.working, state.members)) and self.restored_in == generation.number
        clean = not (generation.signs or generation.returned) and self.step < self.total
        if state.pausing and whole and clean and self.random.random() < 0.5:
            for node in state.members:
                self.machines[node].held, self.machines[node].generation = self.step, 0
            self.record(ev.RanksPaused(generation=generation.number, step=self.step))

    def save(self):
        held = [self.machines[node].held or 0 for node in self.state.live_members()]
        self.checkpoint = max(self.checkpoint, *held)

    def assign(self, generation):
        members = self.state.members
        assert len(set(members)) == len(members)
        assert len(members) in scaling.sizes(self.spec)
        for node in members:
            assert self.state.nodes[node].status == "admitted"
            assert self.machines[node].healthy
            if self.machines[node].linked and not self.machines[node].frozen_at:
                self.machines[node].generation = generation
                started = {"generation": generation, "node": node, "pids": []}
                self.post(node, ev.WorkersStarted(**started, reports_steps=True))
                self.post(node, ev.ScriptLoaded(node=node, pids=[], seconds=0.1))

    def working(self, node):
        machine = self.machines[node]
        return machine.generation == self.state.generation.number and not machine.frozen_at

    def train(self):
        members, number = self.state.members, self.state.generation.number
        if not (self.state.running and all(map(self.working, members))):
            return
        if self.restored_in != number:
            self.restore(number)
        elif self.step < self.total:
            self.step += 1
            if self.step == 1 or self.step % CHECKPOINT_EVERY == 0:
                self.checkpoint = self.step
            if self.state.phase == "resuming" and self.state.is_new_step(self.step):
                self.record(ev.StepsFlowing(generation=number, step=self.step))
        else:
            return
        for rank, node in enumerate(members):
            self.machines[node].held = self.step
            if self.step == self.total:
                self.post(node, ev.WorkerReturned(generation=number, rank=rank))

    def restore(self, number):
        held = [self.machines[node].held for node in self.state.members]
        holders, reached = healing.holders(held), self.step
        self.step = held[holders[0]] if holders else self.checkpoint
        assert not holders or self.step == max(step for step in held if step is not None)
        assert self.step > 0 or not reached, "started over"
        self.restored_in, rung = number, "in-process" if holders else "storage"
        facts = {"step": self.step, "rung": rung, "batch": self.batch}
        self.record(ev.StateRestored(generation=number, reason=rung, **facts))

    def fault(self, kind):
        linked = [n for n, m in self.machines.items() if m.linked and not m.frozen_at]
        if kind == "bad node" or not linked:
            self.next_is_bad = True
            return
        for node in linked if kind.endswith(" all") else [self.random.choice(linked)]:
            if kind in CLOUD_FAULTS + ELASTIC_FAULTS:
                self.fired.append(kind)
                self.warn(node, kind)
            elif kind in GPU_FAULTS:
                self.fired.append(kind)
                self.signal(node, "xid_79", "reboot", sure=kind == "gpu error")
            elif kind != "kill worker" or (node in self.state.members and self.working(node)):
                self.fired.append(kind)
                self.strike(node, kind)

    def signal(self, node, cause, action, *, sure=True, device="gpu0"):
        facts = {"cause": cause, "action": action, "sure": sure, "device": device, "evidence": ""}
        self.record(ev.SignalSeen(node=node, generation=self.state.generation.number, **facts))
        if verdict := blame.judge(self.state, self.journal[-1]):
            self.record(verdict)

    def warn(self, node, kind):
        verdict = {"failed status check": "reboot", "scheduled event": "replace"}.get(kind)
        finding, machine = survey.Finding(node, verdict or "release", kind), self.machines[node]
        if kind.startswith("notice"):
            machine.taken_at = min(machine.taken_at, self.now + NOTICE_SECONDS)
            finding = finding._replace(deadline=machine.taken_at)
        if kind == "no capacity":
            self.capacity_from = self.now + self.random.uniform(1, 30)
        elif kind == "scale":
            size = self.random.choice(scaling.sizes(self.spec))
            self.record(ev.ScaleRequested(nodes=size, reason=kind))
        elif event := survey.judge(self.state, finding, self.now):
            self.record(event)

    def strike(self, node, kind):
        machine, members = self.machines[node], self.state.members
        number = self.state.generation.number
        if kind != "freeze node" and node in members and self.working(node):
            self.upset_peers(node, number)
        machine.held, machine.generation = None, 0
        if kind == "freeze node":
            machine.frozen_at = self.now
        elif kind == "kill worker":
            killed = {"how": "signal", "error": "was killed", "rank": members.index(node)}
            self.post(node, ev.WorkerFailed(generation=number, node=node, **killed))
        else:
            machine.linked, machine.up = False, kind == "leave and return"
            machine.boots_at = self.now + self.random.choice(self.away)
            self.post(node, ev.NodeLost(node=node, how="link_dropped", reason="dropped its link"))

    def thaw(self, node):
        """For a node that has been lost meanwhile, which dials in again."""
        self.machines[node].linked = False

    def upset_peers(self, culprit, number):
        """Some survivors finish the step and some do not, and their errors race the news."""
        for rank, node in enumerate(self.state.members):
            if node != culprit and self.working(node) and self.random.random() < 0.6:
                machine = self.machines[node]
                if machine.held == self.step and 1 < self.step < self.total:
                    machine.held -= self.random.randint(0, 1)
                failed = {"node": node, "rank": rank, "how": "error", "error": VICTIM}
                if self.step < self.total:
                    self.post(node, ev.WorkerFailed(generation=number, **failed))
