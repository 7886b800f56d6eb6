"""A loop with its own data and all-reduce, which drives a session. Rank 1 dies in step 5."""

import os
import pathlib
import signal

import torch
import torch.distributed as dist

import regrow
from regrow.training.app_state.objects import AppState
from regrow.training.distributed.mesh import read_mesh


@regrow.resilient
def train(run):
    session = run._session
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    mesh = read_mesh(model, None, run._rank_info)
    state = session.register_state(AppState(model, optimizer, None, {}), mesh, run._values)
    for step in range(session.restore(state, 8).step + 1, 9):
        session.begin_step(step)
        if (run.rank, step) == (1, 5) and not (fired := pathlib.Path("fired")).exists():
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x) - x.sum(1, True)).square().mean().backward()
        for one in model.parameters():
            dist.all_reduce(one.grad.div_(run.world_size))
        session.before_update([optimizer])
        optimizer.step()
        session.end_step(state, step)
    session.save()
    torch.save(model.state_dict(), f"{run.world_size}-{run.rank}.pt")


if __name__ == "__main__":
    train()
