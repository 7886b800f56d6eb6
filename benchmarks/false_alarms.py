"""A healthy job on a busy machine, with default settings. Nothing may be diagnosed or given up."""

import argparse
import contextlib
import itertools
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

import measuring
from measuring import CALM_STEPS, regrow_run, running
from workload import WORKERS

from regrow.infra.providers.local_agents import kernel_log_of
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder

ALARMS = ("diagnosed", "node_lost", "node_warned", "suspected", "resize_planned", "witness_wanted")
HARMLESS = [
    "NVRM: Xid (PCI:0000:3b:00): 45, pid=1, name=python, Ch 00000010",
    "NVRM: Xid (PCI:0000:3b:00): 92, High single-bit ECC error rate",
    "EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#0_DIMM#0",
]


@contextlib.contextmanager
def hogs(count: int) -> Iterator[None]:
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes, dice = parser.parse_args().minutes, random.Random(0)
    with measuring.calibrated_scratch() as scratch:
        (folder := scratch / "unruly").mkdir()
        job = JobFolder(folder.name)
        with running(regrow_run(folder, ["unruly.py"], spares=1), folder) as record:
            record.wait(lambda: record.highest() > CALM_STEPS)
            end = time.monotonic() + 60 * minutes
            while (left := end - time.monotonic()) > 0:
                with kernel_log_of(job, f"node-{dice.randint(1, WORKERS)}").open("a") as log:
                    print(dice.choice(HARMLESS), file=log)
                with hogs(dice.choice([0, 1, 2, 4]) * (os.cpu_count() or 2) // 2):
                    time.sleep(min(dice.uniform(5, 40), left))
            record.wait(lambda: True)
            seen = Counter(event.kind for event in journal.JournalReader(job.journal).read())
    own = [line.time for line in record.lines if line.rank == 0]
    gaps = [b - a for a, b in itertools.pairwise(own)]
    alarms = {kind: seen[kind] for kind in ALARMS if seen[kind]}
    print(f"{measuring.setting()}, {minutes:g} minutes, {record.highest()} steps")
    long = sum(gap > 10 for gap in gaps)
    print(f"Steps took {min(gaps):.2f} to {max(gaps):.0f} s, and {long} of them over 10 s")
    print(f"Alarms: {alarms or 'none'}")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
