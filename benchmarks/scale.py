"""What a controller costs, and how quickly its commands get out, from 16 to 1,024 nodes.

The controller is the real one, in its Prefect flow. Only the agents are simulated.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
import psutil
from scale_agents import RANKS

from regrow.cli.common.job_view import JobView
from regrow.cli.jobs import run as jobs_run
from regrow.core.health.provider_status import ProviderStatus
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job

HERE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 300
GOALS = {"cores": 0.5, "megabytes": 500, "worst": 1.0}
_SPARES = 2
# Nodes come and go this far apart, as a rack's do.
_SECONDS_APART = 0.02


class Swarm:
    """A provider of simulated agents."""

    controller_host, poll_seconds = "127.0.0.1", 0.5

    def __init__(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, HERE / "scale_agents.py"], **pipes)
        self._asked: set[str] = set()
        self._lock = threading.Lock()

    def tell(self, **request: object) -> None:
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def hear(self, key: str) -> dict[str, float]:
        return next(one for one in map(json.loads, self._process.stdout) if key in one)

    def acquire(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> list[ev.NodeLaunched]:
        new = [node for node in nodes if node not in self._asked]
        self._asked.update(new)
        self.tell(start=new, controller=controller.model_dump(), seconds_apart=_SECONDS_APART / 2)
        return []

    def running(self) -> set[str]:
        return set(self._asked)

    def poll_status(self) -> ProviderStatus:
        return ProviderStatus()

    def reboot(self, node: str) -> bool:
        return False

    def release(self, nodes: Sequence[str]) -> None:
        self.tell(release=nodes)

    replace = release

    def close(self) -> None:
        self._process.stdin.close()
        self._process.wait()


def until(job: Controller, condition: Callable[[JobState], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition(job.state):
        assert time.monotonic() < deadline and not job.state.closing, "the job has stalled"  # noqa: PT018
        time.sleep(0.2)


def is_whole(state: JobState) -> bool:
    spares = sum(map(state.is_warm, state.free_nodes()))
    settled = not (state.incidents.current or state.nodes_with("requested", "joined", "lost"))
    return state.phase == "training" and settled and spares == _SPARES


def task_runs(url: str) -> Counter[str]:
    site, _, run = url.partition("/v2/runs/flow-run/")
    query = {"flow_runs": {"id": {"any_": [run]}}}
    found: list[dict[str, str]] = []
    while page := httpx.post(
        f"{site}/api/task_runs/filter", json=query | {"offset": len(found)}, trust_env=False
    ).json():
        found += page
    return Counter(one["name"].partition(":")[0].partition("-")[0] for one in found)


def measure(job: Controller, swarm: Swarm, options: argparse.Namespace) -> dict[str, object]:
    until(job, is_whole)
    own, began = psutil.Process(), time.monotonic()
    used = sum(own.cpu_times()[:2])
    time.sleep(options.calm_seconds)
    cores = (sum(own.cpu_times()[:2]) - used) / (time.monotonic() - began)
    seconds, size = [], job.folder.journal.stat().st_size
    for fault in range(options.faults):
        swarm.tell(kill=[job.state.members[fault * 7 % len(job.state.members)]])
        killed = swarm.hear("killed")["killed"]
        seconds.append(swarm.hear("generation")["time"] - killed)
        until(job, is_whole)
    journal_bytes = (job.folder.journal.stat().st_size - size) // options.faults
    incidents = job.state.incidents.count
    swarm.tell(kill=job.state.members[::4], seconds_apart=_SECONDS_APART)
    until(job, lambda state: state.incidents.count > incidents and is_whole(state))
    status = Path("/proc/self/status").read_text()
    return {
        "cores": cores,
        "megabytes": int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6,
        "median": statistics.median(seconds),
        "worst": max(seconds),
        "journal_bytes": journal_bytes,
        "lost": sum(node.loss is not None for node in job.state.nodes.values()),
        "generations": job.state.generation.number,
    }


def control(nodes: int, options: argparse.Namespace) -> None:
    """In a process of its own, as `regrow run` is. Prints the figures as JSON."""
    Path("train.py").touch()
    fields = {"name": f"scale-{nodes}", "nodes": nodes, "spares": _SPARES, "procs_per_node": RANKS}
    claimed, swarm, figures = open_job(specs.from_command(["train.py"], fields)), Swarm(), {}

    def attend(job: Controller) -> None:
        try:
            figures.update(measure(job, swarm, options))
        except Exception:  # noqa: BLE001 - the job must end all the same
            traceback.print_exc(file=sys.__stderr__)
        job.record(ev.StopRequested(reason="the benchmark is over"))

    attendants: list[threading.Thread] = []

    def begin(job: Controller) -> None:
        if not attendants:
            attendants.append(threading.Thread(target=attend, args=[job], daemon=True))
            attendants[0].start()

    state = jobs_run.control_job(
        claimed, JobView(claimed, say=lambda _: None), begin, lambda _: swarm
    )
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (tasks := task_runs(state.url))["stop"] and time.monotonic() < deadline:
        time.sleep(0.5)
    print(json.dumps(figures | {"tasks": tasks}))
    jobs_run.exit_now(0 if figures else 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16, 64, 256, 1024])
    parser.add_argument("--faults", type=int, default=10)
    parser.add_argument("--calm-seconds", type=float, default=15)
    parser.add_argument("--control", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.control:
        control(options.control, options)
    from measuring import REGROW, scratch_home  # it loads torch, which no controller does

    print(f"{os.cpu_count()} cores, {RANKS} ranks a node, {options.faults} faults")
    print("nodes  cores    MB  orders: median  worst   journal a fault  task runs")
    missed = []
    with scratch_home() as scratch:
        subprocess.run([*REGROW, "ui"], stdout=subprocess.DEVNULL, check=True)
        for nodes in options.nodes:
            words = [sys.executable, HERE / "scale.py", *sys.argv[1:], f"--control={nodes}"]
            got = json.loads(subprocess.check_output(words, cwd=scratch))
            assert got["lost"] == options.faults + len(range(0, nodes, 4)), "a sound node was lost"
            tasks = sum(got["tasks"].values())
            print(
                f"{nodes:5}  {got['cores']:5.2f}  {got['megabytes']:4.0f}  {got['median']:12.3f} s"
                f"  {got['worst']:.3f} s  {got['journal_bytes']:12} B  {tasks:9}",
                flush=True,
            )
            missed += [f"{key} at {nodes}" for key, goal in GOALS.items() if got[key] >= goal]
    print(f"MISSED: {', '.join(missed)}" if missed else "Every goal is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
