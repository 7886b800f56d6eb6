"""Downtime after SIGKILL, for Regrow and for torchrun, measured from outside in one run.

Downtime runs from the signal until all four ranks have completed a step that none had before.
The only source is a line that each worker appends to a file after each step.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from workload import CHECKPOINT_EVERY, WORKERS

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
REGROW = [sys.executable, "-m", "regrow"]
CALM_STEPS = 30
STEP_SECONDS = 0.07
PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Case:
    label: str
    script: list[str]
    under_regrow: bool = True
    whole_node: bool = False
    goal: float | None = None  # times faster than torchrun


CASES = [
    Case("torchrun, worker killed", ["unmodified.py"], under_regrow=False),
    Case("Regrow API, worker killed", ["with_api.py"], goal=20),
    Case("Regrow API, node killed", ["with_api.py"], whole_node=True, goal=20),
    Case("Regrow API with DDP, node killed", ["with_api.py", "--ddp"], whole_node=True, goal=20),
    Case("Regrow, unmodified, worker killed", ["unmodified.py"], goal=5),
    Case("Regrow, unmodified, node killed", ["unmodified.py"], whole_node=True, goal=5),
]


class Line(NamedTuple):
    time: float
    pid: int
    rank: int
    step: int


class Record:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open()
        self._unfinished = ""
        self.lines: list[Line] = []

    def wait(self, find: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            *texts, self._unfinished = (self._unfinished + self._file.read()).split("\n")
            for text in texts:
                when, *numbers = text.split()
                self.lines.append(Line(float(when), *map(int, numbers)))
            if found := find():
                return found
            time.sleep(0.01)
        raise SystemExit("The job stopped making steps.")

    def highest(self) -> int:
        return max((line.step for line in self.lines), default=0)


def command_for(case: Case, folder: Path) -> list[str]:
    script = [str(HERE / case.script[0]), *case.script[1:]]
    if case.under_regrow:
        job = {"command": script, "nodes": WORKERS, "spares": 1, "name": folder.name}
        job["checkpoints"] = {"every": f"{CHECKPOINT_EVERY} steps"}
        (folder / "job.json").write_text(json.dumps(job))
        return [*REGROW, "run", "job.json"]
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--max-restarts=1000", "--monitor-interval=0.05", *script),
    ]


@contextlib.contextmanager
def running(case: Case, folder: Path) -> Iterator[Record]:
    record = Record(folder / "steps")
    environment = os.environ | {"BENCH_STEPS_FILE": str(folder / "steps")}
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            command_for(case, folder), cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        yield record
    finally:
        process.terminate()
        process.wait()


def one_fault(case: Case, record: Record, rank: int) -> tuple[float, int]:
    """The downtime, and the completed steps that were done again."""
    # Halfway between two checkpoints, which is the mean loss for whoever depends on them.
    target = (record.highest() + CALM_STEPS) // CHECKPOINT_EVERY * CHECKPOINT_EVERY
    target += CHECKPOINT_EVERY // 2
    victim = record.wait(
        lambda: next((x for x in record.lines[-40:] if x.step >= target and x.rank == rank), None)
    )
    killed = time.monotonic()
    if case.whole_node:
        os.killpg(os.getpgid(victim.pid), signal.SIGKILL)
    else:
        os.kill(victim.pid, signal.SIGKILL)
    first = len(record.lines)

    def healed() -> list[Line] | None:
        newcomer = [x for x in record.lines[first:] if x.rank == rank and x.pid != victim.pid]
        if not newcomer:
            return None
        before = max(x.step for x in record.lines if x.time < killed)
        step = max(before + 1, newcomer[0].step)
        lines = {x.rank: x for x in record.lines[first:] if x.step == step}
        whole = len(lines) == WORKERS and lines[rank].pid != victim.pid
        return [newcomer[0], *lines.values()] if whole else None

    resumed, *ranks = record.wait(healed)
    return max(x.time for x in ranks) - killed, ranks[0].step - resumed.step


def step_times(record: Record) -> list[float]:
    own = [line for line in record.lines if line.rank == 0]
    return [b.time - a.time for a, b in itertools.pairwise(own) if b.step == a.step + 1]


def calibrate(scratch: Path) -> int:
    """The batch per worker with which the unmodified script's step takes `STEP_SECONDS` here."""
    batch = 256
    for attempt in range(2):
        os.environ["BENCH_BATCH"] = str(batch)
        (folder := scratch / f"calibration-{attempt}").mkdir()
        with running(CASES[-1], folder) as record:
            record.wait(lambda: record.highest() > 3 * CALM_STEPS)
        batch = max(round(batch * STEP_SECONDS / statistics.median(step_times(record))), 1)
    return batch


@dataclass
class Results:
    steps: list[float] = field(default_factory=list)
    faults: list[tuple[float, int]] = field(default_factory=list)


def measure(scratch: Path, rounds: int) -> dict[str, Results]:
    """The cases take turns, as a shared machine's speed drifts from minute to minute."""
    results = {case.label: Results() for case in CASES}
    for number, case in enumerate(CASES * rounds):
        print(f"Measuring {case.label}", file=sys.stderr)
        (folder := scratch / f"case-{number}").mkdir()
        with running(case, folder) as record:
            results[case.label].faults += [one_fault(case, record, r) for r in range(WORKERS)]
        results[case.label].steps += step_times(record)
    return results


def report(results: dict[str, Results]) -> bool:
    """True if every goal is met."""
    print("| Case | Step | Downtime | Range | Steps redone | Faster than torchrun | Goal |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    baseline = statistics.median(seconds for seconds, _ in results[CASES[0].label].faults)
    all_met = True
    for case in CASES:
        times, redone = zip(*results[case.label].faults, strict=True)
        median, step = statistics.median(times), statistics.median(results[case.label].steps)
        met = baseline / median >= (case.goal or 0)
        goal = f"{case.goal}x, {'met' if met else 'MISSED'}" if case.goal else ""
        all_met &= met
        print(
            f"| {case.label} | {step * 1000:.0f} ms | {median:.2f} s "
            f"| {min(times):.2f} to {max(times):.2f} s | {statistics.median(redone):g} "
            f"| {baseline / median:.1f}x | {goal} |"
        )
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="each has a fault on every rank")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(
            REGROW_HOME=f"{scratch}/home",
            OMP_NUM_THREADS="1",
            CUDA_VISIBLE_DEVICES="",
            GLOO_SOCKET_IFNAME="lo",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # without it, torchrun does not recover on gloo
        )
        try:
            batch = os.environ["BENCH_BATCH"] = str(calibrate(Path(scratch)))
            results = measure(Path(scratch), rounds)
        finally:
            subprocess.run([*REGROW, "down"], stdout=subprocess.DEVNULL, check=False)
    faults = rounds * WORKERS
    print(f"\n{os.cpu_count()} cores, a batch of {batch} per worker, medians of {faults} faults\n")
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
