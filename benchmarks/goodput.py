"""Goodput with one node lost every 30 s, for Regrow and its peers, each against its own calm rate.

A shared machine drifts by more than Regrow loses. So the calm rate is not another run's, but that
of the same job before each loss and after it.
"""

import argparse
import itertools
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import measuring
import numpy
from measuring import Record
from recovery import SYSTEMS, Fault, introduce, job, one_fault
from systems import PEERS, Case
from workload import CHECKPOINT_EVERY, WORKERS

from regrow.core.job import events as ev
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder

PERIOD_SECONDS = 30.0
CALM_SECONDS = 15.0  # the end of each period
GOAL = 0.95


class Period(NamedTuple):
    """From one loss to the next. All are seconds."""

    length: float
    calm_step: float
    downtime: float  # less the new step that ends it
    refill: float  # from then until the next spare has loaded the script
    lost_in_refill: float
    lost: float


class Progress:
    """When each step was first completed by every rank."""

    def __init__(self, record: Record) -> None:
        ended: dict[int, dict[int, float]] = {}
        for line in record.lines:
            ended.setdefault(line.step, {}).setdefault(line.rank, line.time)
        self._steps = sorted(step for step in ended if len(ended[step]) == WORKERS)
        self._times = [max(ended[step].values()) for step in self._steps]

    def steps(self, began: float, ended: float) -> float:
        before, after = numpy.interp([began, ended], self._times, self._steps)
        return float(after - before)

    def last_before(self, moment: float) -> float:
        return max(one for one in self._times if one <= moment)


def periods(record: Record, faults: list[Fault], ended: float, loaded: list[float]) -> list[Period]:
    progress, found = Progress(record), []
    # A signal comes within a step, which is the period's first.
    bounds = [progress.last_before(moment) for moment in [*(one.began for one in faults), ended]]
    for fault, (first, last) in zip(faults, itertools.pairwise(bounds), strict=True):
        calm = sum(progress.steps(end - CALM_SECONDS, end) for end in (first, last))
        step = 2 * CALM_SECONDS / calm
        healed = fault.began + fault.downtime
        refilled = min((moment for moment in loaded if healed < moment < last), default=healed)
        lost = [
            until - since - step * progress.steps(since, until)
            for since, until in [(first, healed), (healed, refilled), (first, last)]
        ]
        found.append(Period(last - first, step, lost[0], refilled - healed, *lost[1:]))
    return found


def measure(case: Case, scratch: Path, losses: int) -> list[Period]:
    def train_until(moment: float) -> None:
        record.wait(lambda: record.lines[-1].time > moment)

    with job(case, scratch) as (record, folder):
        record.wait(lambda: record.highest() > measuring.CALM_STEPS)
        due, faults = time.monotonic() + CALM_SECONDS, []
        for turn in range(losses):
            train_until(due)
            faults.append(one_fault(case, record, turn % WORKERS, CHECKPOINT_EVERY))
            print(f"{faults[-1].downtime:.2f} s", end=" ", flush=True)
            due += PERIOD_SECONDS
        train_until(ended := faults[0].began + losses * PERIOD_SECONDS)
        print()
        loaded = _scripts_loaded(folder.name) if case.system == "regrow" else []
        return periods(record, faults, ended, loaded)
    return []


def _scripts_loaded(name: str) -> list[float]:
    events, offset = (
        journal.JournalReader(JobFolder(name).journal).read(),
        time.time() - time.monotonic(),
    )
    return [event.time - offset for event in events if isinstance(event, ev.ScriptLoaded)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["regrow", *PEERS]
    parser.add_argument("--systems", nargs="+", choices=names, default=names)
    parser.add_argument("--losses", type=int, default=4, help="for each system")
    options, rows, met = parser.parse_args(), [], True
    with measuring.calibrated_scratch() as scratch:
        for name in options.systems:
            spares = options.losses if name == "nvrx" else 1  # it cannot refill them
            case = replace(SYSTEMS[name], fault="node", spares=spares)
            if not (introduce(case) and (found := measure(case, scratch, options.losses))):
                met &= name != "regrow"
                continue
            mean = Period(*map(statistics.mean, zip(*found, strict=True)))
            goodput, refill, goal = 1 - mean.lost / mean.length, "", ""
            if name == "regrow":
                met = goodput >= GOAL
                refill = f"{mean.lost_in_refill:.2f} s of {mean.refill:.2f} s"
                goal = f"{GOAL:.0%}, {'met' if met else 'MISSED'}"
            each = [1 - one.lost / one.length for one in found]
            rows.append(
                f"| {case.label} | {mean.calm_step * 1000:.0f} ms | {goodput:.1%} "
                f"| {min(each):.1%} to {max(each):.1%} | {mean.downtime:.2f} s | {refill} "
                f"| {mean.lost - mean.downtime - mean.lost_in_refill:.2f} s | {goal} |"
            )
            print(rows[-1], flush=True)
    print(f"\n{measuring.setting()}, means of {options.losses} losses\n")
    print(
        "| System | Calm step | Goodput | Range | Lost to downtime | Lost while a spare warms "
        "| Lost later | Goal |"
    )
    print("| --- " * 8 + "|", *rows, sep="\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
