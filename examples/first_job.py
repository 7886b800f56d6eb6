"""The tutorial's job: a small regression model, slowed down to leave time for breaking it.

regrow run examples/first_job.yaml
"""

import time

import torch
from torch import nn
from torch.nn.functional import mse_loss

import regrow

points = torch.randn(4096, 16, generator=torch.Generator().manual_seed(0))
dataset = torch.utils.data.TensorDataset(points, points.sin().sum(1, keepdim=True))


@regrow.resilient
def train(run: regrow.Run) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    data = run.data(dataset, global_batch=64, micro_batch=8)
    for step in run.steps(20_000, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for x, y in step.micro_batches():
            step.backward(mse_loss(model(x), y))
        optimizer.step()
        time.sleep(0.05)  # stands in for the work of a real model


train()
