"""A loop that is asked to stop a hundred times, each time by a real signal to one rank."""

import os
import random
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from regrow.training.api.run import Run
from regrow.training.distributed.process_group import RankInfo
from regrow.training.runtime.session import Session

TRIALS = 100


class Stopped(BaseException):
    pass


class SignalledSession(Session):
    keeps_state = True
    stop_wanted = False

    def flags(self, step):
        return super().flags(step)._replace(stop=self.stop_wanted)

    def flags_agreed(self, step, flags):
        self.stop_agreed = flags.stop

    def _on_step_counted(self, state_ref, loss):
        if self.stop_agreed:
            raise Stopped(state_ref.captured.step)


def last_step(rank_info, victim, delay):
    session = SignalledSession()
    signal.signal(signal.SIGTERM, lambda *_: setattr(session, "stop_wanted", True))
    run, model = Run("id", Path(), rank_info, session), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = run.data(torch.ones(6, 1), global_batch=6, micro_batch=2)
    steps = run.steps(10**6, data=data, model=model, optimizer=optimizer)
    if rank_info.rank == victim:
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGTERM]).start()
    try:
        for step in steps:
            for x in step.micro_batches():
                step.backward(model(x).mean())
            optimizer.step()
    except Stopped as stopped:
        return stopped.args[0]
    raise AssertionError("the loop was not stopped")


def main(folder):
    dist.init_process_group("gloo")
    rank_info, chance = RankInfo(dist.get_rank(), 3, torch.device("cpu")), random.Random(0)
    steps = [
        last_step(rank_info, chance.randrange(3), chance.uniform(0, 0.03)) for _ in range(TRIALS)
    ]
    torch.save(steps, folder / f"{rank_info.rank}.pt")
    dist.barrier()
