"""A script that lists nothing in `state`, and changes its model as it goes."""

import copy
import dataclasses
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow
import trainer

noise = np.random.default_rng(1)


@dataclasses.dataclass
class Options(trainer.Options):
    zero: bool = False
    lr: float = 0.01


class Shadow:
    def __init__(self, model):
        self.model, self.updates = model, 0
        self.weights = {name: one.detach().clone() for name, one in model.named_parameters()}

    def update(self):
        self.updates += 1
        for name, one in self.model.named_parameters():
            self.weights[name].data.lerp_(one.data, 1 / (self.updates + 1))


def make_optimizer(options, parameters):
    if not options.zero:
        return torch.optim.AdamW(parameters, lr=options.lr)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=options.lr)


@regrow.resilient
def train(run, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.0), nn.Tanh(), nn.Linear(16, 3))
    model[0].requires_grad_(False)
    optimizer = make_optimizer(options, list(model[3].parameters()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    ema, shadow = AveragedModel(model), Shadow(model)
    generator, dice = torch.Generator().manual_seed(1), random.Random(2)
    data = trainer.make_data(run, options)
    decay, unfrozen, best = 0.1, False, None
    losses, began = [], time.monotonic()
    for step in run.steps(options.steps, data=data, model=model, optimizer=optimizer):
        if options.until_told and trainer.told_to_finish(options):
            break
        trainer.maybe_fail(options, run.rank, step.number, "start")
        if step.number >= 3 and not unfrozen:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.003})
            model[1].p, unfrozen = 0.25, True
        decay *= 0.9
        for group in optimizer.param_groups:
            group["weight_decay"] = decay
        shift = torch.randn(8, generator=generator) + noise.normal() + dice.random()
        optimizer.zero_grad()
        for _, x, y in step.micro_batches():
            step.backward(nn.functional.cross_entropy(model(x + 0.1 * shift), y))
            trainer.maybe_fail(options, run.rank, step.number, "backward")
        optimizer.step()
        schedule.step()
        ema.update_parameters(model)
        shadow.update()
        if step.number == 4:
            best = copy.deepcopy(model.state_dict())
        losses.append(step.loss)
        took, began = time.monotonic() - began, time.monotonic()
        step.log(took=took, mean=sum(losses) / len(losses))
    result = {"step": run.step, "model": copy.deepcopy(model.state_dict()), "ema": ema.state_dict()}
    model.load_state_dict(best)
    result |= {"shadow": shadow.weights, "best": model.state_dict()}
    result["lr"] = [group["lr"] for group in optimizer.param_groups]
    if run.rank == 0:
        torch.save(result, Path(options.out, "result.pt"))


if __name__ == "__main__":
    train(Options(**json.loads(sys.argv[1])))
