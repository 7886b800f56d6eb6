"""Predicts a reading from four others, and is retrained as more days of readings arrive.

python new_day.py && regrow retrain job.yaml
"""

import csv
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import regrow


def read_days(folder: str) -> tuple[TensorDataset, TensorDataset]:
    """Every fifth row is held out, so no model is ever scored on a row that another trained on."""
    rows = []
    for day in sorted(Path(folder).glob("*.csv")):
        with day.open() as file:
            rows += [
                (number % 5 == 0, list(map(float, row)))
                for number, row in enumerate(csv.reader(file))
            ]
    training, held_out = (
        torch.tensor([row for held, row in rows if held == kind]) for kind in (False, True)
    )
    return TensorDataset(*training.split(4, dim=1)), TensorDataset(*held_out.split(4, dim=1))


@regrow.resilient
def train(run: regrow.Run) -> None:
    training, held_out = read_days(run.data_path or str(Path(__file__).with_name("data")))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = run.data(training, global_batch=32, micro_batch=16)
    # With `warm_start`, run.steps loads the current model's weights.
    for step in run.steps(100, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for x, y in step.micro_batches():
            step.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
    with torch.no_grad():
        x, y = (tensor.to(run.device) for tensor in held_out.tensors)
        run.log(val_loss=nn.functional.mse_loss(model.eval()(x), y))


train()
