"""An ordinary DDP script, which knows nothing of Regrow. Its argument is a JSON object.

`at` maps "ATTEMPT:RANK:STEP" to what happens before that step: `kill`, `raise`, `hang` or seconds.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

BATCH = 12


class Net(nn.Sequential):
    hangs = False

    def forward(self, x):
        if self.hangs:
            threading.Event().wait()
        return super().forward(x)


def main(out, steps, at=(), resumes=True, divides=True, pause=0):
    dist.init_process_group("gloo")
    rank, size, saved = dist.get_rank(), dist.get_world_size(), Path(out, "saved.pt")
    torch.manual_seed(0)
    net, done = Net(nn.Linear(4, 4), nn.Linear(4, 1)), 0
    if resumes and saved.exists():
        done, weights = torch.load(saved)
        net.load_state_dict(weights)
    model = nn.parallel.DistributedDataParallel(net)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in net]
    for step in range(done + 1, steps + 1):
        if (key := f"{os.environ['TORCHELASTIC_RESTART_COUNT']}:{rank}:{step}") in at:
            Path(out, f"fired-{key}").touch()
            if at[key] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            assert at[key] != "raise"
            net.hangs = at[key] == "hang"
            time.sleep(0 if net.hangs else at[key])
        x = torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(step))
        x = x[rank::size] if divides else x
        model.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        if rank == 0 and step % 10 == 0:
            torch.save((step, net.state_dict()), partial := saved.with_suffix(".tmp"))
            partial.replace(saved)
            with Path(out, "sizes").open("a") as file:
                print(size, file=file)
        dist.barrier()
        time.sleep(pause)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
