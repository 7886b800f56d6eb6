"""A torchrun script with its own loop and an FSDP2 model, which saves through Regrow's tiers."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import regrow
from trainer import maybe_fail, note


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 1))
    return model, torch.randn(24, 8)


def make_step(model, x):
    model.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.02).step()


def main(options):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model, x = build()
    fully_shard(model)
    state, saving = {"model": get_model_state_dict(model), "loop": {"step": 0}}, None
    if reader := regrow.storage_reader():
        dcp.load(state, storage_reader=reader)
        set_model_state_dict(model, state["model"])
    note(options, "entries", rank=rank, step=state["loop"]["step"])
    aside = dist.new_group()
    for step in range(state["loop"]["step"] + 1, options.steps + 1):
        make_step(model, x[rank::size])
        if saving:
            saving.result()
        maybe_fail(options, rank, step, "stepped")
        state = {"model": get_model_state_dict(model), "loop": {"step": step}}
        if step % 2:
            dcp.save(state, storage_writer=regrow.storage_writer(step))
            note(options, "saves", step=step)
        else:
            writer = regrow.storage_writer(step)
            saving = dcp.async_save(state, storage_writer=writer, process_group=aside)
    if saving:
        saving.result()
    maybe_fail(options, rank, None, "end")
    weights = {name: one.full_tensor() for name, one in model.state_dict().items()}
    if rank == 0:
        torch.save(weights, Path(options.out, "result.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(SimpleNamespace(**{"faults": [], **json.loads(sys.argv[1])}))
