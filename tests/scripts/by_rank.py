"""Loops that keep something different on each rank."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from reentry import Keeping, basics, enter, state_after
from regrow.core.errors import BadInput
from regrow.training.host import Host
from regrow.training.starts import Held


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.avg = 1.0

    def forward(self, error):
        loss = error.square().mean()
        self.avg = 0.5 * self.avg + 0.5 * loss.item()
        return loss / self.avg


class Pool:
    def __init__(self, copies):
        self.images, self.copies = [], copies

    def query(self, x):
        self.images.append(x.detach().repeat(self.copies, 1))
        return random.choice(self.images)[: len(x)]


def keeps_its_own(run, copies=1):
    model, optimizer, given = basics(run)
    criterion, pool = Balanced(), Pool(copies)
    for step in run.steps(8, **given):
        for x in step.micro_batches():
            step.backward(criterion(model(x) - pool.query(x)))
        optimizer.step()
    return model.state_dict()


def check():
    dist.init_process_group("gloo")
    heads = [state_after(keeps_its_own, 3)]
    dist.broadcast_object_list(heads, 0)
    healed, calm = enter(keeps_its_own, Keeping(Held(heads[0]))), enter(keeps_its_own, Host())
    torch.testing.assert_close(healed, calm, rtol=0, atol=0)
    with pytest.raises(BadInput, match=r"`pool\.images.*differs between the ranks"):
        enter(keeps_its_own, Keeping(fail_after=2), copies=2000)
    dist.destroy_process_group()
