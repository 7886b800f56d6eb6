"""A DDP script with its own training loop, which saves through Regrow and can be resized.

torchrun --nproc-per-node 2 examples/own_loop.py
regrow run --nodes 2 --spares 1 examples/own_loop.py
"""

import argparse
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import mse_loss

import regrow

GLOBAL_BATCH = 48
SAVE_EVERY = 10

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5000)
total = parser.parse_args().steps

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())


def state_at(step: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def train_one_step(step: int) -> None:
    batch = torch.randn(GLOBAL_BATCH, 16, generator=torch.Generator().manual_seed(step))
    x = batch[rank::world_size]
    optimizer.zero_grad()
    mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()


done = 0
if reader := regrow.storage_reader():  # None in a new job
    state = state_at(0)
    dcp.load(state, storage_reader=reader)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    done = state["step"]

for step in range(done + 1, total + 1):
    train_one_step(step)
    must_exit = regrow.elastic_event_detected()
    if must_exit or step % SAVE_EVERY == 0:
        dcp.save(state_at(step), storage_writer=regrow.storage_writer(step))
    if must_exit:
        sys.exit(0)

if rank == 0:
    print(f"sum of the weights {model.module.weight.sum().item()!r}")
dist.destroy_process_group()
