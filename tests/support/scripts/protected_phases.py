"""Two phases in a row, each with its own optimizer. The global batch is the same at any size."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import regrow
from step_notes import note_step

GLOBAL_BATCH = 8


def train(guard, model, optimizer, schedule, dataset, epochs, out):
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)
    for epoch in guard.loop(range(epochs)):
        sampler.set_epoch(epoch)
        for indices, x, y in guard.loop(loader):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            note_step(out, guard.step + 1, samples=indices.tolist())
            optimizer.step()
            schedule.step()


def main(epochs, out):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(120, 6)
    broad = TensorDataset(torch.arange(80), x[:80], x[:80, :2].sin())
    narrow = TensorDataset(torch.arange(40), x[80:], x[80:, :2].cos())
    model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)))
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    sgd = torch.optim.SGD(model.parameters(), 3e-2, momentum=0.9)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * 10)
    decay = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.97)

    guard = regrow.protect(model=model, adam=adam, sgd=sgd, cosine=cosine, decay=decay)
    train(guard, model, adam, cosine, broad, epochs, out)
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), f"{out}/pretrained.pt")
    train(guard, model, sgd, decay, narrow, 2 * epochs, out)

    if dist.get_rank() == 0:
        result = {"first": torch.load(f"{out}/pretrained.pt"), "last": model.module.state_dict()}
        torch.save(result, f"{out}/result.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]) // 20, sys.argv[2])
