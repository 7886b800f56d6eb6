"""Times one scheduling pass on a large cluster, and simulates one that inference leaves at night.

It fails if a goal is missed.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.feasibility import CLAIM_PRIORITY
from regrow.core.scheduler.scheduler import plan
from regrow.core.scheduler.snapshot import ClusterSnapshot, Tenant, apply_plan
from regrow.infra.cluster.claim_windows import is_open

GOAL_SECONDS, GOAL_SHARE = 0.1, 0.95
NODES, JOBS = 1024, 1000
GPUS_PER_NODE, DAY = 8, 86400
PASS_EVERY, SCALE_UP_AFTER, GRACE = 5, 60, 600

Job = tuple[int, int, Sequence[int], int]  # team, priority, sizes, nodes held


def _snapshot(quotas: Sequence[int], jobs: Sequence[Job]) -> ClusterSnapshot:
    teams = {f"team{n}": {"quota": quota, "weight": 1 + n % 3} for n, quota in enumerate(quotas)}
    cluster = ClusterSpec.model_validate({"name": "large", "nodes": NODES, "teams": teams})
    idle = [f"node{n}" for n in range(NODES)]
    tenants = [
        Tenant(f"job{n}", f"team{team}", rank, n, sizes, GRACE, tuple(idle.pop() for _ in range(k)))
        for n, (team, rank, sizes, k) in enumerate(jobs)
    ]
    assert len(tenants) == JOBS
    return ClusterSnapshot(cluster, JOBS, idle, tenants)


def shapes() -> Iterator[tuple[str, ClusterSnapshot]]:
    draw = random.Random(0)
    sizes = [[1], [2], [8], [64], range(1, 33), [2, 4, 8, 16], range(4, 257, 4)]
    mixed = [(draw.randrange(16), draw.randrange(10), draw.choice(sizes), 0) for _ in range(JOBS)]
    yield "Empty cluster, mixed jobs of 16 teams", _snapshot([64] * 16, mixed)
    cold = _snapshot([64] * 16, mixed)
    yield "The same, full, with the rest waiting", apply_plan(cold, plan(cold))
    elastic = [(n % 256, 0, range(1, NODES + 1), 0) for n in range(JOBS)]
    yield "1,000 elastic jobs of 256 teams", _snapshot([4] * 256, elastic)
    running: list[Job] = [(0, n % 10, [2], 2) for n in range(500)]
    yield "500 owners evict 500 borrowers", _snapshot([0, NODES], running + [(1, 0, [2], 0)] * 500)
    urgent: list[Job] = [(0, 10 + n, [2], 0) for n in range(500)]
    yield "500 urgent jobs evict 500 teammates", _snapshot([512, 512], running + urgent)
    large: list[Job] = [(1 + n % 255, 5, [NODES - n], 0) for n in range(500)]
    yield "500 large jobs can evict too few", _snapshot([4] * 256, running + large)
    small: list[Job] = [(n % 16, 0, [1], 0) for n in range(JOBS - 1)]
    whole: Job = (0, 9, range(8, NODES + 1), NODES)
    yield "One elastic job shrinks for 999", _snapshot([64] * 16, [whole, *small])


def time_passes(trials: int) -> bool:
    print("| Shape | Moves | CPU, median | CPU, slowest | Goal |\n" + "| --- " * 5 + "|")
    met = True
    for name, snapshot in shapes():
        seconds = []
        for _ in range(trials):
            began = time.process_time()
            moves = plan(snapshot).moves
            seconds.append(time.process_time() - began)
        median = statistics.median(seconds)
        met &= median < GOAL_SECONDS
        print(
            f"| {name} | {len(moves)} | {median * 1000:.0f} ms | {max(seconds) * 1000:.0f} ms | "
            f"under {GOAL_SECONDS * 1000:.0f} ms: {'met' if median < GOAL_SECONDS else 'MISSED'} |"
        )
    return met


@dataclass(frozen=True)
class Delays:
    """Assumed, not measured. Each is drawn evenly between two numbers of seconds."""

    clean: tuple[int, int] = (30, 90)  # a node is cleaned and checked between tenants
    join: tuple[int, int] = (60, 180)  # a newcomer loads the script while the job trains
    resize: tuple[int, int] = (10, 30)  # no node of the job trains
    hand_over: tuple[int, int] = (10, 60)  # nor while it ends a step and gives nodes back


# An unprotected script saves, exits, starts again and loads at each resize.
RESTARTING = Delays(resize=(240, 480), hand_over=(GRACE, GRACE))
NIGHTLY = {
    "name": "nightly",
    "nodes": 32,
    "teams": {"research": {"quota": 20}, "serving": {"quota": 12}},
    "claims": [
        {"name": "inference", "team": "serving", "nodes": 12, "start": "08:00", "end": "20:00"}
    ],
}


class Nightly:
    """The real scheduler and schedule. Nodes and the job only take time, and nothing fails."""

    def __init__(self, sizes: Sequence[int], delays: Delays, seed: int) -> None:
        cluster = ClusterSpec.model_validate(NIGHTLY)
        ids = tuple(f"node{n}" for n in range(cluster.nodes))
        self.job = Tenant("pretrain", "research", 0, 0, sizes, GRACE, ids[:20])
        self.spec = cluster.claims[0]
        self.wanted = Tenant("inference", "serving", CLAIM_PRIORITY, 0, [12], GRACE, claim=True)
        self.claim: Tenant | None = replace(self.wanted, nodes=ids[20:])
        self.state = ClusterSnapshot(cluster, 0, [], [])
        self.delays, self.draw = delays, random.Random(seed).uniform
        self.now, self.training, self.stalled_until = DAY // 2, 20, 0.0
        self.warm_at = dict.fromkeys(self.job.nodes, 0.0)
        self.clean_at: dict[str, float] = {}
        self.later: list[tuple[float, Callable[[], None]]] = []
        self.seconds: Counter[str] = Counter()

    def run(self, days: int) -> dict[str, float]:
        """GPU-hours a day, and the seconds that inference waits each morning."""
        while self.now < DAY // 2 + days * DAY:
            self._follow_schedule()
            self._advance()
            busy = self._schedule() or self.clean_at or self.later or self.now < self.stalled_until
            busy = busy or self.training != len(self.job.nodes)
            self._count(PASS_EVERY if busy else 600 - self.now % 600)
        hours = {key: value * GPUS_PER_NODE / 3600 / days for key, value in self.seconds.items()}
        return hours | {"wait": self.seconds["wait"] / days}

    def _follow_schedule(self) -> None:
        if is_open(self.spec, self.now):
            self.claim = self.claim or self.wanted
        elif self.claim:
            self._release(self.claim.nodes)
            self.claim = None

    def _release(self, nodes: Sequence[str]) -> None:
        self.clean_at |= {node: self.now + self.draw(*self.delays.clean) for node in nodes}

    def _advance(self) -> None:
        while self.later and self.later[0][0] <= self.now:
            self.later.pop(0)[1]()
        ready = max(self.warm_at[node] for node in self.job.nodes) + SCALE_UP_AFTER
        if self.training < len(self.job.nodes) and ready <= self.now and not self.job.leaving:
            self._resize()

    def _resize(self) -> None:
        self.training = len(self.job.nodes)
        self.stalled_until = self.now + self.draw(*self.delays.resize)

    def _hand_over(self) -> None:
        self._release([node for node in self.job.nodes if node in self.job.leaving])
        kept = tuple(node for node in self.job.nodes if node not in self.job.leaving)
        self.job = replace(self.job, nodes=kept, leaving=frozenset())
        self._resize()

    def _schedule(self) -> bool:
        clean = [node for node, at in self.clean_at.items() if at <= self.now]
        self.clean_at = {node: at for node, at in self.clean_at.items() if at > self.now}
        snapshot = replace(
            self.state,
            now=self.now,
            idle=[*self.state.idle, *clean],
            returning=list(self.clean_at),
            tenants=[self.job, self.claim] if self.claim else [self.job],
        )
        decided = plan(snapshot)
        assert not decided.suspensions
        self.state = apply_plan(snapshot, decided)
        had = self.job.nodes
        self.job, self.claim = (*self.state.tenants, None)[:2]
        for node in self.job.nodes[len(had) :]:
            self.warm_at[node] = self.now + self.draw(*self.delays.join)
        if decided.revocations:
            self.stalled_until = self.now + self.draw(*self.delays.hand_over)
            self.later.append((self.stalled_until, self._hand_over))
        return bool(decided.moves)

    def _count(self, seconds: int) -> None:
        training = self.training if self.now >= self.stalled_until else 0
        serving = len(self.claim.nodes) if self.claim else 0
        self.seconds["idle"] += (32 - training - serving) * seconds
        self.seconds["freed"] += 0 if self.claim else 12 * seconds
        self.seconds["wait"] += seconds if self.claim and not serving else 0
        self.now += seconds


def nights(sizes: Sequence[int], delays: Delays, days: int, seed: int) -> dict[str, float]:
    """Every idle hour counts against the share, also those of a stall or of the morning."""
    found = Nightly(sizes, delays, seed).run(days)
    return found | {"share": 1 - found["idle"] / found["freed"]}


def simulate(days: int, seed: int) -> bool:
    print(f"\n256 GPUs, of which inference frees 96 from 20:00 to 08:00; {days} simulated days\n")
    print("| Job | Idle GPU-hours a day | Freed hours used | Inference waits |")
    print("| --- " * 4 + "|")
    cases = {
        "Fixed, 160 GPUs": nights([20], Delays(), days, seed),
        "Elastic, 160 to 256": nights(range(20, 33), Delays(), days, seed),
        "Elastic, restarted for each resize": nights(range(20, 33), RESTARTING, days, seed),
    }
    for name, found in cases.items():
        print(f"| {name} | {found['idle']:,.1f} | {found['share']:.1%} | {found['wait']:.0f} s |")
    met = cases["Elastic, 160 to 256"]["share"] > GOAL_SHARE
    print(f"\nThe elastic job's goal is over {GOAL_SHARE:.0%}: {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=9, help="passes for each shape")
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.trials, args.days) < 1:
        parser.error("--trials and --days must be at least 1")
    print(f"\n{os.cpu_count()} cores, a load of {os.getloadavg()[0]:.1f}, {args.trials} trials\n")
    return 0 if all([time_passes(args.trials), simulate(args.days, args.seed)]) else 1


if __name__ == "__main__":
    sys.exit(main())
