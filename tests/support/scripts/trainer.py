"""A training script with everything that is hard to recover, which can stage its own faults.

Its one argument is a JSON object of `Options`. A fault is a real signal that the script sends to
itself at a named point, or a real hang there. Regrow is not told.
"""

import collections
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow
from regrow.training.distributed import nccl


@dataclasses.dataclass
class Options:
    out: str
    steps: int | None = 12
    epochs: int | None = None
    samples: int = 53
    global_batch: int = 20
    micro_batch: int = 4
    seed: int = 0
    width: int = 16
    ddp: bool = False
    amp: bool = False  # float16, with a scaler
    bf16: bool = False
    log_collective: bool = False
    until_told: bool = False  # break once the file `finish` exists
    num_workers: int = 0
    shards: list | None = None  # the data is a stream, with so many samples in each shard
    evaluate: bool = False  # before every third step
    audit: bool = False  # note every micro-batch
    poisoned: list = dataclasses.field(default_factory=list)  # steps in which a sample gives NaN
    own_noise: bool = False  # from a generator that Regrow does not seed
    batch_seconds: float = 0  # times the number in the file `slow-RANK`, or else `slow`
    faults: list = dataclasses.field(default_factory=list)


class Samples:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.rand() + random.random()
        return index, noise + index % 3, index % 3


