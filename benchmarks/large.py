"""Sharded models with 100 MB and 1 GB of state: stalls, recovery, memory and peer transfer."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple

import large_transfer
import measuring
import psutil
from large_workload import SHAPES
from measuring import Record, regrow_run, running
from recovery import one_fault
from systems import Case, command_for
from workload import WORKERS

STALL_GOAL, TRANSFER_GOAL, RECOVERY_GOAL, PEAK_GOAL = 1.5, 0.7, 5, 1.2
STALL_ROUND = 7  # steps, as in large_stalls.py
CALM_STEPS = {100: 10, 1000: 5}
FAULTS = {100: 8, 1000: 2}
RECOVERIES = 50
CASES = [
    Case("torchrun with DCP, worker killed", ["large_unmodified.py"], system="torchrun"),
    Case("Regrow FSDP2, node killed", ["large_with_api.py", "fsdp"], fault="node"),
    Case("Regrow HSDP, node killed", ["large_with_api.py", "hsdp"], fault="node"),
]


class Tables:
    def __init__(self, scratch: Path) -> None:
        self.all_met = True
        self._scratch = scratch

    @contextlib.contextmanager
    def folder(self, megabytes: int) -> Iterator[Path]:
        os.environ["BENCH_MEGABYTES"] = str(megabytes)
        (folder := self._scratch / f"case-{time.monotonic_ns()}").mkdir()
        yield folder
        for big in (folder, self._scratch / "home" / "jobs" / folder.name):
            for file in big.rglob("*.distcp"):
                file.unlink()

    def begin(self, *columns: str) -> None:
        print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|", flush=True)

    def row(self, *cells: object, goal: str = "", met: bool = True) -> None:
        self.all_met &= met
        verdict = f"{goal}, {'met' if met else 'MISSED'}" if goal else ""
        print(f"| {' | '.join(map(str, cells))} | {verdict} |", flush=True)


def stalls(tables: Tables) -> None:
    kinds = ["copy", "snapshot", "dcp.async_save", "dcp.save"]
    tables.begin("State", "Memory copy", "Snapshot", *kinds[2:], "Snapshot against copy", "Goal")
    for megabytes in SHAPES:
        with tables.folder(megabytes) as folder:
            os.environ["BENCH_STALLS_FILE"] = str(folder / "stalls")
            policy = {"every": "1h", "snapshot_every": f"{STALL_ROUND} steps"}
            command = regrow_run(folder, ["large_stalls.py"], nodes=2, checkpoints=policy)
            with running(command, folder) as record:
                for rounds in range(1, 13 if megabytes == min(SHAPES) else 8):
                    record.wait(lambda last=rounds * STALL_ROUND: record.highest() > last)
            lines = map(json.loads, (folder / "stalls").read_text().splitlines())
            rows = [(kind, seconds) for step, kind, seconds in lines if step > 2 * STALL_ROUND]
        gaps = {
            kind: statistics.median(seconds for other, seconds in rows if other == kind)
            for kind in ["nothing", *kinds]
        }
        found = [gaps[kind] - gaps["nothing"] for kind in kinds]
        cells = [f"{seconds * 1000:.1f} ms" for seconds in found]
        ratio = found[1] / found[0]
        goal = {"goal": f"{STALL_GOAL}x", "met": ratio <= STALL_GOAL}
        tables.row(f"{megabytes} MB", *cells, f"{ratio:.2f}x", **goal)


def transfers(tables: Tables) -> None:
    tables.begin("State", "Transfer", "Speed", "Against a raw gloo send", "Goal")
    for megabytes in SHAPES:
        os.environ["BENCH_MEGABYTES"] = str(megabytes)
        speeds = large_transfer.measure()
        for label, speed in speeds.items():
            share, ours = speed / speeds[large_transfer.RAW], "gloo" not in label
            goal = {"goal": f"{TRANSFER_GOAL:.0%}", "met": share >= TRANSFER_GOAL} if ours else {}
            tables.row(f"{megabytes} MB", label, f"{speed / 1e9:.2f} GB/s", f"{share:.0%}", **goal)


def recoveries(tables: Tables) -> None:
    columns = ("Step", "Downtime", "Range", "Steps redone", "Stuck survivors", "Faster", "Goal")
    tables.begin("State", "Case", *columns)
    for megabytes, calm in CALM_STEPS.items():
        baseline, small = 0.0, megabytes == min(SHAPES)
        for case in CASES if small else CASES[:2]:
            with tables.folder(megabytes) as folder:
                with running(command_for(case, folder), folder) as record:
                    ranks = [number % WORKERS for number in range(FAULTS[megabytes])]
                    faults = [one_fault(case, record, rank, calm) for rank in ranks]
                times, redone = [one.downtime for one in faults], [one.redone for one in faults]
                stuck = (folder / "log").read_text().count("was stuck in a message")
            median = statistics.median(times)
            baseline = baseline or median
            goal = {"goal": f"{RECOVERY_GOAL}x", "met": baseline / median >= RECOVERY_GOAL}
            tables.row(
                f"{megabytes} MB",
                case.label,
                f"{statistics.median(record.step_times()):.2f} s",
                f"{median:.2f} s",
                f"{min(times):.2f} to {max(times):.2f} s",
                f"{statistics.median(redone):g}",
                stuck if case.system == "regrow" else "",
                f"{baseline / median:.1f}x",
                **(goal if case.system == "regrow" and small else {}),
            )


def _workers(record: Record) -> list[int]:
    return [next(x.pid for x in reversed(record.lines) if x.rank == r) for r in range(WORKERS)]


def _peak(pid: int) -> int:
    """Of its resident memory, since the last call."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) * 1024


