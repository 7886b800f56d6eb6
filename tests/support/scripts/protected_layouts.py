"""A loop under `regrow.protect`, in one of several layouts, that meets faults at named points.

Its arguments are a JSON object of options, and its output folder. Regrow is not told of a fault.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import regrow

OPTIONS, OUT = json.loads(sys.argv[1]), Path(sys.argv[2])
resuming = regrow.resuming()
dist.init_process_group("gloo")
rank, layout = dist.get_rank(), OPTIONS.get("layout", "ddp")


def fires(name):
    is_due = OPTIONS.get("faults", {}).get(name) == rank and not (OUT / f"fired-{name}").exists()
    if is_due:
        (OUT / f"fired-{name}").touch()
    return is_due


def point(name):
    if fires(name):
        os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
model = fully_shard(model) if layout == "fsdp" else DistributedDataParallel(model)
if layout == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
else:
    optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)

guard = regrow.protect(model=model, optimizer=optimizer)
assert resuming == (guard.step > 0)
for step in guard.loop(range(1, OPTIONS.get("steps", 12) + 1)):
    x = torch.randn(4, 8)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    point(f"forward {step}")
    optimizer.zero_grad()
    (loss * float("nan") if fires(f"nan {step}") else loss).backward()
    optimizer.step()
    point(f"update {step}")
    if step == OPTIONS.get("break_at"):
        break

weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if rank == 0:
    torch.save(weights, OUT / "result.pt")
dist.destroy_process_group()
