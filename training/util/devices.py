"""A worker's CPU or GPU: choosing it, warming it up, and exiting when it has failed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

import torch
import torch.utils.deterministic

from regrow.core.protocol.failure_reports import DEVICE_UNUSABLE


class GpuUtilization(NamedTuple):
    """A GPU's busy time, in percent. A stuck kernel runs, but does not touch memory."""

    kernels: int = 0
    memory: int = 0

    @property
    def touches_memory(self) -> bool:
        return self.memory > 2  # kernels that only poll, and switches between contexts, do a little


def claim_device() -> torch.device:
    """Return this rank's device, and make it the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index := _own_gpu())
    return torch.device("cuda", index)


def _own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()


def utilization() -> GpuUtilization | None:
    """Read the GPU's use from NVML, which works however stuck CUDA is. None under MIG, say."""
    if not torch.cuda.is_initialized():
        return GpuUtilization()
    with suppress(Exception):  # NVML has errors of its own
        index = _own_gpu()
        return GpuUtilization(torch.cuda.utilization(index), torch.cuda.memory_usage(index))
    return None


def warm_up() -> None:
    """Start CUDA and cuBLAS, which takes seconds that a spare can spend before a fault."""
    device = claim_device()
    if device.type == "cuda":
        square = torch.ones(8, 8, device=device)
        (square @ square).sum().item()


def use_repeatable_kernels(device: torch.device) -> None:
    """Turn on deterministic GPU kernels, unless the script has made its own choice."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return
    # Not `warn_only`, under which the attention kernels stay as they are and merely warn.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False  # it picks by timing, so two ranks may pick differently


def release_memory() -> None:
    """Empty torch's cache between generations. NCCL allocates outside it, and may need the room."""
    device = claim_device()
    torch.get_device_module(device).synchronize(device)  # a broken context shows here at the latest
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextmanager
def exiting_if_broken() -> Iterator[None]:
    """Exit if CUDA fails inside. After an illegal access or an ECC error, every call does."""
    try:
        yield
    except RuntimeError as error:
        exit_unusable(str(error))


def exit_unusable(reason: str) -> NoReturn:
    """Exit at once, from any thread. A normal exit runs destructors that call CUDA, and hang."""
    print(f"This worker's device is unusable: {reason}", file=sys.stderr, flush=True)
    os._exit(DEVICE_UNUSABLE)
