"""What the protected scripts share. With the argument `calm`, they keep no checkpoints."""

import os
import sys
import time
from pathlib import Path

import psutil
import workload

SAVES = "calm" not in sys.argv
UNDER_REGROW = "REGROW_RUN" in os.environ


def end_set_up() -> None:
    """Note how long this process has run, or with `calm`, wait for the jobs it is compared with."""
    if SAVES:
        began = psutil.Process().create_time() - psutil.boot_time()
        with Path("set-ups").open("a") as file:
            print(time.clock_gettime(time.CLOCK_BOOTTIME) - began, file=file)
        return
    workload.note_step(int(os.environ["RANK"]), 0, workload.WORKERS)
    while not Path("go").exists():
        time.sleep(0.2)
