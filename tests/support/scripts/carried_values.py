"""A loop under `regrow.protect` that hands large values, and gradients, from step to step.

Its arguments are a JSON object of the ranks that die at named points, and its output folder.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

import regrow

KILLS, OUT = json.loads(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rank, samples = dist.get_rank(), torch.randn(64, 4)
body, head = (DistributedDataParallel(nn.Linear(4, width)) for width in (4, 1))
slow, fast = (torch.optim.Adam(one.parameters(), 0.01) for one in (body, head))
torch.manual_seed(1 + rank)


def point(name):
    if KILLS.get(name) == rank and not (fired := OUT / f"fired-{name}").exists():
        fired.touch()
        os.kill(os.getpid(), signal.SIGKILL)


guard, means = regrow.protect(body=body, head=head, slow=slow, fast=fast), []
for epoch in guard.loop(range(3)):
    if not guard.replaying:
        guard.state["hardest"] = head.module(samples)[:, 0].topk(32).indices.tolist()
    hardest = Subset(samples, guard.state["hardest"])
    loader = DataLoader(hardest, 2, sampler=DistributedSampler(hardest))
    hidden, outputs = (torch.zeros(2**16), torch.zeros(2**16)), []
    for number, batch in enumerate(guard.loop(loader)):
        fast.zero_grad()
        output = head(body(batch + hidden[0].mean()))
        output.square().mean().backward()
        fast.step()
        if number % 4 == 3:
            slow.step()
            slow.zero_grad()
        hidden = (hidden[1] + output.mean().item(), hidden[0])
        outputs.append(output.detach().repeat(2**14, 1))
        point(f"{epoch}.{number}")
    means.append(torch.cat(outputs).mean())

result = {"body": body.state_dict(), "head": head.state_dict(), "means": torch.stack(means)}
torch.save(result, OUT / f"result-{rank}.pt")
dist.destroy_process_group()
