"""A step counts once every rank has left its body, so one rank's work is never skipped."""

import pytest
import torch

import without_prefect
from harness import Site, fault
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.training.checkpoint.memory.undo import UndoCopy
from regrow.training.state.snapshot import SnapshotRef
from saving import snapshot_at

SCRIPT = """
import json, os, pathlib, signal, torch, regrow
x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
dataset = torch.utils.data.TensorDataset(x, x.sum(1, True))

def die_once(run, name):
    if run.world_size > 1 and not (marker := pathlib.Path(f"fired-{name}")).exists():
        marker.touch()
        os.killpg(0, signal.SIGKILL)

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    data = run.data(dataset, global_batch=16, micro_batch=4)
    def score(batch):
        return {"loss": torch.nn.functional.mse_loss(model(batch[0]), batch[1])}
    for step in run.steps(12, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for batch in step.micro_batches():
            step.backward(score(batch)["loss"])
        optimizer.step()
        loss = run.evaluate(dataset, score, micro_batch=8)["loss"]
        if run.rank == 0:
            if step.number == 4:
                die_once(run, "first rank")
            run.state.setdefault("losses", []).append(loss)
        if run.rank == run.world_size - 1:
            if step.number == 8:
                die_once(run, "last rank")
            torch.save(model.state_dict(), f"{run.world_size}-{step.number}.pt")
    if run.rank == 0:
        pathlib.Path(f"{run.world_size}.json").write_text(json.dumps(run.state))
train()
"""


@pytest.mark.parametrize("nodes", [4, pytest.param(2, marks=pytest.mark.extended)])
def test_work_after_the_update_is_done_again_and_costs_one_step(tmp_path, nodes):
    site = Site(tmp_path)
    job = site.script(SCRIPT, nodes=nodes, spares=1, checkpoints={"snapshot_every": "never"})
    without_prefect.run(job)
    site.assert_nothing_left()
    exec(SCRIPT, {})
    assert len(list(tmp_path.glob("fired-*"))) == 2
    restores = [(one["rung"], one["step"]) for one in job.events("state_restored")[1:]]
    assert restores == [("in-process", 3), ("in-process", 7)]
    assert (tmp_path / f"{nodes}.json").read_text() == (tmp_path / "1.json").read_text()
    for step in range(1, 13):
        saved, calm = (torch.load(f"{size}-{step}.pt") for size in (nodes, 1))
        torch.testing.assert_close(saved, calm, rtol=0, atol=0)


@pytest.mark.extended
def test_a_job_that_fails_after_an_update_saves_the_step_before_it(site):
    options = {"faults": [fault(2, 5, "stepped", "raise", always=True)]}
    keys = {"recovery": {"max_restarts": 0}, "checkpoints": {"snapshot_every": "never"}}
    job = site.trainer(options, nodes=4, **keys)
    job.run(code=1)
    job.assert_faults_fired()
    assert job.checkpoints()[-1] == 4
    site.trainer({"faults": []}, nodes=4, **keys).run("--resume")
    job.assert_undisturbed_result()


@pytest.mark.parametrize(("nodes", "procs"), [(2, 1), (3, 1), (2, 8), (3, 8), (5, 3), (64, 8)])
def test_every_part_outlives_any_one_node(nodes, procs):
    size = nodes * procs
    shares = [ParallelLayout(data_size=size).for_undo(rank) for rank in range(size)]
    for lost in range(nodes):
        left = {share.part for rank, share in enumerate(shares) if rank // procs != lost}
        assert left == set(range(shares[0].parts))


@pytest.mark.parametrize("written", [None, "before the copy", "frozen"])
def test_the_copy_stands_for_its_step_only_if_nothing_else_was_written(written):
    trained, frozen = (torch.nn.Parameter(torch.ones(3), grad) for grad in (True, False))
    snapshot = snapshot_at(1)
    snapshot.tensors.clear()
    snapshot.tensors.update({"model.trained": trained.detach(), "model.frozen": frozen.detach()})
    state_ref, undo = SnapshotRef(snapshot), UndoCopy(ParallelLayout(), torch.device("cpu"))
    trained.data.mul_(2 if written == "before the copy" else 1)
    undo.take(state_ref, [torch.optim.SGD([trained, frozen])])
    trained.data.add_(5)
    frozen.data.mul_(2 if written == "frozen" else 1)
    found = undo.snapshot(state_ref)
    assert (found and found.tensors["model.trained"].tolist()) == (None if written else [1, 1, 1])
