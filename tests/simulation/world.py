"""One seed's job and its faults. Each seed has its own job and its own choice of faults."""

import itertools
import random
from collections import Counter
from functools import cache

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.recovery import scaling
from regrow.infra.state.identity import LeaderRecord
from simulation.agent import LATENCY
from simulation.clock import TICK, Clock
from simulation.controller_process import ControllerProcess
from simulation.invariants import Invariants
from simulation.job_folder import Folder
from simulation.provider import Cloud

NODE_FAULTS = (
    *("kill worker", "kill node", "kill all", "freeze node", "drop link", "slow link"),
    *("notice", "notice to all", "failed status check", "scheduled event", "gpu error"),
)
PROVIDER_FAULTS = ("errors", "outage", "capacity", "bad batch")
REQUESTS = ("scale", "scale", "stop")
CONTROLLER_FAULTS = ("crash", "crash", "crash", "freeze")
_COMMON_FAULTS = ("kill worker", "kill node", "drop link", "slow link", "notice")
_ACTED_ON = (
    *(ev.GenerationStarted, ev.GenerationEnded, ev.ResizePlanned, ev.SaveRequested),
    *(ev.WorkersDismissed, ev.SpareWarming, ev.NodeRetired, ev.NodeLost, ev.SignalSeen),
)
_QUICK = {"scale_up_after": 1, "shrink_after": 1, "max_backoff": 4}
_JOBS = (
    {"nodes": 1},
    {"nodes": 2},
    {"nodes": 2, "spares": 1},
    {"nodes": 3, "spares": 1},
    {"nodes": 1, "elastic": {"max_nodes": 3, **_QUICK}},
    {"nodes": 2, "spares": 1, "elastic": {"min_nodes": 1, "max_nodes": 3, **_QUICK}},
    {"nodes": 2, "elastic": {"sizes": [2, 4], **_QUICK}},
)
_PROVIDERS = ({"kind": "local"}, {"kind": "slurm", "status_interval": 3})
_FAULTY_SECONDS, _CALM_SECONDS, _NOTICE_SECONDS = 20, 150, 15


@cache
def _spec(job, provider):
    return JobSpec(name="sim", command=["t.py"], provider=_PROVIDERS[provider], **_JOBS[job])


