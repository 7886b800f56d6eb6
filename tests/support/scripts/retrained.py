"""Learns the number in its data file, a little at a time. Other files beside it stage trouble."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow

CONTROLS = Path(os.environ["CONTROLS"])


class Shadow:
    """An average that is no module, as most hand-written ones are not."""

    def __init__(self):
        self.saved = {"weights": None}

    def state_dict(self):
        return self.saved

    def load_state_dict(self, saved):
        self.saved = saved


@regrow.resilient
def train(run):
    target = float(Path(run.data_path, "target").read_text())
    model = nn.Linear(1, 1, bias=False)
    model.register_parameter("tied", model.weight)
    nn.init.zeros_(model.weight)
    average, shadow = AveragedModel(model), Shadow()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, maximize=(CONTROLS / "worse").exists())
    data = run.data(torch.ones(8, 1), global_batch=4, micro_batch=2)
    with (CONTROLS / "entries").open("a") as entries:
        print(run.init_from and run.init_from.is_dir(), file=entries)
    for step in run.steps(
        9, data=data, model=model, optimizer=optimizer, state={"average": average, "shadow": shadow}
    ):
        if step.number == 3:
            (CONTROLS / "reached").touch()
            while (CONTROLS / "hold").exists():
                time.sleep(0.05)
            assert not (CONTROLS / "bug").exists()
        optimizer.zero_grad()
        for x in step.micro_batches():
            step.backward((model(x) - target).square().mean())
        optimizer.step()
        average.update_parameters(model)
        if step.number == 2:
            shadow.saved = {"weights": [model.weight.detach().clone()]}
        if step.number == 4:
            step.log(error=(model.weight - target).abs())
            break
    run.log(average_error=(average.module.weight + shadow.saved["weights"][0] - 2 * target).abs())


train()