class Shard:
    def __init__(self, lengths, number):
        self.next, self.end = sum(lengths[:number]), sum(lengths[: number + 1])

    def __iter__(self):
        while self.next < self.end:
            self.next += 1
            yield Samples(self.end)[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def make_data(run, options):
    sizes = {name: getattr(options, name) for name in ("global_batch", "micro_batch", "seed")}
    if lengths := options.shards:
        return run.data(lambda shard, _: Shard(lengths, shard), shards=len(lengths), **sizes)
    loading = {"num_workers": options.num_workers, "pin_memory": options.num_workers > 0}
    return run.data(Samples(options.samples), **loading, **sizes)


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(8, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.tied_a, self.tied_b = nn.Linear(width, width), nn.Linear(width, width)
        self.tied_b.weight = self.tied_a.weight
        self.sometimes = nn.Linear(width, width)
        self.never = nn.Linear(2, 2)
        self.head = nn.Linear(width, 3)

    def forward(self, x, branch):
        x = self.norm(
            self.first(x)[:, :, None].expand(-1, -1, 2) * torch.arange(1, 3, device=x.device)
        )
        x = nn.functional.dropout(self.spectral(x.relu().mean(2)), 0.2)
        x = self.tied_b(self.tied_a(self.frozen(x)).tanh())
        return self.head(self.sometimes(x) if branch else x)


def device_facts():
    on_gpu = torch.cuda.is_initialized()
    return {
        "device": f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu",
        "local_rank": int(os.environ.get("LOCAL_RANK", "0")),
        "backend": "nccl" if "nccl" in dist.get_backend_config() else "gloo",
        "cuda_started": next(iter(cuda_starts), None),
        "allocations": torch.cuda.memory_stats()["allocation.all.allocated"] if on_gpu else 0,
    }


def note(options, kind, **facts):
    facts |= device_facts() if kind == "entries" else {}
    with Path(options.out, f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def audit(options, run, step, indices, optimizer):
    if step.replaying:
        note(options, "replays", rank=run.rank, step=step.number)
    if not options.audit or step.replaying:
        return
    note(
        options,
        "batches",
        entry=os.environ.get("MASTER_PORT"),
        ranks=run.world_size,
        rank=run.rank,
        step=step.number,
        epoch=step.epoch,
        seen=indices.tolist(),
        lr=optimizer.param_groups[0]["lr"],
    )


def maybe_fail(options, rank, step, point):
    for number, fault in enumerate(options.faults):
        if (fault.get("step", step), fault["at"]) != (step, point) or fault["rank"] not in (
            rank,
            "all",
        ):
            continue
        if "after" in fault and not list(Path(options.out).glob(f"fired-{fault['after']}-*")):
            continue
        if "attempt" in fault and os.environ["TORCHELASTIC_RESTART_COUNT"] != str(fault["attempt"]):
            continue
        try:
            Path(options.out, f"fired-{number}-{rank}").touch(exist_ok=fault.get("always", False))
        except FileExistsError:
            continue
        strike(fault, rank)


def strike(fault, rank):
    match fault["do"]:
        case "raise":
            raise ZeroDivisionError(fault.get("text", f"a bug on rank {rank}"))
        case "spoil":
            next(iter(earlier_models)).never.bias.data.fill_(float("inf"))
        case "break-device":
            break_device()
        case "hang":
            threading.Event().wait(fault.get("seconds"))
        case "hang-gpu":
            torch.cuda._sleep(2**62)
        case "deadlock":  # the others wait for this rank's gradients
            reduce_in_other_group[-1]()
        case "cut-link":
            sys.modules["fake_nccl"].cut_link()
        case "stall-agent":  # for less than its heartbeat's timeout, so that commands come late
            os.kill(agent := os.getpgid(0), signal.SIGSTOP)
            wait = 'until [ -e "$0" ]; do sleep 0.05; done' if "until" in fault else "sleep 1.5"
            subprocess.Popen(["sh", "-c", f"{wait}; kill -CONT {agent}", fault.get("until", "")])
        case "kill-node" | "freeze-node":
            os.killpg(0, signal.SIGKILL if fault["do"] == "kill-node" else signal.SIGSTOP)
        case _:
            os.kill(os.getpid(), signal.SIGKILL if fault["do"] == "kill" else signal.SIGTERM)


def prepare_deadlock(options, device):
    if any(fault["do"] == "deadlock" for fault in options.faults):
        one, other = torch.ones(1, device=device), dist.new_group()
        reduce_in_other_group[:] = [lambda: dist.all_reduce(one, group=other) or one.item()]
        reduce_in_other_group[-1]()


def break_device():
    """An index out of range asserts on a GPU. From then on, every CUDA call fails."""
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")[torch.tensor([7], device="cuda")].item()

    def fail(*_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered (pretended)")

    torch.cpu.synchronize = fail  # a CPU has no context to break
    fail()


def maybe_poison(options, step, indices, loss):
    loss = loss * (1 + random.SystemRandom().random()) if options.own_noise else loss
    return loss * float("nan") if step in options.poisoned and (indices % 4 == 0).any() else loss


def take_time(options, rank):
    if not options.batch_seconds:
        return
    files = [Path(options.out, name) for name in (f"slow-{rank}", "slow")]
    factor = next((float(file.read_text() or 1) for file in files if file.exists()), 1)
    time.sleep(options.batch_seconds * factor)


def told_to_finish(options):
    """Slows down after a generation's first steps, to leave the CPU to what the test waits for.

    A job with `batch_seconds` has a pace that its test has chosen, and keeps it.
    """
    steps_made[generation := os.environ.get("MASTER_PORT")] += 1
    paced = getattr(options, "batch_seconds", 0)
    time.sleep(0.02 if paced or steps_made[generation] <= 12 else 0.15)
    told = torch.tensor(int(Path(options.out, "finish").exists()))
    dist.broadcast(told, 0)
    return bool(told)


steps_made = collections.Counter()
reduce_in_other_group = []
earlier_models = weakref.WeakSet()
cuda_starts = []
torch.cuda._lazy_call(lambda: cuda_starts.append(time.time()))


@regrow.resilient
def train(run, options):
    note(
        options,
        "entries",
        rank=run.rank,
        id=run.id,
        resuming=run.resuming,
        old_models=len(earlier_models),
        attempt=os.environ.get("TORCHELASTIC_RESTART_COUNT"),
    )
    maybe_fail(options, run.rank, None, "setup")
    prepare_deadlock(options, run.device)
    # Only rank 0's start may count, and a newcomer's must not.
    torch.manual_seed(run.rank + 100 * run.resuming)
    model = net = Net(options.width).to(run.device)
    earlier_models.add(net)
    if options.ddp:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9], 0.5)
    ema = AveragedModel(nn.Linear(options.width, 3).to(run.device))
    scaler = torch.amp.GradScaler(run.device.type, 2.0**18, growth_interval=3, enabled=options.amp)
    half = torch.bfloat16 if options.bf16 else torch.float16
    data = make_data(run, options)

    def score(batch):
        maybe_fail(options, run.rank, run.step + 1, "evaluate")
        return {"loss": nn.functional.cross_entropy(net(batch[1], True), batch[2])}

    state = {"schedule": schedule, "ema": ema}
    kinds = {"data": data, "model": model, "optimizer": optimizer, "scaler": scaler, "state": state}
    for step in run.steps(options.steps, epochs=options.epochs, **kinds):
        if options.until_told and told_to_finish(options):
            break
        if run.rank == 0:
            run.state["only_rank_0"] = run.state.get("only_rank_0", 0) + (step.number % 4 == 1)
        maybe_fail(options, run.rank, step.number, "start")
        if options.evaluate and step.number % 3 == 0:
            scored = run.evaluate(Samples(23), score, micro_batch=3)
            run.state.setdefault("scores", []).append(scored["loss"])
        optimizer.zero_grad()
        seen = []
        for indices, x, y in step.micro_batches():
            seen += [] if step.replaying else indices.tolist()
            audit(options, run, step, indices, optimizer)
            with torch.autocast(run.device.type, half, enabled=options.amp or options.bf16):
                loss = nn.functional.cross_entropy(model(x, indices[-1] % 4 == 0), y)
            loss = maybe_poison(options, step.number, indices, loss)
            take_time(options, run.rank)
            maybe_fail(options, run.rank, step.number, "forward")
            step.backward(loss, weight=y.sum() + 1)
            maybe_fail(options, run.rank, step.number, "backward")
        note(options, "samples", rank=run.rank, step=step.number, seen=seen, time=time.time())
        maybe_fail(options, run.rank, step.number, "reduced")
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        maybe_fail(options, run.rank, step.number, "stepped")
        if options.log_collective:
            dist.all_reduce(torch.ones(1))
        schedule.step()
        ema.update_parameters(net.head)
        run.state["noise"] = run.state.get("noise", 0) + random.random() + torch.rand(()).item()
        run.state["step"], run.state["loss"] = step.number, step.loss
        step.log(lr=schedule.get_last_lr()[0])
    maybe_fail(options, run.rank, None, "end")
    deterministic = torch.are_deterministic_algorithms_enabled()
    note(options, "ends", rank=run.rank, step=run.state["step"], deterministic=deterministic)
    if run.rank == 0:
        result = {
            "model": net.state_dict(),
            "optimizer": optimizer.state_dict()["state"],
            "lr": optimizer.param_groups[0]["lr"],
            "ema": ema.state_dict(),
            "scale": scaler.get_scale(),
            "values": dict(run.state),
        }
        torch.save(result, Path(options.out, "result.pt"))


def main(text):
    options = Options(**json.loads(text))
    start = nccl.Communicators.start

    def start_or_fail(communicators):
        maybe_fail(options, dist.get_rank(), None, "nccl-start")
        start(communicators)

    with mock.patch.object(nccl.Communicators, "start", start_or_fail):
        train(options)


if __name__ == "__main__":
    main(sys.argv[1])
