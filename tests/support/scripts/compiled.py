"""A model under torch.compile, which notes at each step how much its process has compiled.

Its one argument is a JSON object of `Options`.
"""

import dataclasses
import json
import sys
import weakref
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regrow
import trainer
from regrow.training.state.shards import gathered


@dataclasses.dataclass
class Options:
    out: str
    wrapper: str = "plain"  # or ddp, or fsdp
    backend: str = "inductor"
    steps: int = 12
    until_told: bool = False
    faults: list = dataclasses.field(default_factory=list)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(x).tanh(), 0.1))


def build(run, options):
    torch.manual_seed(0)
    net = nn.Sequential(Block(), Block()).to(run.device)
    if options.wrapper == "plain":
        return net, torch.compile(net, backend=options.backend)
    if options.wrapper == "ddp":
        return net, torch.compile(nn.parallel.DistributedDataParallel(net), backend=options.backend)
    mesh = init_device_mesh(run.device.type, (run.world_size,))
    for block in net:
        block.compile(backend=options.backend)
        fully_shard(block, mesh=mesh)
    return net, fully_shard(net, mesh=mesh)


def compiled():
    return {
        "frames": counters["frames"]["total"],
        "graphs": counters["stats"]["unique_graphs"],
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
    }


earlier_weights = weakref.WeakValueDictionary()


@regrow.resilient
def train(run, options):
    trainer.note(options, "entries", rank=run.rank, old_weights=len(earlier_weights))
    net, model = build(run, options)
    earlier_weights.update({id(one): one for one in net.parameters()})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)
    samples = torch.randn(96, 12, generator=torch.Generator().manual_seed(1))
    data = run.data(samples, global_batch=24, micro_batch=4)
    for step in run.steps(options.steps, data=data, model=model, optimizer=optimizer):
        if options.until_told and trainer.told_to_finish(options):
            break
        optimizer.zero_grad()
        for x in step.micro_batches():
            step.backward(model(x).square().mean())
            trainer.maybe_fail(options, run.rank, step.number, "backward")
        optimizer.step()
        run.state["step"] = step.number
        trainer.note(options, "compiled", step=step.number, **compiled())
    weights = [gathered(one) for one in net.parameters()]
    if run.rank == 0:
        result = {"weights": [one.detach() for one in weights], "step": run.state["step"]}
        torch.save(result, Path(options.out, "result.pt"))


def main(text):
    train(Options(**json.loads(text)))


if __name__ == "__main__":
    main(sys.argv[1])
