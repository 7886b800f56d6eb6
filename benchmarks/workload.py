"""The benchmark's model and data, and the record that it keeps of each step."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset, default_collate

WORKERS = 4
BATCH_PER_WORKER = int(os.environ.get("BENCH_BATCH", "256"))
CHECKPOINT_EVERY = 10
STEPS = int(os.environ.get("BENCH_STEPS", "1000000"))
_CHECKPOINT = Path("checkpoint.pt")


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))


def make_data() -> TensorDataset:
    samples = torch.randn(
        4 * WORKERS * BATCH_PER_WORKER, 512, generator=torch.Generator().manual_seed(1)
    )
    return TensorDataset(samples, samples.roll(1, 1))


def batch(dataset: TensorDataset, step: int, rank: int) -> list[torch.Tensor]:
    first = (step * WORKERS + rank) * BATCH_PER_WORKER
    indices = range(first, first + BATCH_PER_WORKER)
    return default_collate([dataset[index % len(dataset)] for index in indices])


def save_if_due(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int) -> None:
    if rank == 0 and step % CHECKPOINT_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, unfinished := _CHECKPOINT.with_suffix(".tmp"))
        unfinished.replace(_CHECKPOINT)


def load_if_saved(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the steps that are done."""
    if not _CHECKPOINT.exists():
        return 0
    saved = torch.load(_CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]


def hang_on_sigusr2() -> None:
    """In the next forward pass."""

    def hang(*_: object) -> None:
        # At a place of its own, or a second hang would pass for the job's pause.
        exec(compile("time.sleep(10**6)", f"<hang at {time.monotonic()}>", "exec"))

    hook_all = torch.nn.modules.module.register_module_forward_pre_hook
    signal.signal(signal.SIGUSR2, lambda *_: hook_all(hang))


def note_step(rank: int, step: int, ranks: int | None = None) -> None:
    ranks = ranks or dist.get_world_size()
    with open(os.environ["BENCH_STEPS_FILE"], "a") as file:  # noqa: PTH123
        file.write(f"{time.monotonic()} {os.getpid()} {rank} {step} {ranks}\n")


def note_audit(step: int) -> None:
    with open(os.environ.get("BENCH_AUDITS_FILE", os.devnull), "a") as file:  # noqa: PTH123
        file.write(f"{step}\n")