class World:
    boot_seconds, step_seconds = 2.0, 1.6  # at most
    checkpoint_every, audit_every, batch, sharded = 4, 7, (64, 1), False
    makes_steps = True  # if not, the job is expected to fail

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.spec = _spec(draw.randrange(len(_JOBS)), draw.randrange(len(_PROVIDERS)))
        self.total, self.load_seconds = draw.randint(5, 14), draw.choice([0.3, 1.5])
        self.shared_home, self.repeat_chance = draw.random() < 0.6, draw.choice([0, 0.2])
        others = NODE_FAULTS + PROVIDER_FAULTS + REQUESTS
        self._kinds = draw.sample(others, draw.randint(1, 5)) + draw.sample(CONTROLLER_FAULTS, 2)
        self._kinds += draw.sample(_COMMON_FAULTS, draw.randint(0, 2))
        self._faults_left = draw.randint(3, 12)

        self.clock, self.folder, self.numbers = Clock(draw), Folder(), itertools.count()
        self.cloud, self.invariants = Cloud(self), Invariants(self)
        self.controllers, self.listening, self.groups, self.placements = [], {}, {}, {}
        self.events, self.state = [], JobState()
        self.reached = self.committed = self.fence = self.verified = 0
        self.corrupted_from = None  # the first step with wrong numbers that has not been undone
        self.rollbacks = set()  # the steps that failed audits have gone back to
        self.fired, self.trace, self.harmed = Counter(), [], set()
        self._leader_record = None, None
        self._calm_from = self.clock.now + _FAULTY_SECONDS

    def run(self):
        """Faults for a while, and then none: from there on the job must finish."""
        for _ in range(self._faults_left // 2):
            self.clock.within(4 + self.total, self._fault)
        self._start_controller(None)
        try:
            while not self._is_over():
                assert self.clock.now < self._calm_from + _CALM_SECONDS, self._why_stuck()
                self.tick()
        finally:
            for process in self.controllers:
                process.free_threads()
        return self

    def tick(self, seconds=TICK):
        for agent in self.cloud.machines.values():
            agent.tick()
        self.clock.tick(seconds)
        self.invariants.on_tick()

    def _why_stuck(self):
        waits = [line for process in self.controllers if process.alive for line in process.stacks()]
        return "\n".join(["the job does not finish, and its threads are in:", *waits])

    def _is_over(self):
        return self._has_succeeded and not any(process.alive for process in self.controllers)

    @property
    def _has_succeeded(self):
        return self.state.ended and self.state.ended.outcome == "succeeded"

    @property
    def leader_record(self):
        if (content := self.folder.leader_record.content) is not self._leader_record[0]:
            self._leader_record = content, content and LeaderRecord.model_validate_json(content)
        return self._leader_record[1]

    def note(self, event):
        before, self.state = self.state, apply(self.state, event)
        self.events.append(event)
        self.trace.append((self.clock.now, event))
        self.invariants.on_event(before, event, self.state)
        if isinstance(event, ev.GenerationStarted):
            self.placements[event.generation] = self.state.members
        elif isinstance(event, ev.JobEnded):
            self.invariants.on_end(event)
        # Most of a job's time is calm, so half of the faults are kept for when it is not.
        if isinstance(event, ev.Decision) and self.random.random() < self._fault_chance():
            self.clock.within(self.random.choice([0, 0.1, 1]), self._fault)
        if isinstance(event, _ACTED_ON) and self.random.random() < 0.04 and self._take_a_fault():
            self._crash(self.controllers[-1], "after a decision", None)

    def _fault_chance(self):
        state = self.state
        busy = (
            state.incidents.current
            or state.elasticity.resize
            or state.closing
            or state.is_finishing
        )
        return 0.35 if busy or self._taking_over else 0.03

    @property
    def _taking_over(self):
        process = self.controllers[-1]
        return self.state.term and (
            not (process.job and self.state.url) or process.links.is_awaiting
        )

    def on_controller_exit(self, process):
        if process is self.controllers[-1]:
            self.invariants.on_exit()
            self.clock.within(1, self._start_controller, process)
        else:
            self.fired["superseded controller exits"] += 1

    def _start_controller(self, last):
        """Somebody runs the job again. A frozen controller's lock is lost only across machines."""
        if self._has_succeeded or (last and last is not self.controllers[-1]):
            return
        if (
            last
            and last.alive
            and not (last.frozen and self.leader_record and not self.state.ended)
        ):
            return
        self._log("a controller starts")
        self.controllers.append(ControllerProcess(self))

    def _log(self, what):
        self.trace.append((self.clock.now, what))

    def _situation(self):
        state = self.state
        situations = {
            "takeover": self._taking_over,
            "stop": state.closing,
            "recovery": state.incidents.current,
            "resize": state.elasticity.resize,
            "launch": state.nodes_with("requested", "joined"),
            "finish": state.is_finishing,
        }
        return next((name for name, holds in situations.items() if holds), "training")

    def _take_a_fault(self):
        self._faults_left -= 1
        return self._faults_left >= 0 and self.clock.now < self._calm_from

    def _fault(self):
        if not self._take_a_fault():
            return
        kind = self.random.choice(self._kinds)
        if kind in NODE_FAULTS:
            up = [one for one in self.cloud.machines.values() if not one.frozen]
            for agent in up if kind.endswith(" all") else self.random.sample(up, min(len(up), 1)):
                self._inject_node_fault(agent, kind)
        elif kind in CONTROLLER_FAULTS:
            self._schedule_fault(
                self.controllers[-1], self._crash if kind == "crash" else self._freeze
            )
        else:
            self._log(kind)
            self._inject_provider_fault_or_request(kind)

    def _schedule_fault(self, process, fault):
        def at_the_latest():
            if process.pending_fault is fault and process.alive and not process.frozen:
                process.pending_fault = None
                fault(process, "while it waits", None)

        process.pending_fault = fault
        self.clock.within(2, at_the_latest)

    def _crash(self, process, point, before_dying):
        self.fired.update([f"crash {point}", f"crash in a {self._situation()}"])
        self._log(f"the controller crashes {point}")
        if before_dying:
            before_dying()
        self.clock.within(self.random.choice([0.5, 6]), self._start_controller, process)
        process.kill()

    def _freeze(self, process, point, _):
        self.fired["frozen controller"] += 1
        self._log(f"the controller freezes {point}")
        if self.shared_home:
            self.clock.within(3, self._start_controller, process)
        self.clock.within(8, self._thaw, process)
        process.freeze()

    def _thaw(self, process):
        self._log("a controller wakes")
        process.thaw()

    def _inject_provider_fault_or_request(self, kind):
        cloud, draw = self.cloud, self.random
        if kind in ("errors", "outage"):
            errors = ["fails", "loses its answer"]
            cloud.errors = draw.choices(errors, k=draw.randint(1, 2) if kind == "errors" else 5)
        elif kind == "capacity":
            cloud.full_until = self.clock.now + draw.uniform(1, 10)
        elif kind == "bad batch":
            cloud.next_is_bad = True
        elif kind == "scale" and self.spec.elastic:
            request = ev.ScaleRequested(nodes=draw.choice(scaling.sizes(self.spec)), reason=kind)
            self.folder.scale_request.write_text(request.model_dump_json())
            self.fired[kind] += 1
        elif kind == "stop":
            request = ev.StopRequested(reason="asked to stop")
            self.folder.stop_request.write_text(request.model_dump_json())
            self.fired[kind] += 1

    def _inject_node_fault(self, agent, kind):
        node, clock = agent.node, self.clock
        lacks = {"kill worker": not agent.worker, "drop link": not agent.connection}
        if lacks.get(kind) or not agent.alive:
            return
        leader = self.controllers[-1]
        leaderless = not leader.alive or leader.frozen
        when = "with no controller" if leaderless else f"in a {self._situation()}"
        self.fired.update([kind, f"fault {when}"])
        self._log(f"{kind}: {node}")
        if kind in ("failed status check", "scheduled event"):
            self.cloud.warnings[node] = "replace" if kind == "scheduled event" else "reboot"
        elif kind.startswith("notice"):
            agent.send_preemption_notice(clock.now + _NOTICE_SECONDS)
            clock.at(clock.now + _NOTICE_SECONDS, self._inject_node_fault, agent, "kill node")
        elif kind == "slow link":
            agent.latency = 2.0
            clock.within(8, setattr, agent, "latency", LATENCY)
        else:
            self.harmed.add(node)
            self._break_node(agent, kind)

    def _break_node(self, agent, kind):
        if kind == "kill worker":
            agent.kill_worker()
        elif kind == "drop link":
            agent.connection.close()
        elif kind == "freeze node":
            agent.frozen = True
            self.clock.within(self.random.choice([5, 60]), agent.thaw)
        elif kind == "gpu error":
            facts = {"cause": "xid_79", "action": "reboot", "sure": True, "evidence": ""}
            agent.send(ev.SignalSeen(generation=agent.generation, **facts))
        else:
            self.cloud.end(agent.node)
