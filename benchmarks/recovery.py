"""Downtime after a fault, for Regrow and for its peers, measured from outside in one run.

Downtime runs from the signal until all four ranks have completed a step that none had before.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import measuring
import numpy
import psutil
import systems
from measuring import Line, Record, Stalled, running
from systems import FAULTS, PEERS, Case, command_for
from workload import CHECKPOINT_EVERY, WORKERS

SYSTEMS = {
    "regrow": Case("Regrow API", ["with_api.py"]),
    "nvrx": Case("nvidia-resiliency-ext", ["with_nvrx.py"], "nvrx"),
    "torchft": Case("torchft", ["with_torchft.py"], "torchft"),
    "torchrun": Case("torchrun", ["unmodified.py"], "torchrun"),
    "ddp": Case("Regrow API with DDP", ["with_api.py", "--ddp"]),
    "unmodified": Case("Regrow, unmodified", ["unmodified.py"]),
    "nvrx+": Case("nvidia-resiliency-ext with gc.freeze", ["with_nvrx.py"], "nvrx", helped=True),
    "torchft+": Case("torchft with a warm spare", ["with_torchft.py"], "torchft", helped=True),
}
ONLY_FAULTS = {"ddp": ["node"], "unmodified": ["worker", "node"]}
ONLY_FAULTS |= {name: ["worker"] for name in ("torchrun", "nvrx+", "torchft+")}
# How many times faster than torchrun after a kill, and than the best peer for a killed worker.
TORCHRUN_GOALS, PEER_GOAL = {"regrow": 20, "ddp": 20, "unmodified": 5}, 5
CALM_STEPS = 20
SPARE_STEPS = 80  # for a new process to load torch
PATIENCE_SECONDS = 60
# It cannot add a spare to a running job, and each idle one slows its restart.
MOST_NVRX_SPARES = 2


class Fault(NamedTuple):
    began: float
    downtime: float
    redone: int  # completed steps that were done again


def one_fault(case: Case, record: Record, rank: int, calm: int = CALM_STEPS) -> Fault:
    def reached(step: int) -> Line | None:
        own = (x for x in record.lines[-40:] if x.step >= step and x.rank == rank)
        return next(own, None)

    # Halfway between two checkpoints, which is the mean loss for whoever depends on them.
    target = (record.highest() + calm) // CHECKPOINT_EVERY * CHECKPOINT_EVERY
    target += CHECKPOINT_EVERY // 2
    victim = record.wait(lambda: reached(target - 1))
    groups = _groups_on_node(victim.pid)  # ahead, so that every kind comes as a step begins
    record.wait(lambda: reached(target))
    began = time.monotonic()
    if case.fault == "worker":
        os.kill(victim.pid, signal.SIGKILL)
    for group in groups if case.fault != "worker" else ():
        os.killpg(group, signal.SIGSTOP if case.fault == "frozen" else signal.SIGKILL)
    first = len(record.lines)

    def healed() -> list[Line] | None:
        newcomer = [x for x in record.lines[first:] if x.rank == rank and x.pid != victim.pid]
        if not newcomer:
            return None
        before = max(x.step for x in record.lines if x.time < began)
        step = max(before + 1, newcomer[0].step)
        lines = {x.rank: x for x in record.lines[first:] if x.step == step}
        whole = len(lines) == case.workers and lines[rank].pid != victim.pid
        return [newcomer[0], *lines.values()] if whole else None

    resumed, *ranks = record.wait(healed)
    return Fault(began, max(x.time for x in ranks) - began, ranks[0].step - resumed.step)


def _groups_on_node(worker: int) -> set[int]:
    """A monitor that has left the worker's process group is still on its node."""
    groups = {leader := os.getpgid(worker)}
    for process in psutil.Process(leader).children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(process.pid))
    return groups


@contextlib.contextmanager
def job(case: Case, scratch: Path) -> Iterator[tuple[Record, Path]]:
    """If it stalls or fails, that is told, and the caller goes on."""
    (folder := scratch / f"job-{len(list(scratch.iterdir()))}").mkdir()
    try:
        with running(command_for(case, folder), folder) as record:
            record.patience = PATIENCE_SECONDS
            yield record, folder
    except (Stalled, ProcessLookupError, psutil.NoSuchProcess) as error:
        tail = (folder / "log").read_text(errors="replace").splitlines()[-15:]
        print(f"FAILED: {case.label}: {error} Its log ends:", *tail, sep="\n  ", flush=True)


