"""A simulated job that a test drives: it has only the faults that the test asks for."""

import math

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from simulation.agent import Agent
from simulation.clock import TICK
from simulation.stand_ins import simulated
from simulation.world import World


class Scenario(World):
    """Its clock starts at 0. It trains without end, and saves only its first step unasked."""

    def __init__(self, nodes, spares=0, seed=0, **job_file):
        super().__init__(seed)
        self.spec = JobSpec(name="sim", command=["t.py"], nodes=nodes, spares=spares, **job_file)
        self.clock.now, self.total, self.checkpoint_every = 0.0, math.inf, math.inf
        self.load_seconds, self.repeat_chance, self._faults_left = 0.3, 0, 0

    @property
    def now(self):
        return self.clock.now

    def events_of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def run_for(self, seconds):
        end = self.now + seconds
        with simulated():
            if not self.controllers:
                self._start_controller(None)
            while self.now < end:
                self.tick(min(TICK, end - self.now))
        return self

    def run_with_faults(self, kinds, count):
        """Run a job to its end through so many random faults, once it has begun to train."""
        self.checkpoint_every, self.total = 4, 45
        self.run_for(8)
        self._kinds, self._calm_from = kinds, self.now + 30
        self._faults_left = count
        for _ in range(count):
            self.clock.within(25, self._fault)
        return self.finish()

    def finish(self):
        self.total = self.total if self.total < math.inf else self.reached + 5
        deadline = self.now + 400
        while not self.state.ended:
            assert self.now < deadline, self._why_stuck()
            self.run_for(20)
        return self

    def _start_controller(self, last):
        if not last:
            super()._start_controller(last)

    def _crash(self, *_):
        """Its controller does not die."""

    def record(self, event):
        """Have the controller record an event, as it does for a command or its provider."""
        process = self.controllers[-1]
        process.spawn(process.job.record, event)
        return self.run_for(0.02)

    def inject(self, node, kind):
        """Cause one of `NODE_FAULTS`. A frozen node stays so until `thaw`."""
        if kind == "freeze node":
            self.cloud.machines[node].frozen = True
            self.harmed.add(node)
        else:
            self._inject_node_fault(self.cloud.machines[node], kind)
        return self

    def thaw(self, node):
        if agent := self.cloud.machines.get(node):
            self.clock.within(0, agent.thaw)
        return self

    def report(self, node, event):
        """Have a node's agent report an event."""
        self.harmed.add(node)
        self.cloud.machines[node].send(event)
        return self.run_for(0.2)

    def signal(self, node, cause, action, *, sure=True):
        facts = {"cause": cause, "action": action, "sure": sure, "device": "gpu0", "evidence": ""}
        return self.report(node, ev.SignalSeen(generation=self.state.generation.number, **facts))

    def leave_and_return(self, node, seconds):
        """The machine goes, and comes back under its name even if it has been released."""

        def come_back(endpoint):
            self.cloud.orphans.add(node)
            self.cloud.machines[node] = Agent(self, node, endpoint, healthy=True)

        self.clock.at(self.now + seconds, come_back, self.cloud.machines[node].endpoint)
        return self.inject(node, "kill node")
