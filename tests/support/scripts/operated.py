"""A DDP loop under `regrow.protect`, with dropout and a global batch of 8 at any size.

It trains until the file `finish` appears in the folder `out`, or for `steps` steps.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import regrow

SAMPLES, BATCH = 48, 8


def main(text):
    options = json.loads(text)
    out = Path(options["out"])
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    points = torch.randn(SAMPLES, 4)
    dataset = TensorDataset(torch.arange(SAMPLES), points, points.sum(1, keepdim=True))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH // size, sampler=sampler)
    net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    torch.manual_seed(rank)

    guard = regrow.protect(model=model, optimizer=optimizer, schedule=schedule)
    is_over = False
    for epoch in guard.loop(range(10**6)):
        sampler.set_epoch(epoch)
        for seen, inputs, targets in guard.loop(loader):
            optimizer.zero_grad()
            time.sleep(options.get("step_seconds", 0))
            error = nn.functional.mse_loss(model(inputs), targets)
            error.backward()
            optimizer.step()
            schedule.step()
            guard.log(error=error)
            note = {"step": guard.step, "rank": rank, "epoch": epoch, "seen": seen.tolist()}
            note |= {"lr": schedule.get_last_lr()[0], "entry": os.environ["MASTER_PORT"]}
            with (out / "batches.jsonl").open("a") as file:
                file.write(json.dumps(note) + "\n")
            is_told = torch.tensor(int((out / "finish").exists()))
            dist.broadcast(is_told, 0)
            if is_over := bool(is_told) or guard.step + 1 == options.get("steps"):
                break
        if is_over:
            break
    if rank == 0:
        torch.save({"step": guard.step, "model": net.state_dict()}, out / "result.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
