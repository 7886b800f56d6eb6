"""Loops that make it hard to send gradients early, each checked against a plain sum in the tree."""

import copy
import gc
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrow
import trainer
from regrow.core.data import sum_tree
from regrow.training.distributed import transfer
from regrow.training.reduction import exact, exchange

MICRO_BATCH = 2
STEPS = 2


def use_small_buckets(tagged):
    """Without tags, gloo carries the collectives that NCCL would."""
    exact.BUCKET_BYTES = 256
    exchange.has_tags = lambda: tagged


def run_trainer(text, tagged):
    use_small_buckets(tagged)
    trainer.main(text)


class Summed(torch.autograd.Function):
    """Has a collective in its backward pass."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        log()
        return gradient


def log():
    dist.all_reduce(one := torch.ones(1))
    assert one == dist.get_world_size()


class Loop:
    """The ordinary case. `index` is the micro-batch's."""

    late_changes = False

    def loss(self, layers, x, index):
        for layer in layers:
            x = layer(x).tanh()
        return x.square().mean()

    def weight(self, index):
        return index + 0.7

    def before_step(self, layers, number):
        pass

    def after_backward(self, layers, x, index):
        pass

    def collective(self, turn):
        pass


class OtherOrdersAndUnusedLayers(Loop):
    def loss(self, layers, x, index):
        turned = [*layers[index % 4 :], *layers[: index % 4]]
        return super().loss(turned[: 4 - index % 3], x, index)


class NoWeight(Loop):
    def loss(self, layers, x, index):
        return super().loss(layers, x, index) * (1 if self.weight(index) else float("nan"))

    def weight(self, index):
        return 1 - index % 2


class FrozenAndThawed(Loop):
    def before_step(self, layers, number):
        for at, layer in enumerate(layers):
            layer.requires_grad_(at != number)


class Checkpointed(Loop):
    def loss(self, layers, x, index):
        x = x.clone().requires_grad_()
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return x.square().mean()


class SharedAndCheckpointed(Checkpointed):
    late_changes = True

    def loss(self, layers, x, index):
        return super().loss([layers[-1], *layers], x, index)


class ClampedThroughData(Loop):
    late_changes = True

    def after_backward(self, layers, x, index):
        layers[-1].weight.grad.data.clamp_(-0.01, 0.01)


class ReplacedOnOneRank(Loop):
    late_changes = True

    def after_backward(self, layers, x, index):
        if index >= 5:
            layers[-1].bias.grad = None
            layers[-2].bias.grad = layers[-2].bias.grad * 2


class SecondBackward(Loop):
    late_changes = True

    def loss(self, layers, x, index):
        return super().loss(layers[:-1], x, index)

    def after_backward(self, layers, x, index):
        layers[-1](x).mean().backward()


class Logged(Loop):
    def after_backward(self, layers, x, index):
        nn.utils.get_total_norm([one.grad for one in layers.parameters()])

    def collective(self, turn):
        if turn == 0:
            log()


class CollectiveInBackward(OtherOrdersAndUnusedLayers):
    def loss(self, layers, x, index):
        return super().loss(layers, Summed.apply(x.clone().requires_grad_()), index)


class Compiled(Loop):
    def loss(self, layers, x, index):
        return torch.compile(Loop().loss, backend="aot_eager")(layers, x, 0)


def expected_gradients(loop, layers, batches):
    rows = {}
    for index, x in enumerate(batches):
        layers.zero_grad()
        x = x.clone()  # a product can round otherwise at another address
        loop.loss(layers, x, index).backward()
        loop.after_backward(layers, x, index)
        weight = loop.weight(index)
        rows[range(index, index + 1)] = [torch.tensor(float(weight))] + [
            one.grad * weight if weight and one.grad is not None else torch.zeros_like(one)
            for one in layers.parameters()
        ]
    weight, *sums = sum_tree.finish(range(len(batches)), rows, torch._foreach_add)
    return [one / weight.item() for one in sums]


@regrow.resilient
def check(run, loop, count, *, early):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(9, 9) for _ in range(4))
    samples = torch.randn(count * MICRO_BATCH, 9)
    optimizer = torch.optim.SGD(layers.parameters(), 0.1)
    data = run.data(samples, global_batch=len(samples), micro_batch=MICRO_BATCH, shuffle=False)
    owned, send = sum_tree.share(count, run.rank, run.world_size), exchange.GradientExchange.send
    for step in run.steps(STEPS, data=data, model=layers, optimizer=optimizer):
        loop.before_step(layers, step.number)
        in_backward = []

        def noting(*arguments, in_backward=in_backward):
            in_backward.append(torch._C._current_graph_task_id() >= 0)
            send(*arguments)

        with mock.patch.object(exchange.GradientExchange, "send", noting):
            for turn, x in enumerate(step.micro_batches()):
                step.backward(loop.loss(layers, x, owned[turn]), loop.weight(owned[turn]))
                loop.after_backward(layers, x, owned[turn])
                loop.collective(turn)
        with mock.patch(f"{__name__}.log"):
            wanted = expected_gradients(loop, copy.deepcopy(layers), samples.split(MICRO_BATCH))
        for one, gradient in zip(layers.parameters(), wanted, strict=True):
            found = torch.zeros_like(one) if one.grad is None else one.grad
            assert torch.equal(found, gradient), (type(loop).__name__, count, step.number)
        if type(loop) in (Loop, Checkpointed, Logged, Compiled):
            assert any(in_backward) == (early and bool(owned)), (type(loop).__name__, count)
        if loop.late_changes and step.number > 1:
            assert not any(in_backward)
        optimizer.step()


def main(tagged):
    """For 3 ranks."""
    use_small_buckets(tagged)
    gc.freeze()  # or each loop would search all of torch for a DDP wrapper
    dist.init_process_group("gloo")
    for count in (1, 2, 3, 7):
        check(Loop(), count, early=tagged or count == 3)
    for count in (6, 7):
        for loop in Loop.__subclasses__():
            if loop is not Compiled:
                check(loop(), count, early=tagged or count == 6)
        check(SharedAndCheckpointed(), count, early=False)
    if tagged:
        check(CollectiveInBackward(), 6, early=True)
    dist.destroy_process_group()


def compiled():
    use_small_buckets(tagged=True)
    check(Compiled(), 4, early=True)


def small_sum(fan_out):
    transfer._FAN_OUT = fan_out
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    rank_info = exchange.RankInfo(rank, size, torch.device("cpu"))
    for scale in (1, 3):
        total = exchange.sum_small(torch.tensor([scale * 2.0**rank]), rank_info)
        assert total == scale * (2**size - 1)
    dist.barrier()