@dataclass
class Result:
    case: Case
    steps: list[float] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    failed_jobs: int = 0

    @property
    def median(self) -> float:
        return statistics.median(fault.downtime for fault in self.faults)


def measure(case: Case, scratch: Path, count: int) -> Result:
    result = Result(case)
    calm = SPARE_STEPS if case.system == "torchft" and case.helped else CALM_STEPS
    while len(result.faults) < count and result.failed_jobs < 2:
        turns = range(len(result.faults), count)
        if case.system == "nvrx":
            turns = turns[: case.spares]
        with job(case, scratch) as (record, _):
            for turn in turns:
                result.faults.append(fault := one_fault(case, record, turn % WORKERS, calm))
                print(f"{fault.downtime:.2f} s", end=" ", flush=True)
        result.steps += record.step_times()
        result.failed_jobs += len(result.faults) < turns.stop
    print()
    return result


def report(results: dict[tuple[str, str], Result]) -> bool:
    """True if every goal is met."""
    print(
        "| Case | Faults | Step | Median | P90 | In steps | Steps redone "
        "| Faster than the best peer | Faster than torchrun | Goals |"
    )
    print("| --- " * 10 + "|")
    all_met, torchrun = True, results.get(("torchrun", "worker"))
    for (name, fault), result in results.items():
        times, step = [one.downtime for one in result.faults], statistics.median(result.steps)
        p90 = numpy.percentile(times, 90)
        peers = [results[peer, fault].median for peer in PEERS if (peer, fault) in results]
        ratios, goals = ["", ""], {}
        if peers and result.case.system == "regrow":
            ratios[0] = f"{(lead := min(peers) / result.median):.1f}x"
            goals |= {PEER_GOAL: lead} if (name, fault) == ("regrow", "worker") else {}
        if torchrun and fault != "frozen":
            ratios[1] = f"{(lead := torchrun.median / result.median):.1f}x"
            goals |= {TORCHRUN_GOALS[name]: lead} if name in TORCHRUN_GOALS else {}
        all_met &= all(lead >= goal for goal, lead in goals.items())
        verdicts = [f"{goal}x {'met' if x >= goal else 'MISSED'}" for goal, x in goals.items()]
        failures = f" (failed jobs: {result.failed_jobs})" * bool(result.failed_jobs)
        print(
            f"| {result.case.label} | {len(times)}{failures} | {step * 1000:.0f} ms "
            f"| {result.median:.2f} s | {p90:.2f} s | {result.median / step:.1f} "
            f"| {statistics.median(one.redone for one in result.faults):g} "
            f"| {' | '.join(ratios)} | {', '.join(verdicts)} |"
        )
    return all_met


def introduce(case: Case) -> bool:
    """False if it cannot run here."""
    if reason := systems.why_unavailable(case):
        print(f"Left out: {case.label}. {reason}", flush=True)
        return False
    chosen = ", ".join(f"{name}={value:g}" for name, value in systems.settings(case).items())
    print(f"{case.label} ({chosen})", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--faults", type=int, default=10, help="of each kind, for each system")
    options, results, whole = parser.parse_args(), {}, True
    with measuring.calibrated_scratch() as scratch:
        print(measuring.setting(), flush=True)
        # By kind, so that figures which are compared are close in time on a machine that drifts.
        for fault in options.kinds:
            for name in (one for one in options.systems if fault in ONLY_FAULTS.get(one, FAULTS)):
                case = SYSTEMS[name]
                case = replace(case, label=f"{case.label}, {FAULTS[fault]}", fault=fault)
                if case.system == "nvrx":
                    case = replace(case, spares=min(options.faults, MOST_NVRX_SPARES))
                if introduce(case):
                    result = measure(case, scratch, options.faults)
                    results |= {(name, fault): result} if result.faults else {}
                    whole &= case.system != "regrow" or not result.failed_jobs
    print(f"\n{measuring.setting()}\n")
    return 0 if report(results) and whole else 1


if __name__ == "__main__":
    sys.exit(main())
