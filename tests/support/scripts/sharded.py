"""A script whose model is plain, in DDP, or sharded three ways. It stages faults as trainer does.

No size divides evenly, a rank's shard can be empty, and a micro-batch can have no token.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import regrow
from regrow.training.state.shards import gathered
from trainer import Samples, maybe_fail, note, told_to_finish


@dataclasses.dataclass
class Options:
    out: str
    layout: str = "fsdp"  # or plain, ddp, hsdp, tp. The last two have an inner axis of two ranks
    steps: int = 12
    width: int = 13
    amp: bool = False
    evaluate: bool = False
    log_collective: bool = False
    cut_message: int = 0  # the step in which rank 1 dies while a large message arrives
    until_told: bool = False
    poisoned: list = dataclasses.field(default_factory=list)
    faults: list = dataclasses.field(default_factory=list)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + nn.functional.dropout(self.down(self.up(self.norm(x)).tanh()), 0.1)


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(8, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.tied_a, self.tied_b = nn.Linear(width, width), nn.Linear(width, width)
        self.tied_b.weight = self.tied_a.weight
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.first(x)[:, :, None] * torch.arange(1, 3, device=x.device)
        x = self.frozen(self.blocks(self.norm(x).relu().mean(2)))
        return self.head(self.tied_b(self.tied_a(x).tanh()))


class Ema:
    def __init__(self, weight):
        self.weight = weight.detach().clone()

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight.copy_(state["weight"])


def shard(model, layout, run):
    """Returns the data-parallel group, if that is not every rank."""
    if layout in ("plain", "ddp"):
        return None
    size, group = run.world_size, None
    if layout == "fsdp":
        mesh = init_device_mesh(run.device.type, (size,))
    else:
        mesh = init_device_mesh(run.device.type, (size // 2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "tp":
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["inner"], plan)
        mesh, group = mesh["outer"], mesh["outer"].get_group()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return group


def die_in_a_message(options, rank):
    message = torch.full([2**28], rank == 0)
    if rank == 0:
        dist.send(message, 1)
    elif rank == 1:
        arriving = dist.irecv(message, 0)
        while not message[0]:
            pass
        maybe_fail(options, rank, None, "message")
        arriving.wait()


def whole(value):
    if isinstance(value, dict):
        return {key: whole(one) for key, one in value.items()}
    return gathered(value)


@regrow.resilient
def train(run, options):
    note(options, "entries", rank=run.rank, size=run.world_size, resuming=run.resuming)
    maybe_fail(options, run.rank, None, "setup")
    torch.manual_seed(100 * run.resuming)  # a newcomer's own weights must not count
    model = Net(options.width).to(run.device)
    group = shard(model, options.layout, run)
    wrapped = nn.parallel.DistributedDataParallel(model) if options.layout == "ddp" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=False)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9], 0.3)
    ema = Ema(model.head.weight)
    scaler = torch.amp.GradScaler(run.device.type, 2.0**18, growth_interval=3, enabled=options.amp)
    data = run.data(Samples(53), global_batch=20, micro_batch=4, group=group)

    def score(batch):
        return {"loss": nn.functional.cross_entropy(model(batch[1]), batch[2])}

    kinds = {"data": data, "model": wrapped, "optimizer": optimizer, "scaler": scaler}
    for step in run.steps(options.steps, state={"schedule": schedule, "ema": ema}, **kinds):
        if options.until_told and told_to_finish(options):
            break
        maybe_fail(options, run.rank, step.number, "start")
        if step.number == options.cut_message and not run.resuming:
            die_in_a_message(options, run.rank)
        if options.evaluate and step.number % 3 == 0:
            scored = run.evaluate(Samples(23), score, micro_batch=3)
            run.state.setdefault("scores", []).append(scored["loss"])
        optimizer.zero_grad()
        for _, x, y in step.micro_batches():
            with torch.autocast(run.device.type, torch.float16, enabled=options.amp):
                losses = nn.functional.cross_entropy(wrapped(x), y, reduction="none")
            counted = y > 0
            loss = (losses * counted).sum() / counted.sum()
            maybe_fail(options, run.rank, step.number, "forward")
            step.backward(
                loss * (torch.nan if step.number in options.poisoned else 1), counted.sum()
            )
            maybe_fail(options, run.rank, step.number, "backward")
        note(
            options, "samples", rank=run.rank, step=step.number, port=os.environ.get("MASTER_PORT")
        )
        maybe_fail(options, run.rank, step.number, "reduced")
        scaler.unscale_(optimizer)
        if options.layout != "tp" and not options.amp:  # torch cannot clip across two meshes
            nn.utils.clip_grad_norm_(model.parameters(), 50.0)
        scaler.step(optimizer)
        scaler.update()
        maybe_fail(options, run.rank, step.number, "stepped")
        if options.log_collective:
            dist.all_reduce(torch.ones(1))
        schedule.step()
        ema.weight.lerp_(model.head.weight.detach(), 0.1)
        run.state["step"], run.state["loss"] = step.number, step.loss
    maybe_fail(options, run.rank, None, "end")
    result = {
        "model": whole(model.state_dict()),
        "optimizer": whole(dict(sorted(optimizer.state_dict()["state"].items()))),
        "ema": whole(ema.weight),
        "lr": optimizer.param_groups[0]["lr"],
        "scale": scaler.get_scale(),
        "values": dict(run.state),
    }
    if run.rank == 0:
        torch.save(result, Path(options.out, "result.pt"))


def main(text):
    train(Options(**json.loads(text)))


if __name__ == "__main__":
    main(sys.argv[1])
