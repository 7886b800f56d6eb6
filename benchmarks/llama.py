"""A Llama of 1.1B parameters in bf16 on two ranks, under Regrow and under torchrun with DCP.

It measures the calm step, the downtime for a killed worker, and the peak of memory in a recovery.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import measuring
import torch
from measuring import REGROW, Stalled, regrow_run, running
from recovery import one_fault
from systems import Case, command_for
from workload import CHECKPOINT_EVERY

STEP_GOAL, DOWNTIME_GOAL, PEAK_GOAL = 1.03, 0.1, 1.1
RANKS = 2
WARM_UP_STEPS = 3
PATIENCE_SECONDS = 600
TORCHRUN = Case("torchrun with DCP", ["llama_unmodified.py"], "torchrun", workers=RANKS)
WITH_API = Case("Regrow", ["llama_with_api.py"], workers=RANKS)


class Figures(NamedTuple):
    parameters: int
    step: float
    downtime: float
    redone: int
    calm_peak: int
    recovery_peak: int


def measure(case: Case, folder: Path, backend: str) -> Figures:
    folder.mkdir()
    if case is TORCHRUN:
        # Or a script that crashes at its start would be restarted for the rest of the time.
        command = [one.replace("restarts=1000", "restarts=3") for one in command_for(case, folder)]
    else:
        policy = {"every": f"{CHECKPOINT_EVERY} steps", "keep": 1}
        command = regrow_run(folder, case.script, nodes=RANKS, procs_per_node=1, checkpoints=policy)
    with running(command, folder) as record:
        record.patience = PATIENCE_SECONDS
        record.wait(lambda: record.highest() >= CHECKPOINT_EVERY)
        # Before the checkpoint, which Regrow writes beside the steps that follow it.
        step = statistics.median(record.step_times(RANKS)[WARM_UP_STEPS - 1 : CHECKPOINT_EVERY - 1])
        print(f"{case.label}: a step takes {step:.3f} s", flush=True)
        fault = one_fault(case, record, rank=1, calm=0)
        print(f"{case.label}: down for {fault.downtime:.2f} s", flush=True)
        if case is WITH_API:  # SIGTERM would have it save once more
            subprocess.run([*REGROW, "stop", folder.name, "--force"], capture_output=True)
    for saved in (folder / "saved", folder.parent / "home" / "jobs" / folder.name / "checkpoints"):
        shutil.rmtree(saved, ignore_errors=True)
    notes = [json.loads(line) for line in (folder / "peaks.jsonl").read_text().splitlines()]
    if (used := {note["backend"] for note in notes}) != {backend}:
        raise Stalled(f"{case.label} ran over {', '.join(used)}, and not over {backend}.")
    calm = [x["peak"] for x in notes if x["step"] > WARM_UP_STEPS and x["time"] < fault.began]
    recovery = [x["peak"] for x in notes if 0 <= x["time"] - fault.began <= fault.downtime]
    downtime = (fault.downtime, fault.redone)
    return Figures(notes[0]["parameters"], step, *downtime, max(calm), max(recovery))


def compare(ours: Figures, theirs: Figures) -> list[tuple[str, bool]]:
    """A sentence for each goal, and whether it is met."""
    rows = [
        (
            f"Step: {ours.step:.3f} s against torchrun's {theirs.step:.3f} s",
            *(ours.step / theirs.step, STEP_GOAL),
        ),
        (
            f"Downtime: {ours.downtime:.2f} s against torchrun's {theirs.downtime:.2f} s "
            f"(steps redone: {ours.redone} and {theirs.redone})",
            *(ours.downtime / theirs.downtime, DOWNTIME_GOAL),
        ),
        (
            f"Peak memory: {ours.recovery_peak / 1e9:.2f} GB in the recovery against a calm "
            f"{ours.calm_peak / 1e9:.2f} GB (torchrun's: {theirs.calm_peak / 1e9:.2f} GB)",
            *(ours.recovery_peak / ours.calm_peak, PEAK_GOAL),
        ),
    ]
    return [
        (
            f"{text}, {ratio:.3f}x, goal {goal}x {'met' if ratio <= goal else 'MISSED'}",
            ratio <= goal,
        )
        for text, ratio, goal in rows
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layout", choices=["plain", "fsdp"], default="plain", help="torchrun's plain one is DDP")
    add("--backend", choices=["nccl", "gloo"], help="by default NCCL, if there are two GPUs")
    add("--cpu", action="store_true", help="a tiny Llama on CPUs")
    add("--keep", type=Path, metavar="DIR", help="a new folder, for the logs and results.json")
    options = parser.parse_args()
    gpus = 0 if options.cpu else torch.cuda.device_count()
    options.backend = options.backend or ("nccl" if gpus >= RANKS else "gloo")
    if not (gpus or options.cpu):
        parser.error("torch sees no GPU here. For a tiny Llama on CPUs, add --cpu")
    if options.cpu and options.backend == "nccl":
        parser.error("NCCL does not run on CPUs. Leave --backend out")
    if options.keep:
        try:
            options.keep.mkdir(parents=True)
        except OSError as error:
            parser.error(f"--keep {options.keep}: {error.strerror}")
    return options


def main() -> int:
    options = parse()
    os.environ.update(BENCH_LAYOUT=options.layout, BENCH_BACKEND=options.backend)
    if options.backend == "gloo":  # or Regrow would choose NCCL
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with measuring.scratch_home(gpus=not options.cpu, keep=options.keep) as scratch:
        ours = measure(WITH_API, scratch / "regrow", options.backend)
        print(ours, flush=True)
        theirs = measure(TORCHRUN, scratch / "torchrun", options.backend)
        lines, met = zip(*compare(ours, theirs), strict=True)
        setting = f"{ours.parameters:,} parameters on {RANKS} ranks"
        results = {"setting": setting, "lines": lines, "met": all(met)}
        (scratch / "results.json").write_text(json.dumps(results))
    print(f"{setting}, {options.layout}, over {options.backend}", *lines, sep="\n")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
