"""Replays a Spot trace on real processes, and compares the weights with those of one process.

Each line of the trace is `milliseconds,add|remove,node`. Every node takes the lowest free slot in
the cluster. The job gets the nodes of a few evenly spaced slots, so that each of them lives and
dies as one of the trace did.
"""

import argparse
import csv
import heapq
import json
import os
import signal
import statistics
import subprocess
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import measuring
import psutil
import torch
import torch.distributed.checkpoint as dcp
import workload
from measuring import HERE, REGROW, Record, regrow_run, running
from workload import WORKERS

NOTICE_SECONDS = 120
# Regrow's defaults, in the trace's time.
POLICY_SECONDS = {"scale_up_after": 60, "shrink_after": 30, "max_backoff": 600}


class Change(NamedTuple):
    seconds: float
    kind: str
    slot: int


def read_trace(path: Path) -> tuple[list[Change], float]:
    """The changes on the chosen slots, and the trace's length."""
    slots: dict[str, int] = {}
    changes = []
    for milliseconds, kind, node in csv.reader(path.read_text().splitlines()):
        if kind == "add":
            slots[node] = min(set(range(len(slots) + 1)) - set(slots.values()))
        slot = slots[node] if kind == "add" else slots.pop(node)
        changes.append(Change(int(milliseconds) / 1000, kind, slot))
    count = max(change.slot for change in changes) + 1
    chosen = {count * number // WORKERS for number in range(WORKERS)}
    return [change for change in changes if change.slot in chosen], changes[-1].seconds


class Cloud:
    """Offers capacity through a file. A node that it takes back gets SIGTERM, and then SIGKILL."""

    def __init__(self, folder: Path, slots: set[int]) -> None:
        self.file = folder / "capacity"
        self._journal = Path(os.environ["REGROW_HOME"], "jobs", folder.name, "journal.jsonl")
        self._slots: dict[int, psutil.Process | None] = dict.fromkeys(slots)
        self._going: dict[int, psutil.Process | None] = {}
        self._seen: set[int] = set()
        self.preemptions = 0
        self._offer()

    def carry_out(self, change: Change) -> None:
        self._place_new_agents()
        if change.kind == "add":
            self._slots[change.slot] = None
        elif change.kind == "warn":
            self._going[change.slot] = self._slots.pop(change.slot)
        self._offer()
        if change.kind == "warn" and (agent := self._going[change.slot]):
            self.preemptions += 1
            _signal_node(agent, signal.SIGTERM)
        elif change.kind == "remove" and (agent := self._going.pop(change.slot, None)):
            _signal_node(agent, signal.SIGKILL)

    def _offer(self) -> None:
        self.file.write_text(str(len(self._slots)))

    def _place_new_agents(self) -> None:
        events = map(json.loads, self._journal.read_text().split("\n")[:-1])
        joined = [event["pid"] for event in events if event["kind"] == "node_joined"]
        empty = [slot for slot, agent in self._slots.items() if not (agent and agent.is_running())]
        new = [pid for pid in joined if pid not in self._seen and psutil.pid_exists(pid)]
        for slot, pid in zip(empty, new, strict=False):
            self._slots[slot] = psutil.Process(pid)
            self._seen.add(pid)


def _signal_node(agent: psutil.Process, number: signal.Signals) -> None:
    if agent.is_running():
        os.killpg(agent.pid, number)


def replay(folder: Path, changes: list[Change], length: float, speed: float) -> tuple[Record, int]:
    begin = changes[0].seconds
    cloud = Cloud(folder, {change.slot for change in changes if change.seconds == begin})
    later = [change for change in changes if change.seconds > begin]
    policy = {key: seconds / speed for key, seconds in POLICY_SECONDS.items()}
    command = regrow_run(
        folder,
        ["with_api.py"],
        nodes=1,
        elastic={"max_nodes": WORKERS, **policy},
        provider={"kind": "local", "capacity_file": str(cloud.file)},
        checkpoints={},
    )
    with running(command, folder) as record:
        zero = record.wait(lambda: record.lines)[0].time - begin / speed
        for change in heapq.merge(later, _notices(changes)):
            time.sleep(max(zero + change.seconds / speed - time.monotonic(), 0))
            cloud.carry_out(change)
        time.sleep(max(zero + length / speed - time.monotonic(), 0))
        record.wait(lambda: True)  # what was done by now, and nothing later
    return record, cloud.preemptions


def _notices(changes: list[Change]) -> list[Change]:
    added, notices = {}, []
    for seconds, kind, slot in changes:
        if kind == "add":
            added[slot] = seconds
        else:
            notices.append(Change(max(seconds - NOTICE_SECONDS, added[slot]), "warn", slot))
    return sorted(notices)


def useful_seconds(record: Record) -> dict[int, float]:
    """By size. Each step that was kept counts for the median step at its size, and no more."""
    kept = Counter({line.step: line.ranks for line in sorted(record.lines)}.values())
    return {size: kept[size] * statistics.median(record.step_times(size) or [0]) for size in kept}


def offered_seconds(changes: list[Change], length: float) -> float:
    return sum((length - when) * (1 if kind == "add" else -1) for when, kind, _ in changes)


def same_weights(folder: Path, checkpoint: str, steps: int) -> bool:
    print(f"Training {steps} steps in one process, to compare", file=sys.stderr)
    variables = {"BENCH_STEPS": str(steps), "BENCH_STEPS_FILE": os.devnull}
    alone = [sys.executable, str(HERE / "with_api.py")]
    subprocess.run(alone, cwd=folder, env=os.environ | variables, check=True)
    replayed, expected = workload.make_model().state_dict(), torch.load(folder / "weights.pt")
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    dcp.load({"model": replayed}, checkpoint_id=checkpoint, no_dist=True)
    return all(torch.equal(replayed[name], tensor) for name, tensor in expected.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--seconds", type=float, default=240, help="how long the replay takes")
    arguments = parser.parse_args()
    try:
        changes, length = read_trace(arguments.trace)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{arguments.trace} is no trace of `ms,add|remove,node` lines: {error!r}")
    speed = length / arguments.seconds
    with measuring.calibrated_scratch() as scratch:
        (folder := scratch / "replay").mkdir()
        record, preemptions = replay(folder, changes, length, speed)
        status = json.loads(subprocess.check_output([*REGROW, "status", folder.name, "--json"]))
        same = same_weights(folder, status["checkpoint"], status["step"])
    made = Counter((line.step, line.rank) for line in record.lines)
    redone = {step for (step, _), times in made.items() if times > 1}
    useful = useful_seconds(record)
    goodput = sum(useful.values()) / arguments.seconds
    used = sum(size * useful[size] for size in useful) * speed / offered_seconds(changes, length)
    print(f"\n{measuring.setting()}, {length / 3600:.1f} h at {speed:.0f} times the speed\n")
    print("| Sizes | Preemptions | Resizes | Incidents | Steps | Redone | Goodput | Used | Bits |")
    print("| --- " * 9 + "|")
    print(
        f"| {min(useful)} to {max(useful)} | {preemptions} | {status['resizes']} "
        f"| {status['incidents']} | {status['step']} | {len(redone)} "
        f"| {goodput:.1%} | {used:.1%} | {'unchanged' if same else 'DIFFERENT'} |"
    )
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
