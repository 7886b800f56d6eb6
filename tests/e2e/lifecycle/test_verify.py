"""`regrow verify`, with real processes and a real SIGKILL."""

from pathlib import Path

import pytest

SCRIPT = """
import os, sys, torch, regrow
from torch.distributed.fsdp import fully_shard

x = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
dataset = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

@regrow.resilient
def train(run, kind):
    with open("entries", "a") as entries:
        print(run.rank, run.world_size, run.step, os.getpid(), file=entries)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    model = fully_shard(model) if kind == "sharded" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = run.data(dataset, global_batch=16, micro_batch=4)
    total = 6 if kind == "sharded" else 1000
    for step in run.steps(total, data=data, model=model, optimizer=optimizer):
        if kind == "forgetful":
            optimizer.param_groups[0]["lr"] = 0.005 if run.resuming else 0.01
        optimizer.zero_grad()
        for inputs, targets in step.micro_batches():
            step.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        if kind == "breaks" and step.number == 5:
            break
    open("published", "w").close()

train(sys.argv[1])
"""
ELASTIC = {"nodes": 2, "elastic": {"min_nodes": 1}}


def verify(site, kind, code, steps=6, **fields):
    """Returns what was printed, and the size, step and process of each of rank 0's entries."""
    Path("script.py").write_text(SCRIPT)
    site.job(["script.py", kind], **fields)
    said = site.regrow("verify", "job.yaml", "--steps", steps, code=code).stdout
    entries = [list(map(int, line.split())) for line in Path("entries").read_text().splitlines()]
    assert not Path("published").exists()
    site.assert_nothing_left()
    return said, [entry[1:] for entry in entries if entry[0] == 0]


@pytest.mark.extended
def test_a_sound_script_agrees_and_its_job_is_left_alone(site):
    own = [site.home / "jobs/job/journal.jsonl", site.folder / "saved/step-00000009/state.json"]
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_text("the job's own")
    said, entries = verify(site, "breaks", 0, 8, checkpoints={"path": "saved"}, **ELASTIC)
    assert "The runs agree bit for bit in all 5 steps" in said
    assert [entry[:2] for entry in entries] == [[2, 0], [2, 0], [2, 1], [2, 1], [1, 3]]
    assert len({entry[2] for entry in entries[1:4]}) == 3, "rank 0 was not lost twice"
    left = [*(site.home / "jobs").rglob("*"), *Path("saved").absolute().rglob("*")]
    assert {path: path.read_text() for path in left if path.is_file()} == dict.fromkeys(
        own, "the job's own"
    )


@pytest.mark.extended
def test_a_rate_that_does_not_survive_a_recovery_is_found(site):
    said, _ = verify(site, "forgetful", 1)
    assert "first at step 2:\n  `optimizer.param_groups.0.lr` is 0.005, and 0.01 in the" in said
    assert "Likely cause: The learning rate follows" in said


@pytest.mark.extended
def test_a_sharded_model_agrees_within_rounding_as_far_as_its_loop_goes(site):
    said, entries = verify(site, "sharded", 0, steps=50, **ELASTIC)
    assert "The runs agree within rounding (0.1%) in all 6 steps" in said
    assert [entry[0] for entry in entries] == [2, 2, 2, 2, 1]


def test_a_script_with_its_own_loop_is_neither_run_nor_vouched_for(bare_site):
    bare_site.script("open('checkpoint.pt', 'w')")
    said = bare_site.regrow("verify", "job.yaml", code=1).stdout
    assert "NOT verified. Regrow cannot see its steps and state" in said
    assert not Path("checkpoint.pt").exists()
    assert "--steps is 3" in bare_site.regrow("verify", "job.yaml", "--steps", 3, code=2).stderr
