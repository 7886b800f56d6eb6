"""Loops with several passes, optimizers and modules, which also run on a plain full batch."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.nn.parallel import DistributedDataParallel

import regrow

SAMPLES = torch.randn(22, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
GLOBAL_BATCH, MICRO_BATCH = 16, 3


class Loop:
    """`wrap` is for the model, and `noise` is how much it draws from torch's generator."""

    def __init__(self, wrap, noise=0.0):
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.Tanh(), nn.Dropout(noise), nn.Linear(6, 4)
        self.net, self.head = nn.Sequential(*layers).double(), nn.Linear(4, 1).double()
        self.state = {"head": self.head}
        self.prepare()
        self.model = wrap(self.net)
        self.optimizer = self.make_optimizer()

    def prepare(self):
        pass

    def make_optimizer(self):
        return torch.optim.SGD([*self.net.parameters(), *self.head.parameters()], 0.1, 0.9)

    def loss(self, x):
        return mse_loss(self.head(self.model(x)), x.sum(1, keepdim=True))

    def one_pass(self, step, loss=None):
        for x in step.micro_batches():
            step.backward((loss or self.loss)(x))
        return step.loss

    def body(self, step):
        self.optimizer.zero_grad()
        self.one_pass(step)
        self.optimizer.step()

    def weights(self):
        found = [*self.net.parameters(), *self.head.parameters(), *getattr(self, "bare", [])]
        whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in found]
        return torch.cat([one.detach().flatten() for one in whole])


class Temperature(Loop):
    """The second tensor is never used, and weight decay would show a gradient of zero."""

    def prepare(self):
        self.bare = [nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in range(2)]
        self.state["second"] = torch.optim.SGD(self.bare, 0.1, weight_decay=0.1)

    def body(self, step):
        self.one_pass(step, lambda x: self.loss(x * self.bare[0]))
        self.optimizer.step()
        self.state["second"].step()
        self.optimizer.zero_grad()
        self.state["second"].zero_grad()


class GroupsAddedLater(Loop):
    def prepare(self):
        self.net[0].requires_grad_(False)

    def make_optimizer(self):
        return torch.optim.SGD(self.net[3].parameters(), 0.1)

    def body(self, step):
        if step.number == 2:
            self.net[0].requires_grad_(True)
            self.head.zero_grad()
            for late in (self.net[0], self.head):
                self.optimizer.add_param_group({"params": list(late.parameters())})
        super().body(step)


class Gan(Loop):
    def make_optimizer(self):
        self.critic = self.head
        self.state["second"] = torch.optim.Adam(self.head.parameters(), 0.01)
        return torch.optim.Adam(self.net.parameters(), 0.01)

    def critic_loss(self, x):
        with torch.no_grad():
            fake = self.model(x)
        on_fake, on_real = self.critic(torch.cat([fake, x])).chunk(2)
        return (softplus(on_fake) + softplus(-on_real)).mean()

    def body(self, step):
        for _ in range(2):
            self.state["second"].zero_grad()
            self.one_pass(step, self.critic_loss)
            self.state["second"].step()
        self.optimizer.zero_grad()
        self.one_pass(step, lambda x: softplus(-self.critic(self.model(x))).mean())
        self.optimizer.step()


class GanWithTwoWrappers(Gan):
    def __init__(self, wrap, noise=0.0):
        super().__init__(wrap, noise)
        if isinstance(self.model, DistributedDataParallel):
            self.critic = wrap(self.head)


class Ppo(Loop):
    def body(self, step):
        with torch.no_grad():
            before = [self.head(self.model(x)) for x in step.micro_batches()]
        for _ in range(2):
            self.optimizer.zero_grad()
            for x, old in zip(step.micro_batches(), before, strict=True):
                ratio = (self.head(self.model(x)) - old).exp().clamp(0.9, 1.1)
                step.backward(-(ratio * x[:, :1]).mean())
            self.optimizer.step()


class Sam(Loop):
    def body(self, step):
        parameters = self.optimizer.param_groups[0]["params"]
        self.optimizer.zero_grad()
        self.one_pass(step)
        first = [one.grad for one in parameters]
        with torch.no_grad():
            for one, gradient in zip(parameters, first, strict=True):
                one.add_(gradient, alpha=0.05)
        self.optimizer.zero_grad()
        self.one_pass(step)
        with torch.no_grad():
            for one, gradient in zip(parameters, first, strict=True):
                one.sub_(gradient, alpha=0.05)
        self.optimizer.step()


