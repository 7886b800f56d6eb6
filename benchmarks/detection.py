"""From each silent fault to the next new step, with default settings, and what audits cost."""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import measuring
from measuring import CALM_STEPS, HERE, REGROW, Record, regrow_run, running
from workload import WORKERS

from regrow.infra.jobs import drills
from regrow.infra.jobs.status import read_status
from regrow.infra.state.home import JobFolder

sys.path += [str(HERE.parent / "tests" / one) for one in ("support", "support/scripts")]
import fake_nccl
import namespaces

AUDITS = 6
Strike = Callable[[str], None]


@dataclass(frozen=True)
class Case:
    label: str
    drill: str = ""
    cut: str = ""
    over_fake_nccl: Literal["", "hung GPU", "dead link"] = ""
    goal: float | None = None  # seconds
    script: tuple[str, ...] = ("with_api.py",)


CASES = [
    Case("Frozen node", drill="freeze-node", goal=5),
    Case("Node cut off from everything", cut="all", goal=5),
    Case("Node cut off from its peers", cut="peers", goal=5),
    Case("Hung rank", drill="hang", goal=15),
    Case("Hung rank, with DDP", drill="hang", goal=15, script=("with_api.py", "--ddp")),
    Case("Hung rank, unmodified script", goal=15, script=("unmodified.py",)),
    Case("Hung GPU, over the fake NCCL", over_fake_nccl="hung GPU", goal=30),
    Case("Dead link, over the fake NCCL", over_fake_nccl="dead link", goal=30),
    Case("Slow node", drill="slow-node", goal=30),
    Case("Slow node, with DDP", drill="slow-node", goal=30, script=("with_api.py", "--ddp")),
    Case("NaN on one node", drill="nan"),
    Case("Flipped bits on one node", drill="flip-bits"),
]


@contextlib.contextmanager
def staged(case: Case, folder: Path) -> Iterator[tuple[Record, Strike]]:
    env = fake_nccl.environment(folder / "nccl") if case.over_fake_nccl else {}
    command = regrow_run(folder, list(case.script), spares=1, env=env)
    if not case.cut:
        with running(command, folder) as record:
            yield record, lambda node: _drill(folder, case, node)
        return
    # This job starts a Prefect server of its own, where no other can reach it.
    subprocess.run([*REGROW, "down"], stdout=subprocess.DEVNULL, check=False)
    with namespaces.Network() as network:
        with running([*network.program(), *command[len(REGROW) :]], folder) as record:
            yield record, lambda node: network.cut(node, case.cut)
        subprocess.run([*network.program(), "down"], stdout=subprocess.DEVNULL, check=False)


def _drill(folder: Path, case: Case, node_id: str) -> None:
    job = JobFolder(folder.name)
    [node] = [one for one in read_status(job).nodes if one.id == node_id]
    if case.drill:
        drills.inject(job, case.drill, node_id)
    elif case.over_fake_nccl == "dead link":
        fake_nccl.cut_link(folder / "nccl", node.pid)
    else:
        # The drill needs `step.backward`, so an unmodified script hangs in a hook of its own.
        hang = fake_nccl.HANG_GPU if case.over_fake_nccl else signal.SIGUSR2
        os.kill(node.worker_pids[0], hang)


def one_fault(name: str, record: Record, strike: Strike, rank: int) -> float:
    """Until that rank is on another node, and all ranks have made a step that none had before."""
    calm = record.highest() + CALM_STEPS
    record.wait(lambda: record.highest() > calm and _role_is_filled(name, "spare"))
    [node] = [one for one in read_status(JobFolder(name)).nodes if rank in one.ranks]
    first, began = len(record.lines), time.monotonic()
    strike(node.id)

    def healed() -> float | None:
        lines = record.lines[first:]
        newcomer = next(
            (x for x in lines if x.rank == rank and x.pid not in node.worker_pids), None
        )
        if not newcomer:
            return None
        old = max(x.step for x in record.lines if x.pid in node.worker_pids)
        step = max(old + 1, newcomer.step)
        ended = {x.rank: x.time for x in lines if x.step == step}
        return max(ended.values()) if len(ended) == WORKERS else None

    return record.wait(healed) - began


def _role_is_filled(name: str, role: str) -> bool:
    time.sleep(0.2)
    return any(node.role == role for node in read_status(JobFolder(name)).nodes)


def audit_share(folder: Path) -> float:
    """The time that audited steps took beyond the usual, as a share of all since the first."""
    folder.mkdir()
    (notes := folder / "audits").touch()
    with running(regrow_run(folder, ["with_api.py"]), folder) as record:
        record.wait(lambda: len(notes.read_text().split()) > AUDITS)
        audited = list(map(int, notes.read_text().split()))
        record.wait(lambda: record.highest() > audited[-1] + 1)
    own = [line for line in record.lines if line.rank == 0]
    took = {b.step: b.time - a.time for a, b in itertools.pairwise(own)}
    window = [took[step] for step in range(audited[0] + 1, audited[-1] + 1)]
    return sum(took[step] - statistics.median(window) for step in audited[1:]) / sum(window)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=3, help="of each kind")
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    options, rows, all_met = parser.parse_args(), [], True
    with measuring.calibrated_scratch() as scratch:
        for number, case in enumerate(one for one in CASES if options.only in one.label):
            if case.cut and (reason := namespaces.why_unavailable()):
                print(f"Left out: {case.label}, which {reason}", file=sys.stderr)
                continue
            print(f"Measuring: {case.label}", file=sys.stderr)
            (folder := scratch / f"case-{number}").mkdir()
            with staged(case, folder) as (record, strike):
                record.wait(lambda: record.highest() > 2 * CALM_STEPS)
                step = statistics.median(record.step_times())
                ranks = [turn % WORKERS for turn in range(options.faults)]
                times = [one_fault(folder.name, record, strike, rank) for rank in ranks]
            met = max(times) <= (case.goal or max(times))
            goal = f"{case.goal:g} s, {'met' if met else 'MISSED'}" if case.goal else ""
            all_met &= met
            rows.append(
                f"| {case.label} | {step * 1000:.0f} ms | {statistics.median(times):.1f} s "
                f"| {min(times):.1f} to {max(times):.1f} s | {goal} |"
            )
            print(rows[-1], file=sys.stderr)
        os.environ["BENCH_AUDITS_FILE"] = str(scratch / "calm" / "audits")
        share = audit_share(scratch / "calm")
    print(f"\n{measuring.setting()}, medians of {options.faults} faults\n")
    print("| Fault | Step | To the next new step | Range | Goal |\n| --- | --- | --- | --- | --- |")
    print(*rows, sep="\n")
    print(f"\n{AUDITS} audits took {share:.2%} of the time. The goal is 1%.")
    return 0 if all_met and share <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
