"""Collectives inside the micro-batch loop, each checked against a plain loop under DDP."""

import gc
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel

import regrow
from passes import Lbfgs, plain, sharded, train
from regrow.core.common.errors import BadInput

SAMPLES = torch.randn(44, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
GLOBAL_BATCH, MICRO_BATCH, STEPS = 16, 4, 4


class Logged(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 4, dtype=torch.float64)
        self.register_buffer("codes", torch.randn(3, 4, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.loss(super().forward(x))

    def loss(self, z):
        all_reduce(z.detach().sum())
        return z.square().mean()


class Codebook(Logged):
    def loss(self, z):
        hot = torch.eye(3).double()[torch.cdist(z.detach(), self.codes).argmin(1)]
        loss, sums, counts = (z - hot @ self.codes).square().mean(), hot.T @ z.detach(), hot.sum(0)
        all_reduce(sums)
        all_reduce(counts)
        self.codes.lerp_(sums / counts.clamp(min=1)[:, None], 0.1)
        self.seen.add_(counts.sum())
        return loss


class Contrastive(Logged):
    def loss(self, z):
        others = torch.cat(differentiable.all_gather(z.tanh()))
        labels = torch.arange(len(z)) + len(z) * dist.get_rank()
        return nn.functional.cross_entropy(z @ others.T, labels)


def compiled(net):
    return torch.compile(net, backend="aot_eager", fullgraph=True)


def whole(net):
    state = net.state_dict()
    return {
        k: one.full_tensor() if hasattr(one, "full_tensor") else one for k, one in state.items()
    }


def under_ddp(kind):
    model = DistributedDataParallel(net := kind())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for number in range(STEPS):
        own = SAMPLES.split(GLOBAL_BATCH)[number % 2].chunk(2)[dist.get_rank()]
        optimizer.zero_grad()
        for turn, x in enumerate(own.split(MICRO_BATCH)):
            with nullcontext() if turn else model.no_sync():
                (model(x) / 2).backward()
        optimizer.step()
    return whole(net)


@regrow.resilient
def under_regrow(run, kind, wrap, dataset=SAMPLES, total=STEPS, **options):
    model = wrap(net := kind())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH, "shuffle": False}
    data = run.data(dataset, **sizes, **options)
    try:
        for step in run.steps(total, data=data, model=model, optimizer=optimizer):
            for x in step.micro_batches():
                step.backward(model(x))
            optimizer.step()
    except BadInput as refusal:
        return run.step, str(refusal)
    return whole(net)


def assert_refused_at_once(why, *arguments, **options):
    done, said = under_regrow(*arguments, **options)
    assert done == 0
    assert why in said
    assert "drop_last=True and a global_batch that is a multiple of 8" in said


class LbfgsOnItsOwnLoss(Lbfgs):
    def one_pass(self, step, loss=None):
        for x in step.micro_batches():
            step.backward(last := self.loss(x))
        return last


def main():
    """For 2 ranks. An epoch's last step has 3 micro-batches."""
    gc.freeze()
    dist.init_process_group("gloo")
    for kind in (Codebook, Contrastive):
        expected = under_ddp(kind)
        assert expected["seen"] == (STEPS * GLOBAL_BATCH if kind is Codebook else 0)
        for wrap in (plain, DistributedDataParallel, sharded):
            torch.testing.assert_close(under_regrow(kind, wrap, drop_last=True), expected)
    assert under_regrow(Codebook, compiled, drop_last=True)["seen"] == STEPS * GLOBAL_BATCH
    assert under_regrow(Codebook, plain, SAMPLES[:30])["seen"] == 60  # a short micro-batch
    assert under_regrow(Codebook, plain, total=2)["seen"] == 32  # it ends before the short step
    assert "weight" in under_regrow(Logged, sharded)  # padding does no harm to a log
    for wrap in (plain, compiled, DistributedDataParallel):
        assert_refused_at_once("3 micro-batches for 2 ranks", Codebook, wrap)
    assert_refused_at_once("of 4 and 2 samples", Contrastive, plain, SAMPLES[:30])
    assert_refused_at_once("a stream can end", Codebook, plain, lambda *_: SAMPLES, shards=1)
    with pytest.raises(BadInput, match=r"Return step\.loss"):
        train(LbfgsOnItsOwnLoss)
    assert_refused_at_once("3 micro-batches for 2 ranks", Codebook, sharded)
    dist.barrier()
