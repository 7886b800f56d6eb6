"""The simulator's world, with nodes that fail in silence. One ails at a time, until it is out."""

from regrow.core import disputes, hangs, partitions, stragglers
from regrow.core import events as ev
from regrow.core.vitals import Pace, Pulse, RankVitals
from simulator import World

AILMENTS = ("hangs", "slow", "isolated", "nan", "flips bits")
AUDIT_EVERY = 20
STEP_SECONDS = 0.07


class AilingWorld(World):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.ailment = self.patient = self.machine = None
        self.stuck_since = self.tainted_from = None
        self.verified, self.convicted = 0, []

    def fault(self, kind):
        if kind not in AILMENTS:
            super().fault(kind)
        elif (
            not (self.ailing or self.tainted_from or self.state.health.dispute)
            and self.state.is_calm
        ):
            self.fired.append(kind)
            self.ailment, self.patient = kind, self.random.choice(self.state.members)
            self.machine = self.machines[self.patient]

    @property
    def ailing(self):
        """A reboot cures it, and so does whatever else takes its link down."""
        return self.patient and self.machines[self.patient] is self.machine and self.machine.linked

    def ranks_with(self, ailment):
        is_it = self.ailing and self.ailment == ailment and self.patient in self.state.members
        return [self.state.members.index(self.patient)] if is_it else []

    def record(self, event):
        super().record(event)
        if isinstance(event, ev.NodeLost) and event.cause:
            assert event.node == self.patient, f"a healthy node was given up: {event}"
            self.convicted.append(self.ailment)
            self.machine.linked = False
            self.machine.up = False
        elif isinstance(event, ev.GenerationEnded):
            for rank in hangs.to_kill(self.state):
                self.machines[self.state.members[rank]].held = None
        elif isinstance(event, ev.GenerationStarted):
            self.stuck_since = None

    def restore(self, number):
        super().restore(number)
        if self.tainted_from and self.step < self.tainted_from:
            self.tainted_from = None

    def train(self):
        state = self.state
        whole = state.running and all(map(self.working, state.members))
        if whole and self.ranks_with("isolated"):
            self.dial()
        elif not whole or self.restored_in != state.generation.number or self.step >= self.total:
            super().train()
        elif ranks := self.ranks_with("hangs"):
            self.hang(ranks[0])
        elif self.passes_audit() and self.is_finite():
            if self.ranks_with("flips bits"):
                self.tainted_from = self.tainted_from or self.step + 1
            super().train()
            self.compare_paces()

    def pause(self):
        if not (self.ranks_with("hangs") or self.ranks_with("isolated")):
            super().pause()

    def stalled(self):
        self.stuck_since = self.stuck_since or self.now
        return self.now - self.stuck_since

    def hang(self, culprit):
        times = dict.fromkeys(["stalled", "unmoved", "idle"], self.stalled())
        place = f"somewhere in generation {self.state.generation.number}"
        reports = [
            Pulse(progress=0, looping=True, waiting=rank != culprit, place=place)
            for rank in range(self.state.world_size)
        ]
        ranks = [RankVitals(rank=rank, watchdog=one, **times) for rank, one in enumerate(reports)]
        if event := hangs.judge(self.state, self.spec, ranks, STEP_SECONDS):
            self.record(event)

    def dial(self):
        if self.stalled() < 2 * partitions.dial_seconds(self.spec):
            return
        self.stuck_since = None
        dialled = partitions.whom_to_dial(
            [n.id for n in self.state.nodes_with("joined", "admitted")]
        )
        up = {node for node in dialled if self.machines[node].linked}
        up -= {node for node in dialled if self.machines[node].frozen_at}
        reached = {
            node: [
                peer for peer in dialled[node] if peer in up and self.patient not in (node, peer)
            ]
            for node in dialled
            if node in up
        }
        for event in partitions.judge(self.state, self.spec, dialled, reached):
            self.record(event)

    def compare_paces(self):
        slow = self.ranks_with("slow")
        seconds = [0.02 * (3 if rank in slow else 1) for rank in range(self.state.world_size)]
        paces = {
            rank: Pace(batches=1, batch_seconds=one, other_seconds=0, best_seconds=one)
            for rank, one in enumerate(seconds)
        }
        if event := stragglers.judge(self.state, self.spec, paces, STEP_SECONDS):
            self.record(event)

    def is_finite(self):
        if ranks := self.ranks_with("nan"):
            assert self.step + 1 not in self.state.health.skipped_steps, "a node's NaN was waived"
            self.doubt(how="nonfinite", ranks=ranks)
        return not ranks

    def passes_audit(self):
        disputed = self.state.health.dispute and self.state.health.dispute.step == self.step + 1
        if not (disputed or (self.step + 1) % AUDIT_EVERY == 0):
            return True
        wrong = self.ranks_with("flips bits")
        found = disputes.dissent([{str(rank in wrong)} for rank in range(self.state.world_size)])
        if not found.ranks:
            self.verified = self.step
            return True
        self.checkpoint = max(self.verified, 1)
        for machine in self.machines.values():
            machine.held = None
        self.doubt(how="corruption", ranks=found.ranks, steady=found.steady)
        return False

    def doubt(self, **facts):
        number, first = self.state.generation.number, self.state.members[0]
        for node in self.state.members:
            self.machines[node].generation = 0
        where = {"generation": number, "node": first, "rank": 0, "step": self.step + 1}
        self.post(first, ev.WorkerFailed(**where, **facts, error="wrong numbers"))
