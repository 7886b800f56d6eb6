"""A script under `regrow.protect` with many shapes of loop, which kills itself at named points.

Its arguments are a JSON object of ranks by point, and its output folder. Regrow is not told.
"""

import copy
import hashlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import regrow

KILLS, OUT = json.loads(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
inputs = torch.randn(48, 8)
targets = inputs.sum(1, keepdim=True)
model = DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
torch.manual_seed(1 + rank)
order = np.random.default_rng(rank)
noise = torch.Generator().manual_seed(rank)
seen = 0


def point(name):
    if KILLS.get(name) == rank and not (fired := OUT / f"fired-{name}").exists():
        fired.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1


def train_epoch(guard, epoch, weight):
    global seen
    model.train()
    meter, losses = Meter(), []
    batches = order.permutation(48).reshape(8, 6)
    offset = torch.randn(())
    point(f"prologue {epoch}")
    for number, rows in enumerate(tqdm(guard.loop(batches), disable=True), 1):
        x = inputs[rows] + 0.1 * torch.randn(6, 8, generator=noise) + 0.01 * offset
        loss = weight * (model(x) - targets[rows]).square().mean()
        loss.backward()
        point(f"backward {epoch}.{number}")
        if number % 2 == 0:
            optimizer.step()
            point(f"update {epoch}.{number}")
            optimizer.zero_grad()
        meter.update(loss.item())
        losses.append(loss.item())
        seen += len(rows)
    return meter.total / meter.count, max(losses), loss.item()


def validate(guard, name):
    model.eval()
    total = torch.zeros(())
    for start in guard.loop(range(0, 48, 16)):
        with torch.no_grad():
            total += (model(inputs[start : start + 16]) - targets[start : start + 16]).abs().sum()
        point(f"{name} {start}")
    dist.all_reduce(total)
    model.train()
    return total.item()


def main():
    guard = regrow.protect(model=model, optimizer=optimizer, plateau=plateau, noise=noise)
    point(f"set-up {guard.step}")
    history, weight, best = [], 1.0, float("inf")
    for epoch in guard.loop(range(3)):
        weight *= 0.9
        summary = train_epoch(guard, epoch, weight)
        score = validate(guard, f"validation {epoch}")
        plateau.step(score)
        history.append([*summary, score, guard.step])
        best = min(best, score)
        guard.state["epochs"] = guard.state.get("epochs", 0) + 1
        point(f"epilogue {epoch}")

    if rank == 0:
        torch.save(model.module.state_dict(), OUT / "first_phase.pt")
    teacher = copy.deepcopy(model.module).eval()
    with torch.no_grad():
        margin = teacher(inputs).std().item()
    nn.init.normal_(model.module[3].weight, generator=torch.Generator().manual_seed(5))
    point("between phases")

    x = torch.randn(4096, 8)  # drawn a step ahead, and larger than most variables
    for epoch in guard.loop(itertools.count()):  # noqa: B007
        for _ in guard.loop(range(3)):
            optimizer.zero_grad()
            (model(x) - teacher(x).detach() - margin).square().mean().backward()
            x = torch.randn(4096, 8)
            optimizer.step()
            if guard.step == 14:
                history.append(validate(guard, "validation in a step"))
            point(f"distilling {guard.step}")
            if guard.step == 18:
                break
        if guard.step > 18:
            break
    point("the end")
    dist.barrier()

    def digest(state):
        return hashlib.sha256(b"".join(t.numpy().tobytes() for t in state.values())).hexdigest()

    first_phase = digest(torch.load(OUT / "first_phase.pt"))
    result = [digest(model.state_dict()), first_phase, history, best, seen, epoch, guard.state]
    result += [guard.step, torch.rand(()).item(), order.random()]
    (OUT / f"result-{rank}.json").write_text(json.dumps(result))


main()
dist.destroy_process_group()
