"""Runs the workload and reads it from outside, through a line that each worker writes per step."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from workload import CHECKPOINT_EVERY, WORKERS

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
REGROW = [sys.executable, "-m", "regrow"]
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"),
    *("--local-addr=127.0.0.1", "--max-restarts=1000", "--monitor-interval=0.05"),
]
CALM_STEPS = 30
STEP_SECONDS = 0.07
PATIENCE_SECONDS = 300
_EXIT_SECONDS = 120


class Stalled(SystemExit):
    """Ends a benchmark, unless it has other jobs to go on with."""


class Line(NamedTuple):
    time: float
    pid: int
    rank: int
    step: int
    ranks: int


class Record:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open()
        self._unfinished = ""
        self._highest = 0
        self.lines: list[Line] = []
        self.patience: float = PATIENCE_SECONDS
        self.has_failed: Callable[[], bool] = lambda: False

    def wait(self, find: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + self.patience
        while time.monotonic() < deadline:
            *texts, self._unfinished = (self._unfinished + self._file.read()).split("\n")
            for text in texts:
                when, *numbers = text.split()
                self.lines.append(Line(float(when), *map(int, numbers)))
                self._highest = max(self._highest, self.lines[-1].step)
            if found := find():
                return found
            if not texts and self.has_failed():
                raise Stalled("The job has failed.")
            time.sleep(0.01)
        raise Stalled(f"The job made no headway for {self.patience:g} s.")

    def highest(self) -> int:
        return self._highest

    def step_times(self, ranks: int = WORKERS) -> list[float]:
        own = [line for line in self.lines if line.rank == 0]
        return [
            b.time - a.time
            for a, b in itertools.pairwise(own)
            if (b.step, a.ranks, b.ranks) == (a.step + 1, ranks, ranks)
        ]


def regrow_run(folder: Path, script: list[str], **fields: object) -> list[str]:
    job = {
        "name": folder.name,
        "command": [str(HERE / script[0]), *script[1:]],
        "nodes": WORKERS,
        "checkpoints": {"every": f"{CHECKPOINT_EVERY} steps"},
    }
    (folder / "job.json").write_text(json.dumps(job | fields))
    return [*REGROW, "run", "job.json"]


@contextlib.contextmanager
def running(command: list[str], folder: Path) -> Iterator[Record]:
    record = Record(folder / "steps")
    environment = os.environ | {"BENCH_STEPS_FILE": str(folder / "steps")}
    with (folder / "log").open("a") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    record.has_failed = lambda: bool(process.poll())
    try:
        yield record
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
        if psutil.wait_procs([process], _EXIT_SECONDS)[1]:
            for stuck in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stuck.kill()


@contextlib.contextmanager
def calibrated_scratch() -> Iterator[Path]:
    """Once the batch is sized so that a step takes `STEP_SECONDS`, unless BENCH_BATCH sets it."""
    with scratch_home() as scratch:
        if "BENCH_BATCH" not in os.environ:
            _calibrate(scratch)
        yield scratch


@contextlib.contextmanager
def scratch_home(*, gpus: bool = False, keep: Path | None = None) -> Iterator[Path]:
    """A folder with a REGROW_HOME: a temporary one, or else `keep`."""
    place = contextlib.nullcontext(keep.absolute()) if keep else tempfile.TemporaryDirectory()
    with place as scratch:
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(
            {} if gpus else {"CUDA_VISIBLE_DEVICES": ""},
            REGROW_HOME=f"{scratch}/home",
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # without it, torchrun does not recover on gloo
        )
        try:
            yield Path(scratch)
        finally:
            subprocess.run([*REGROW, "down"], stdout=subprocess.DEVNULL, check=False)


def setting() -> str:
    return f"{os.cpu_count()} cores, a batch of {os.environ['BENCH_BATCH']} per worker"


def _calibrate(scratch: Path) -> None:
    os.environ["BENCH_BATCH"] = str(batch := 256)
    for attempt in range(2):
        (folder := scratch / f"calibration-{attempt}").mkdir()
        with running(regrow_run(folder, ["unmodified.py"], spares=1), folder) as record:
            record.wait(lambda: record.highest() > 3 * CALM_STEPS)
        batch = max(round(batch * STEP_SECONDS / statistics.median(record.step_times())), 1)
        os.environ["BENCH_BATCH"] = str(batch)
