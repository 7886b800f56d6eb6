"""A GAN: two models and optimizers, BatchNorm, and loader processes that augment at random."""

import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import regrow
from step_notes import note_step


class Images(Dataset):
    def __init__(self):
        self.images = torch.rand(76, 1, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].roll(int(np.random.randint(3)), -1)
        image = image.flip(-1) if random.random() < 0.5 else image
        return image + 0.05 * torch.randn_like(image)


def main(epochs, out):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    generator = nn.Sequential(
        nn.ConvTranspose2d(6, 8, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 1, 2, 2)
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.Dropout(0.2)),
        *(nn.Conv2d(8, 1, 3), nn.Flatten(0)),
    )
    net_g, net_d = DDP(generator), DDP(critic, broadcast_buffers=False)
    opt_g = torch.optim.Adam(net_g.parameters(), 2e-3, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(net_d.parameters(), 2e-3, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    sampler = DistributedSampler(dataset := Images())
    loader = DataLoader(dataset, 4, sampler=sampler, num_workers=2, persistent_workers=True)
    fixed_noise = torch.randn(4, 6, 1, 1)
    losses, samples = [], []

    guard = regrow.protect(net_g=net_g, net_d=net_d, opt_g=opt_g, opt_d=opt_d)
    for epoch in guard.loop(range(epochs)):
        sampler.set_epoch(epoch)
        for i, real in guard.loop(enumerate(loader)):
            ones = torch.ones(len(real))
            opt_d.zero_grad()
            criterion(net_d(real), ones).backward()
            fake = net_g(torch.randn(len(real), 6, 1, 1))
            criterion(net_d(fake.detach()), 1 - ones).backward()
            opt_d.step()
            note_step(out, epoch * len(loader) + i + 1)

            opt_g.zero_grad()
            loss_g = criterion(net_d(fake), ones)
            loss_g.backward()
            opt_g.step()
            losses.append(loss_g.item())
        with torch.no_grad():
            samples.append(net_g(fixed_noise))

    if dist.get_rank() == 0:
        models = {"generator": generator.state_dict(), "critic": critic.state_dict()}
        torch.save(models | {"losses": losses, "samples": samples}, f"{out}/result.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]) // 10, sys.argv[2])
