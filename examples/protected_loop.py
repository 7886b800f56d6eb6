"""A DDP script with its own loop and DataLoader, to which three lines add `regrow.protect`.

torchrun --nproc-per-node 2 examples/protected_loop.py
regrow run --nodes 2 --spares 1 examples/protected_loop.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import regrow

GLOBAL_BATCH = 48

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
epochs = parser.parse_args().epochs

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(4800, 16)
dataset = TensorDataset(points, points.sum(1, keepdim=True))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)
net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

guard = regrow.protect(model=model, optimizer=optimizer, schedule=schedule)
for epoch in guard.loop(range(epochs)):
    sampler.set_epoch(epoch)
    for x, y in guard.loop(loader):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()

if dist.get_rank() == 0:
    print(f"sum of the weights {sum(one.sum().item() for one in net.parameters())!r}")
dist.destroy_process_group()
