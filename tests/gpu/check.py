"""Runs jobs on GPUs through real faults, and compares each with an undisturbed run."""

import argparse
import math
import os
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import machine as machines
from gpu.report import REPORT, Report
from gpu.running import run_row
from gpu.table import FAILED, NOT_RUN, PASSED, SKIPPED, Outcome

# With the last row's stacks and the kit's installation, a part ends within 8 minutes.
PART_SECONDS = 400
_CORES_PER_ROW = 4


class Check:
    def __init__(self, parts, machine, report, scratch):
        self.stop = threading.Event()
        self._gpus, self._report, self._scratch = machine.gpus, report, scratch
        rows = [row for part in parts for row in part.rows]
        self._numbers = {row.name: number for number, row in enumerate(rows, start=1)}
        self._probes = [row for row in rows if row.probe]

    def run(self, part, deadline):
        began = time.monotonic()
        at_once = max(min(part.at_once, machines.cores() // _CORES_PER_ROW), 1)
        for row in (row for row in part.rows if row.probe):
            self._try(row, deadline)
        with ThreadPoolExecutor(at_once) as threads:
            for one in [threads.submit(self._try, r, deadline) for r in part.rows if not r.probe]:
                one.result()
        self._report.end_part(part, time.monotonic() - began)

    def _try(self, row, deadline):
        refusal, left = self._refusal(row), deadline - time.monotonic()
        if row.gpu_only and not self._gpus:
            self._report.add(row, Outcome(SKIPPED, "it has nothing to do on a CPU"))
        elif self.stop.is_set() or left <= 0:
            why = "the check was interrupted" if self.stop.is_set() else "no time was left"
            self._report.add(row, Outcome(NOT_RUN, why))
        elif refusal and not row.or_gloo:
            self._report.add(row, Outcome(NOT_RUN, refusal))
        else:
            self._run(row, min(row.seconds, left), refusal)

    def _run(self, row, seconds, refusal):
        number = self._numbers[row.name]
        kept = self._scratch / f"{number:02}-{'-'.join(re.findall(r'[A-Za-z0-9]+', row.name))}"
        try:
            outcome = run_row(
                row._replace(nccl=0) if refusal else row,
                self._gpus,
                self._scratch / str(number),  # short, as sockets' paths go under it
                seconds=seconds,
                stop=self.stop,
                evidence_folder=kept,
            )
        except Exception as error:  # noqa: BLE001 - the other rows still run
            outcome = Outcome(FAILED, f"the check itself failed: {error!r}")
        if refusal:
            outcome = outcome._replace(detail=f"Over gloo, as {refusal}. {outcome.detail}")
        self._report.add(row, outcome, kept)

    def _refusal(self, row):
        for probe in self._probes:
            if _needs(row, probe) and self._report.outcomes[probe.name].result != PASSED:
                return f"NCCL did not pass the row '{probe.name}'"
        return None


def _needs(row, probe):
    """If two ranks fail, the larger probes would only take as long to fail too."""
    return probe.nccl == 2 < row.nccl if row.probe else probe.nccl == row.nccl


def choose(parts, part_names, row_names):
    """Those parts and rows, each part led by the probes that it needs and no earlier one has."""
    by_name = {part.name: part for part in parts}
    probes = [row for part in parts for row in part.rows if row.probe]
    chosen, seen = [], set()
    for name in dict.fromkeys([*part_names, *(by_name if row_names or not part_names else ())]):
        whole = name in part_names or not row_names
        rows = [row for row in by_name[name].rows if whole or row.name in row_names]
        needed = [one for one in probes if one in rows or any(_needs(row, one) for row in rows)]
        needed = [one for one in probes if one in needed or any(_needs(n, one) for n in needed)]
        rows = [one for one in needed if one.name not in seen] + [r for r in rows if not r.probe]
        seen |= {row.name for row in rows}
        chosen += [by_name[name]._replace(rows=rows)] if rows else []
    return chosen


def _parse(parts, words):
    names = [part.name for part in parts]
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}; by default all")
    add("--row", action="append", default=[], metavar="NAME", help="one row; may be repeated")
    add("--out", type=Path, default=Path("outputs/gpu-check"), metavar="DIR", help="for the report")
    add("--seconds", type=float, default=math.inf, metavar="N", help="for all rows together")
    add("--cpu", action="store_true", help="rehearse on CPUs")
    add("--list", action="store_true", help="print the parts and rows, and run nothing")
    options = parser.parse_intermixed_args(words)
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(names)}")
    if unknown := set(options.row) - {row.name for part in parts for row in part.rows}:
        parser.error(f"there is no row {min(unknown)!r}. --list names them")
    if not options.seconds > 0:
        parser.error("--seconds must be above 0")
    return parser, options


def main(parts, words):
    """Returns the exit code."""
    parser, options = _parse(parts, words)
    end, chosen = time.monotonic() + options.seconds, choose(parts, options.parts, options.row)
    if options.list:
        for part in chosen:
            print(part.name, *(row.name for row in part.rows), sep="\n  ")
        return 0
    os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if options.cpu else {})
    try:
        machine = machines.without_gpus() if options.cpu else machines.with_gpus()
        report = Report(options.out, machine, chosen)
    except machines.NoGpu as error:
        parser.exit(2, f"{error}, so nothing was checked. To rehearse on CPUs, add --cpu.\n")
    except OSError as error:
        parser.exit(
            2, f"--out {options.out}: {error.strerror}. Name a folder that can be written.\n"
        )
    with tempfile.TemporaryDirectory(prefix="regrow-gpu-", ignore_cleanup_errors=True) as scratch:
        check = Check(chosen, machine, report, Path(scratch))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: check.stop.set())
        for part in chosen:
            check.run(part, min(time.monotonic() + PART_SECONDS, end))
    print(f"\n{report.text()}\nWritten to {options.out / REPORT}")
    return report.exit_code()
