"""A session needs neither `run.data` nor Regrow's gradient reduction."""

import torch

import unattended
from harness import Site

SCRIPT = """
import os, pathlib, signal, torch, torch.distributed as dist, regrow
from regrow.training.mesh import read_mesh
from regrow.training.parts import Parts

@regrow.resilient
def train(run):
    session = run._session
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    mesh = read_mesh(model, None, run._rank_info)
    state = session.register_state(Parts(model, optimizer, None, {}), mesh, run._values)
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
train()
"""


def test_a_plain_loop_over_a_session_recovers_to_the_same_weights(tmp_path):
    site = Site(tmp_path)
    job = site.script(SCRIPT, nodes=2)
    unattended.run(job)
    site.assert_nothing_left()
    exec(SCRIPT, {})
    restores = [(one["rung"], one["step"]) for one in job.events("state_restored")]
    assert restores == [("new", 0), ("in-process", 4)]
    assert job.checkpoints()[-1] == 8
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"2-{rank}.pt"), torch.load("1-0.pt"), rtol=0, atol=0)
