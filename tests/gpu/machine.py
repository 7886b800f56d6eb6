"""What the check runs on. A child asks CUDA, so that the check outlasts a driver that hangs."""

import json
import os
import platform
import subprocess
import sys
from typing import NamedTuple

import psutil
import torch

_ASK = """
import json, torch
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(json.dumps([gpus, gpus and ".".join(map(str, torch.cuda.nccl.version()))]))
"""
_ASK_SECONDS = 90


class NoGpu(Exception):
    pass


class Machine(NamedTuple):
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    description: str


def cores():
    return len(os.sched_getaffinity(0))


def without_gpus():
    return Machine([], f"{_host()}.")


def with_gpus():
    try:
        done = subprocess.run(
            [sys.executable, "-c", _ASK], capture_output=True, text=True, timeout=_ASK_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoGpu(f"CUDA did not start within {_ASK_SECONDS} s") from None
    if done.returncode:
        raise NoGpu(f"CUDA did not start ({done.stderr.strip().rpartition(os.linesep)[2]})")
    names, nccl = json.loads(done.stdout.splitlines()[-1])
    if not names:
        raise NoGpu(f"torch {torch.__version__} sees no GPU here")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",")[: len(names)] if listed else list(map(str, range(len(names))))
    return Machine(gpus, f"{len(names)} x {names[0]}, NCCL {nccl}, {_host()}.")


def _host():
    return (
        f"Python {platform.python_version()}, torch {torch.__version__}, {cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}"
    )
