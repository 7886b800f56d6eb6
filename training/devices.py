"""The device of a worker, from its first use to its failure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

import torch
import torch.utils.deterministic

from regrow.core.failure import DEVICE_UNUSABLE


class Utilization(NamedTuple):
    """Percentages of the time. A kernel that is stuck runs, but does not touch memory."""

    kernels: int = 0
    memory: int = 0

    @property
    def touches_memory(self) -> bool:
        return self.memory > 2  # kernels that only poll, and switches between contexts, do a little


def claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index := _own_gpu())
    return torch.device("cuda", index)


def _own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()


def utilization() -> Utilization | None:
    """From NVML, so it works however stuck CUDA is. None if that has no answer, as under MIG."""
    if not torch.cuda.is_initialized():
        return Utilization()
    with suppress(Exception):  # NVML has errors of its own
        index = _own_gpu()
        return Utilization(torch.cuda.utilization(index), torch.cuda.memory_usage(index))
    return None


def warm_up() -> None:
    """A CUDA context and cuBLAS take seconds to start, which a spare can spend ahead of a fault."""
    device = claim_device()
    if device.type == "cuda":
        square = torch.ones(8, 8, device=device)
        (square @ square).sum().item()


def use_repeatable_kernels(device: torch.device) -> None:
    """CPU kernels are so as they come. A script that has made its own choice keeps it."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return
    # Not `warn_only`, under which the attention kernels stay as they are and merely warn.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False  # it picks by timing, so two ranks may pick differently


def release_memory() -> None:
    """Between two generations. NCCL allocates outside torch's cache, and may need the room."""
    device = claim_device()
    torch.get_device_module(device).synchronize(device)  # a broken context shows here at the latest
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextmanager
def exiting_if_broken() -> Iterator[None]:
    """After an illegal access or an ECC error every CUDA call fails, until the process ends."""
    try:
        yield
    except RuntimeError as error:
        exit_unusable(str(error))


def exit_unusable(reason: str) -> NoReturn:
    """From any thread. An orderly exit runs destructors that call CUDA, and abort or hang."""
    print(f"This worker's device is unusable: {reason}", file=sys.stderr, flush=True)
    os._exit(DEVICE_UNUSABLE)
