"""The time of a step when nothing fails, under `regrow run` and for plain DDP under torchrun.

A shared machine's speed drifts by far more than the difference. So the three jobs are all alive,
and take short turns, between which every process of a job is stopped.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import measuring
import psutil
from measuring import HERE, TORCHRUN, Record, regrow_run, running
from overhead_workload import SHAPES
from workload import WORKERS

SCRIPT = "overhead_workload.py"
LABELS = {"plain": "Plain DDP", "exact": "Regrow, exact", "ddp": "Regrow with DDP"}
GOALS = {"exact": 1.10, "ddp": 1.03}
WARM_STEPS = 10


@dataclass
class Job:
    record: Record
    processes: list[psutil.Process]
    # When each began and ended, and the CPU time that it took.
    turns: list[tuple[float, float, float]] = field(default_factory=list)

    def signal(self, number: int) -> None:
        """No agent may see a worker stopped, which it would take for a fault."""
        workers = {line.pid for line in self.record.lines}
        order = sorted(self.processes, key=lambda one: (one.pid in workers, one.create_time()))
        for process in order if number == signal.SIGSTOP else reversed(order):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def cpu_seconds(self) -> float:
        return sum(sum(one.cpu_times()[:2]) for one in self.processes if one.is_running())

    def take_turn(self, seconds: float) -> None:
        used, began = self.cpu_seconds(), time.monotonic()
        self.signal(signal.SIGCONT)
        time.sleep(seconds)
        self.signal(signal.SIGSTOP)
        self.turns.append((began, time.monotonic(), self.cpu_seconds() - used))

    def is_warm(self) -> bool:
        self.record.wait(lambda: True)
        return self.record.highest() >= WARM_STEPS

    def steps_by_turn(self) -> list[list[float]]:
        """The time of each step that ended in the turn, less the time that it was stopped."""
        lines = self.record.wait(lambda: self.record.lines)
        workers = {line.pid for line in lines}
        if len(workers) > WORKERS or not all(map(psutil.pid_exists, workers)) or _repeats(lines):
            raise SystemExit("A job had a fault, so its steps say nothing. Try a shorter --turn.")
        ends = [line.time for line in lines if line.rank == 0 and line.time > self.turns[0][0]]
        steps: list[list[float]] = [[] for _ in self.turns]
        for since, until in itertools.pairwise(ends):
            shares = [min(until, ended) - max(since, began) for began, ended, _ in self.turns]
            if within := [turn for turn, share in enumerate(shares) if share > 0]:
                steps[within[-1]].append(sum(shares[turn] for turn in within))
        return steps


def _repeats(lines: list[measuring.Line]) -> bool:
    return len({(line.rank, line.step) for line in lines}) < len(lines)


def _processes(steps_file: Path | None) -> list[psutil.Process]:
    """A job's, or with None the Prefect server's. Some have left the process tree."""
    marks, found = (os.environ["REGROW_HOME"], steps_file and str(steps_file)), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            if (variables.get("REGROW_HOME"), variables.get("BENCH_STEPS_FILE")) == marks:
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def _command(script: list[str], mode: str, folder: Path) -> list[str]:
    if mode != "plain":
        return regrow_run(folder, script, checkpoints={})
    flags = [f"--nproc-per-node={WORKERS}", "--rdzv-endpoint=127.0.0.1:0"]
    patient = [word for word in TORCHRUN if not word.startswith("--monitor-interval")]
    return [*patient, *flags, str(HERE / script[0]), *script[1:]]


@contextlib.contextmanager
def started(scratch: Path, model: str, scripts: dict[str, list[str]]) -> Iterator[dict[str, Job]]:
    """Every mode's job, stopped before its first step. Regrow's share the server, and its time."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for mode, script in scripts.items():
            (folder := scratch / f"{model}-{mode}").mkdir()
            jobs[mode] = Job(
                stack.enter_context(running(_command(script, mode, folder), folder)), []
            )
            stack.callback(jobs[mode].signal, signal.SIGCONT)
        for mode, job in jobs.items():
            try:
                job.record.wait(lambda record=job.record: len(record.lines) == WORKERS)
            except measuring.Stalled:
                print((scratch / f"{model}-{mode}" / "log").read_text()[-2000:], file=sys.stderr)
                raise
        server = _processes(None)
        for mode, job in jobs.items():
            folder = scratch / f"{model}-{mode}"
            job.processes = _processes(folder / "steps") + (server if mode != "plain" else [])
            job.signal(signal.SIGSTOP)
            (folder / "go").touch()
        yield jobs


def take_turns(jobs: dict[str, Job], rounds: int, turn: float) -> None:
    """Let the jobs make their first steps, and then give each so many turns that count."""
    deadline = time.monotonic() + measuring.PATIENCE_SECONDS
    while not all(job.is_warm() for job in jobs.values()):
        if time.monotonic() > deadline:
            raise SystemExit(f"A job has not made its first {WARM_STEPS} steps.")
        for job in jobs.values():
            job.take_turn(turn)
            job.turns.clear()
    for job in [*jobs.values()] * rounds:
        job.take_turn(turn)


class Figures(NamedTuple):
    step: float  # the median of the turns
    whole: float
    cpu: float


def figures_of(job: Job) -> Figures:
    turns = [steps for steps in job.steps_by_turn() if steps]
    if not turns:
        raise SystemExit("A job made no whole step. Give more --rounds.")
    whole = statistics.mean(itertools.chain(*turns))
    began, ended, used = map(sum, zip(*job.turns, strict=True))
    cores = used / (ended - began)
    return Figures(statistics.median(map(statistics.mean, turns)), whole, whole * cores)


def report(model: str, jobs: dict[str, Job]) -> bool:
    """True if every goal is met."""
    figures = {mode: figures_of(job) for mode, job in jobs.items()}
    all_met = True
    for mode, own in figures.items():
        step, whole, cpu = (one / plain for one, plain in zip(own, figures["plain"], strict=True))
        met = step <= GOALS.get(mode, 1)
        goal = f"{GOALS[mode]:.2f}x, {'met' if met else 'MISSED'}" if mode in GOALS else ""
        all_met &= met
        print(
            f"| {model} | {LABELS[mode]} | {own[0] * 1000:.1f} ms | {step:.3f}x | {whole:.3f}x "
            f"| {cpu:.3f}x | {goal} |",
            flush=True,
        )
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=16, help="in each, every job has a turn")
    parser.add_argument("--turn", type=float, default=1.0, help="in seconds")
    options = parser.parse_args()
    print(f"{psutil.cpu_count()} cores, medians of {options.rounds} turns of {options.turn:g} s\n")
    print("| Model | Case | Step | Against plain DDP | Over the whole run | In CPU time | Goal |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    all_met = True
    with measuring.scratch_home() as scratch:
        for model in options.models:
            scripts = {mode: [SCRIPT, model, mode] for mode in LABELS}
            with started(scratch, model, scripts) as jobs:
                take_turns(jobs, options.rounds, options.turn)
                all_met &= report(model, jobs)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
