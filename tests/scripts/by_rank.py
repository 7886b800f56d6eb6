"""Loops that keep something different on each rank."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from reentry import Keeping, basics, enter, learn, state_after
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


def keeps_the_best_on_rank_zero(run):
    model, optimizer, given = basics(run)
    best = None
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if run.rank == 0 and step.number == 6:
            best = copy.deepcopy(model.state_dict())
    return best


def keeps_the_best_where_told(run, keeps):
    model, optimizer, given = basics(run)
    best = None
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if keeps and step.number == 6:
            best = copy.deepcopy(model.state_dict())
    return best


def check():
    dist.init_process_group("gloo")
    heads = [state_after(keeps_its_own, 3)]
    dist.broadcast_object_list(heads, 0)
    healed, calm = enter(keeps_its_own, Keeping(Held(heads[0]))), enter(keeps_its_own, Host())
    torch.testing.assert_close(healed, calm, rtol=0, atol=0)
    with pytest.raises(BadInput, match=r"`pool\.images.*differs between the ranks"):
        enter(keeps_its_own, Keeping(fail_after=2), copies=2000)
    with pytest.raises(BadInput, match=r"`pool\.images.*differs between the ranks"):
        enter(keeps_its_own, Keeping(), copies=200)  # too large from step 6 on
    with pytest.raises(BadInput, match="`best` is a copy of the weights that only one rank"):
        enter(keeps_the_best_on_rank_zero, Keeping(fail_after=1))
    with pytest.raises(BadInput, match="`best` differs between the ranks"):
        enter(keeps_the_best_where_told, Keeping(), keeps=dist.get_rank() == 0)
    assert enter(keeps_the_best_where_told, Keeping(), keeps=True)
    dist.destroy_process_group()
