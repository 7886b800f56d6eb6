"""A world in which one node also fails silently: it hangs, lags, is cut off or miscalculates."""

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.vitals import RankVitals, StepTiming, WatchdogReport
from simulation.clock import TICK
from simulation.world import World

# Each is also the cause for which its node is evicted.
DEFECTS = ("hang", "straggler", "partition", "nonfinite", "corruption")
_BATCH_SECONDS = 0.2


class SilentFaultWorld(World):
    """A defect lasts until its machine is rebooted or replaced."""

    def __init__(self, seed, defect, nodes, spares, *, other_faults):
        super().__init__(seed)
        self.spec = JobSpec(name="sim", command=["t.py"], nodes=nodes, spares=spares)
        self.total, self.defective, self.evicted = 30, None, []
        self._defect = defect
        if not other_faults:
            self._faults_left = 0
        self.clock.at(self.clock.now + self.random.uniform(8, 12), self._inject)
        self._send_vitals()

    def _inject(self):
        members = [one for name, one in self.cloud.machines.items() if name in self.state.members]
        if members:
            agent = self.random.choice(members)
            agent.defect, self.defective = self._defect, agent.node
            self.harmed.add(agent.node)
            self.trace.append((self.clock.now, f"{self._defect}: {agent.node}"))

    def _send_vitals(self):
        self.clock.at(self.clock.now + TICK, self._send_vitals)
        for agent in self.cloud.machines.values():
            if not agent.frozen and agent.worker and (group := agent.worker.group):
                ranks = [self._vitals_of(agent, group)]
                agent.send(msg.Vitals(generation=group.number, ranks=ranks))

    def _vitals_of(self, agent, group):
        seconds = _BATCH_SECONDS * (3 if agent.defect == "straggler" else 1)
        report = WatchdogReport(
            progress=0,
            looping=True,
            waiting=agent.defect != "hang",
            place=f"somewhere in generation {group.number}",
            pace=StepTiming(
                batches=1, batch_seconds=seconds, other_seconds=0, best_seconds=seconds
            ),
        )
        stalled = self.clock.now - group.stepped_at
        rank = agent.worker.joined.node_rank
        return RankVitals(
            rank=rank, watchdog=report, stalled=stalled, unmoved=stalled, idle=stalled
        )

    def note(self, event):
        super().note(event)
        if isinstance(event, ev.NodeLost) and event.cause in DEFECTS:
            assert event.node == self.defective, f"a healthy node was evicted: {event!r}"
            self.evicted.append(event.cause)
        elif isinstance(event, ev.Diagnosed):
            assert event.waived_step is None, "a node's wrong numbers were taken for the job's"
