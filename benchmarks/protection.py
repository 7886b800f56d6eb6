"""Scripts that keep their own loop, under Regrow and under torchrun with their own checkpoints.

It measures the downtime for a killed worker as `recovery.py` does, and a step with nothing failing
as `overhead.py` does.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import measuring
import overhead
import recovery
from systems import Case
from workload import WORKERS

SCRIPTS = {"loop": "regrow.protect", "trainer": "Trainer", "lightning": "Lightning"}
TORCHRUN_GOAL, STEPS_GOAL, CALM_GOAL = 5, 3, 1.03


def measure_downtime(name: str, scratch: Path, faults: int, torchrun_faults: int) -> bool:
    """Print a row of the table. True if the goals are met."""
    script = [f"protected_{name}.py"]
    own = recovery.measure(Case(SCRIPTS[name], script, spares=0), scratch, faults)
    noted = max(scratch.glob("job-*/set-ups"), key=os.path.getmtime).read_text().split()
    set_up = statistics.median(map(float, noted[WORKERS:]))
    other = recovery.measure(Case(SCRIPTS[name], script, "torchrun"), scratch, torchrun_faults)
    step, lead = statistics.median(own.steps), other.median / own.median
    in_steps = (own.median - set_up) / step
    verdicts = [_verdict(lead >= TORCHRUN_GOAL), _verdict(in_steps <= STEPS_GOAL)]
    redone = [max(one.redone for one in result.faults) for result in (own, other)]
    print(
        f"| {SCRIPTS[name]} | {step * 1000:.0f} ms | {own.median:.2f} s, {redone[0]} redone "
        f"| {other.median:.1f} s, {redone[1]} redone | {lead:.1f}x, {verdicts[0]} "
        f"| {set_up:.2f} s | {in_steps:.1f}, {verdicts[1]} |",
        flush=True,
    )
    return lead >= TORCHRUN_GOAL and in_steps <= STEPS_GOAL


def measure_calm(name: str, scratch: Path, rounds: int, turn: float) -> bool:
    """Print a row of the table. True if the goal is met."""
    script = [f"protected_{name}.py", "calm"]
    with overhead.started(scratch, name, {"plain": script, "regrow": script}) as jobs:
        overhead.take_turns(jobs, rounds, turn)
        plain, own = (overhead.figures_of(jobs[mode]) for mode in ("plain", "regrow"))
    ratio = own.step / plain.step
    print(
        f"| {SCRIPTS[name]} | {plain.step * 1000:.1f} ms | {own.step * 1000:.1f} ms "
        f"| {ratio:.3f}x, {_verdict(ratio <= CALM_GOAL)} |",
        flush=True,
    )
    return ratio <= CALM_GOAL


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--faults", type=int, default=8, help="under Regrow; 0 leaves them out")
    parser.add_argument("--torchrun-faults", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=16, help="of calm turns; 0 leaves them out")
    parser.add_argument("--turn", type=float, default=1.0, help="in seconds; several steps' worth")
    options, met = parser.parse_args(), []
    with measuring.scratch_home() as scratch:
        if options.faults:
            print("| Script | Step | Regrow | torchrun | Faster | Set-up | The rest, in steps |")
            for name in options.scripts:
                met.append(measure_downtime(name, scratch, options.faults, options.torchrun_faults))
        if options.rounds:
            print("\n| Script | torchrun | Regrow | Against torchrun |")
            for name in options.scripts:
                met.append(measure_calm(name, scratch, options.rounds, options.turn))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
