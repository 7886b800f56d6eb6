"""What the protected scripts share. With the argument `calm`, they keep no checkpoints."""

import os
import sys
import time
from pathlib import Path

import workload

_BEGAN = time.monotonic()
SAVES = "calm" not in sys.argv
LOADER_PROCESSES = int(os.environ.get("BENCH_LOADER_PROCESSES", "0"))
LOADING = {"num_workers": LOADER_PROCESSES, "persistent_workers": LOADER_PROCESSES > 0}
UNDER_REGROW = "REGROW_RUN" in os.environ


def end_set_up() -> None:
    """Note how long the script has run, or with `calm`, wait for the jobs it is compared with."""
    if SAVES:
        with Path("set-ups").open("a") as file:
            print(time.monotonic() - _BEGAN, file=file)
        return
    workload.note_step(int(os.environ["RANK"]), 0, workload.WORKERS)
    while not Path("go").exists():
        time.sleep(0.2)
