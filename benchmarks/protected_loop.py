"""The workload as a loop with its own DataLoader, under `regrow.protect`."""

import itertools

import protected_workload
import torch
import torch.distributed as dist
import workload
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import regrow

dist.init_process_group("gloo")
rank, dataset = dist.get_rank(), workload.make_data()
model = DistributedDataParallel(workload.make_model())
optimizer = torch.optim.AdamW(model.parameters())
sampler = DistributedSampler(dataset)
loader = DataLoader(
    dataset, workload.BATCH_PER_WORKER, sampler=sampler, **protected_workload.LOADING
)
# Its own checkpoint is what it needs under torchrun.
saves = protected_workload.SAVES and not protected_workload.UNDER_REGROW
done = workload.load_if_saved(model, optimizer) if saves else 0
protected_workload.end_set_up()

guard = regrow.protect(model=model, optimizer=optimizer)
for epoch in guard.loop(itertools.count()):
    sampler.set_epoch(epoch)
    for x, y in guard.loop(loader):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        workload.note_step(rank, step := done + guard.step + 1)
        if saves:
            workload.save_if_due(model, optimizer, step, rank)