def _pass_steps(record: Record, steps: int) -> None:
    last = record.highest() + steps
    record.wait(lambda: record.highest() >= last)


def _kill_and_heal(record: Record, rank: int, *, whole_node: bool) -> None:
    victim = _workers(record)[rank]
    os.kill(-os.getpgid(victim) if whole_node else victim, SIGKILL)
    record.wait(lambda: _workers(record)[rank] != victim)
    _pass_steps(record, 2)


def peaks(tables: Tables) -> None:
    tables.begin("State", "Model", "Steady peak", "Peak in a recovery", "Ratio", "Goal")
    for megabytes, calm in CALM_STEPS.items():
        for layout, label in (("fsdp", "FSDP2"), ("hsdp", "HSDP"), ("plain", "Plain")):
            if layout != "fsdp" and megabytes == max(SHAPES):
                continue  # their replicas and snapshots would need 20 GB and more
            case = Case(label, ["large_with_api.py", layout], fault="node")
            with tables.folder(megabytes) as folder:
                command = regrow_run(folder, case.script, spares=1, checkpoints={"every": "1h"})
                with running(command, folder) as record:
                    _pass_steps(record, calm + 5)
                    list(map(_peak, _workers(record)))
                    _pass_steps(record, calm)
                    steady = max(map(_peak, _workers(record)))
                    _kill_and_heal(record, 1, whole_node=True)
                    peak = max(map(_peak, _workers(record)))
            cells = (f"{steady / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB", f"{peak / steady:.2f}x")
            goal = {"goal": f"{PEAK_GOAL}x", "met": peak <= PEAK_GOAL * steady}
            tables.row(f"{megabytes} MB", label, *cells, **goal)


class Use(NamedTuple):
    megabytes: float
    descriptors: float
    threads: float


def _use(process: psutil.Process) -> Use:
    """An agent's snapshots count in full, whether it has them mapped or not."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    size = int(status.split("RssAnon:")[1].split()[0]) * 1024
    for file in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            size += file.stat().st_size if "snapshot" in str(file.readlink()) else 0
    return Use(size / 1e6, process.num_fds(), process.num_threads())


def growth(tables: Tables) -> None:
    tables.begin("Process", "After recoveries", "Memory", "Descriptors", "Threads", "Goal")
    case = Case("", ["large_with_api.py", "fsdp"])
    os.environ["BENCH_NARROW"] = "1"  # small messages, so that no survivor gets stuck in one
    with tables.folder(min(SHAPES)) as folder, running(command_for(case, folder), folder) as record:
        _pass_steps(record, 5)
        worker = psutil.Process(_workers(record)[0])
        watched = {"A survivor": worker, "Its agent": psutil.Process(os.getpgid(worker.pid))}
        uses: dict[str, list[Use]] = {label: [] for label in watched}
        for number in range(RECOVERIES):
            _kill_and_heal(record, 1 + number % (WORKERS - 1), whole_node=False)
            for label, process in watched.items():
                uses[label].append(_use(process))
    del os.environ["BENCH_NARROW"]
    for label, found in uses.items():
        early, late = (
            Use(*map(statistics.median, zip(*some, strict=True)))
            for some in (found[5:15], found[-10:])
        )
        # The allocator's slack varies by a few per cent, and a count by one connection.
        met = all(b <= max(a * 1.05, a + 1) for a, b in zip(early, late, strict=True))
        for span, use, goal in (
            ("6 to 15", early, {}),
            ("41 to 50", late, {"goal": "no growth", "met": met}),
        ):
            tables.row(
                label,
                span,
                f"{use.megabytes:.0f} MB",
                f"{use.descriptors:g}",
                f"{use.threads:g}",
                **goal,
            )


PARTS = {one.__name__: one for one in (stalls, transfers, recoveries, peaks, growth)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    chosen = parser.parse_args().only or PARTS
    with measuring.scratch_home() as scratch:
        tables = Tables(scratch)
        for name in chosen:
            PARTS[name](tables)
    return 0 if tables.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
