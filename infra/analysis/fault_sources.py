"""Seeded fault generators for the planner's simulation."""

import math
from collections import defaultdict
from dataclasses import dataclass
from random import Random

from regrow.core.planner.history import Trace
from regrow.core.planner.simulation import SimulatedFault


@dataclass(frozen=True)
class PoissonFaults:
    """Independent node faults at a constant rate."""

    rate: float  # for each node-hour
    state_loss: float  # the share of faults that lose the state
    seed: int

    def expected(self, nodes: int, seconds: float) -> float:
        return self.rate * nodes * seconds / 3600

    def faults(self, nodes: int, spares: int, seconds: float, run: int) -> list[SimulatedFault]:
        faults = []
        for slots in [range(nodes), *(range(one, one + 1) for one in range(nodes, nodes + spares))]:
            rng, time = Random(f"{self.seed} {run} {slots[0]}"), 0.0
            while (time := time + rng.expovariate(self.expected(len(slots), 1))) < seconds:
                faults.append(
                    SimulatedFault(
                        time, rng.choice(slots), 0.0, True, rng.random() < self.state_loss
                    )
                )
        return sorted(faults)


@dataclass(frozen=True)
class ReplayedFaults:
    """The faults of a trace. Each run gets other servers, and all but the first another start.

    A longer or larger job gets the trace again, at another start, so bursts stay bursts. Spares
    keep the job's start, or they would be safe from its bursts.
    """

    trace: Trace
    state_loss: float | None  # None for the trace's own
    seed: int

    def expected(self, nodes: int, seconds: float) -> float:
        return self.trace.rate * nodes * seconds / 3600

    def faults(self, nodes: int, spares: int, seconds: float, run: int) -> list[SimulatedFault]:
        trace, faults, shift = self.trace, [], 0.0
        of_server = defaultdict(list)
        for fault in trace.faults:
            of_server[fault.slot].append(fault)
        for first in range(0, nodes + spares, trace.servers):
            rng = Random(f"{self.seed} {run} {first}")
            if first < nodes and (run or first):
                shift = rng.uniform(0, trace.seconds)
            servers = rng.sample(range(trace.servers), trace.servers)
            for slot, server in zip(range(first, nodes + spares), servers, strict=False):
                for lap in range(math.ceil((seconds + shift) / trace.seconds)):
                    start = lap * trace.seconds - shift
                    faults += [self._moved(one, slot, start, rng) for one in of_server[server]]
        return sorted(one for one in faults if one.time < seconds and one.away >= 0)

    def _moved(self, fault: SimulatedFault, slot: int, by: float, rng: Random) -> SimulatedFault:
        """Shift a fault in time. One that would be over before the run gets a negative `away`."""
        time = fault.time + by
        lost = fault.loses_state if self.state_loss is None else rng.random() < self.state_loss
        return SimulatedFault(
            max(time, 0.0), slot, fault.away + min(time, 0.0), fault.kills_node, lost
        )
