"""A Fabric loop, whose loader augments in the training process, under a progress bar."""

import os
import sys

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import regrow
from step_notes import note_step


class Points(Dataset):
    def __init__(self):
        self.inputs = torch.randn(160, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        return x + 0.1 * torch.randn(8), x[:4].sin()


def main(epochs, out):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=devices, num_nodes=nodes)
    fabric.launch()
    fabric.seed_everything(fabric.global_rank)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(Points(), 4, shuffle=True))
    losses = []

    guard = regrow.protect(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in guard.loop(range(epochs)):
        bar = tqdm(guard.loop(loader), total=len(loader), disable=not fabric.is_global_zero)
        for batch_idx, (x, y) in enumerate(bar):
            is_accumulating = batch_idx % 2 == 0
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                loss = nn.functional.mse_loss(model(x), y)
                fabric.backward(loss / 2)
            if not is_accumulating:
                note_step(out, (epoch * len(loader) + batch_idx + 1) // 2)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(fabric.all_reduce(loss.detach()).item())
        scheduler.step()

    if fabric.is_global_zero:
        torch.save({"model": model.state_dict(), "losses": losses}, f"{out}/result.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]) // 10, sys.argv[2])
