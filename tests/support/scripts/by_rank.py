"""Loops that keep something different on each rank."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from reentry import Keeping, basics, enter, learn, state_after
from regrow.core.common.errors import BadInput
from regrow.training.checkpoint.restore_sources import ReplicaSource
from regrow.training.runtime.session import Session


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


class Recurrent(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.hidden, self.mask, self.copies = None, None, copies

    def forward(self, x):
        if self.mask is None or len(self.mask) < 200 + dist.get_rank():  # a cache, large and unlike
            self.mask = torch.ones(200 + dist.get_rank(), 200)
        out = x * self.mask[0, 0] + (0 if self.hidden is None else self.hidden.mean(0))
        self.hidden = out.detach().repeat(self.copies, 1)
        return out


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.zeros(5000, 4)

    def forward(self, x):
        out = x + self.keys.mean(0)
        self.keys[: len(x)] = x.detach()
        return out


class Caches(nn.Module):
    """Each tensor is large and differs by rank, and none carries anything from step to step."""

    def __init__(self):
        super().__init__()
        self.asked, self.aliased, self.grown = None, None, torch.ones(1, 200)
        self.scratch = torch.zeros(5000, 4)

    def is_stale(self, rows):
        return self.asked is None or len(self.asked) < rows

    def forward(self, x):
        rows = 200 + len(x) + dist.get_rank()
        if self.is_stale(rows):
            self.asked = torch.ones(rows, 200)
        table = self.aliased
        if table is None or len(table) < rows:
            self.aliased = torch.ones(rows, 200)
        if len(self.grown) < rows:
            self.grown = torch.cat([self.grown, torch.ones(rows - len(self.grown), 200)])
        self.scratch[: len(x)] = x.detach()
        gain = self.asked[0, 0] * self.aliased[0, 0] * self.grown[0, 0]
        return x * gain + self.scratch[: len(x)]


class Meter:
    def update(self, value):
        self.last = value


def logs_an_average_on_rank_zero(run):
    model, optimizer, given = basics(run)
    avg_lr = Meter()
    for step in run.steps(4, **given):
        learn(step, model, optimizer)
        if run.rank == 0:
            avg_lr.update(optimizer.param_groups[0]["lr"])
    return model.state_dict()


def remembers_its_batches(run, make):
    model, optimizer, given = basics(run, nn.Sequential(nn.Linear(4, 4), make()))
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
    return model.state_dict()


def averages_late_on_rank_zero(run):
    model, optimizer, given = basics(run)
    ema = torch.optim.swa_utils.AveragedModel(model)
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if run.rank == 0 and step.number > 5:
            ema.update_parameters(model)


def check_tensors_in_attributes():
    def small(run):
        return remembers_its_batches(run, lambda: Recurrent(copies=8))

    heads = [state_after(small, 3)]
    dist.broadcast_object_list(heads, 0)
    healed, calm = enter(small, Keeping(ReplicaSource(heads[0]))), enter(small, Session())
    torch.testing.assert_close(healed, calm, rtol=0, atol=0)
    with pytest.raises(BadInput, match=r"`model\.1\.hidden` differs between the ranks"):
        enter(remembers_its_batches, Keeping(fail_after=2), make=lambda: Recurrent(copies=5000))
    with pytest.raises(BadInput, match=r"`model\.1\.keys` differs between the ranks"):
        enter(remembers_its_batches, Keeping(fail_after=2), make=Bank)
    with pytest.raises(BadInput, match="`ema` is a copy of the weights that only one rank"):
        enter(averages_late_on_rank_zero, Keeping(fail_after=1))
    assert enter(remembers_its_batches, Keeping(), make=Caches)
    assert enter(logs_an_average_on_rank_zero, Keeping())


def check():
    dist.init_process_group("gloo")
    heads = [state_after(keeps_its_own, 3)]
    dist.broadcast_object_list(heads, 0)
    healed, calm = (
        enter(keeps_its_own, Keeping(ReplicaSource(heads[0]))),
        enter(keeps_its_own, Session()),
    )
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
    check_tensors_in_attributes()
    dist.destroy_process_group()