class TwoLosses(Loop):
    def body(self, step):
        self.optimizer.zero_grad()
        self.one_pass(step)
        self.one_pass(step, lambda x: self.model(x).square().mean())
        self.optimizer.step()


class Lbfgs(Loop):
    def make_optimizer(self):
        parameters = [*self.net.parameters(), *self.head.parameters()]
        return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

    def body(self, step):
        def closure():
            self.optimizer.zero_grad()
            return self.one_pass(step)

        self.optimizer.step(closure)


LOOPS = (Loop, Temperature, GroupsAddedLater, Gan, GanWithTwoWrappers, Ppo, Sam, TwoLosses, Lbfgs)


def plain(model):
    return model


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


class PlainStep:
    def __init__(self, number):
        self.number = number

    def micro_batches(self):
        batches = SAMPLES.split(GLOBAL_BATCH)
        yield batches[(self.number - 1) % len(batches)]

    def backward(self, loss):
        loss.backward()
        self.loss = loss.item()


def without_regrow(kind, steps=3):
    loop = kind(plain)
    for number in range(1, steps + 1):
        loop.body(PlainStep(number))
    return loop.weights()


def steps_of(run, loop, total, *, stream):
    sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH, "shuffle": False}
    if stream:
        data = run.data(lambda shard, epoch: iter(SAMPLES), shards=1, **sizes)
    else:
        data = run.data(SAMPLES, **sizes)
    return run.steps(total, data=data, model=loop.model, optimizer=loop.optimizer, state=loop.state)


@regrow.resilient
def train(run, kind, wrap=plain, noise=0.0, *, stream=False):
    loop = kind(wrap, noise)
    for step in steps_of(run, loop, 3, stream=stream):
        loop.body(step)
    return loop.weights()


def with_noise():
    return [train(kind, noise=0.2, stream=stream) for kind in LOOPS for stream in (False, True)]


def check_on_ranks(alone):
    """`alone` is what `with_noise` has given in one process."""
    gc.freeze()  # or each loop would search all of torch for a DDP wrapper
    dist.init_process_group("gloo")
    assert [one.tolist() for one in with_noise()] == alone
    for kind in LOOPS:
        for wrap in (DistributedDataParallel, sharded)[: 1 if kind is Lbfgs else 2]:
            found = train(kind, wrap, stream=kind in (Gan, Sam))
            said = f"{kind.__name__} under {wrap.__name__}"
            torch.testing.assert_close(found, without_regrow(kind), rtol=0, atol=1e-9, msg=said)
    dist.barrier()


class Troubled:
    """A step whose second pass meets a lost worker or NaN, in certain steps."""

    def __init__(self, step, rank, out, faults):
        self._step, self._rank, self._out, self._faults = step, rank, out, faults
        self._passes = 0

    def __getattr__(self, name):
        return getattr(self._step, name)

    def micro_batches(self):
        self._passes += 1
        return self._step.micro_batches()

    def backward(self, loss):
        fault = self._faults.get(str(self.number)) if self._passes == 2 else None
        fired = self._out / f"fired-{self.number}"
        if self.replaying:
            (self._out / f"replayed-in-pass-{self._passes}").touch()
        elif fault == "kill" and self._rank == 1 and not fired.exists():
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        self._step.backward(loss * float("nan") if fault == "nan" and not self.replaying else loss)


@regrow.resilient
def train_through_faults(run, out, faults, stream):
    """Each step is made in the manner of a GAN, of PPO or with a closure, and one as SAM's."""
    loop = Gan(plain, noise=0.2)
    for step in steps_of(run, loop, 14, stream=stream):
        troubled = Troubled(step, run.rank, Path(out), faults)
        if step.number == 13:
            Sam.body(loop, troubled)
        elif step.number % 3 == 0:
            loop.optimizer.step(lambda: [loop.one_pass(troubled) for _ in range(2)])  # noqa: B023
        else:
            (Gan, Ppo)[step.number % 3 - 1].body(loop, troubled)
    if run.rank == 0:
        torch.save(loop.weights(), Path(out, "result.pt"))


if __name__ == "__main__":
    from regrow.training.health.audits import AuditSchedule

    AuditSchedule.is_due = lambda *_, **__: True  # they are otherwise 10 s apart
    train_through_faults(*json.loads(sys.argv[1]))
