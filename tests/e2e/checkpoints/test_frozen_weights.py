"""Weights that do not train take their space once, and each checkpoint is whole all the same."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import without_prefect
from harness import assert_same
from regrow.core.config.spec import CheckpointSpec
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.state.snapshot import Snapshot
from saving import FENCE, snapshot_at

SCRIPT = """
import sys, torch, regrow
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    layers = torch.nn.Embedding(4096, 128), torch.nn.Linear(128, 128), torch.nn.Linear(128, 4096)
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(True)
    if sys.argv[1] == "sharded":
        fully_shard(model)
    optimizer = torch.optim.AdamW([model[1].bias], lr=0.1)
    data = run.data(torch.utils.data.TensorDataset(torch.arange(8)), global_batch=4, micro_batch=2)
    for step in run.steps(3, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for (x,) in step.micro_batches():
            step.backward(torch.nn.functional.cross_entropy(model(x), x))
        optimizer.step()
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if run.rank == 0:
        torch.save(whole, "result.pt")
train()
"""


def space(*folders):
    files = [path.stat() for folder in folders for path in folder.iterdir()]
    return sum({one.st_ino: one.st_size for one in files}.values())


@pytest.mark.extended
@pytest.mark.parametrize("layout", ["plain", "sharded"])
def test_a_further_checkpoint_costs_what_trains(bare_site, layout):
    (bare_site.folder / "script.py").write_text(SCRIPT)
    without_prefect.run(job := bare_site.job(["script.py", layout], nodes=2))
    first, last = sorted(job.folder.glob("checkpoints/step-*"))
    assert space(first, last) < 1.02 * space(first)
    shutil.rmtree(first)
    expected = torch.load("result.pt")
    found = {name: torch.zeros_like(one) for name, one in expected.items()}
    dcp.load({"model": found}, checkpoint_id=last, no_dist=True)
    assert_same(found, expected)
    assert_same(checkpoint_folder.load(last).tensors["model.2.weight"], expected["2.weight"])


def test_a_file_that_has_changed_or_is_damaged_is_not_shared(tmp_path):
    checkpoints = checkpoint_folder.CheckpointFolder(
        CheckpointSpec(path=str(tmp_path), keep=9), "job"
    )
    checkpoints.weights = {"model.base", "model.adapter"}

    def save(step, base):
        tensors = {"model.base": torch.full([2**18], base), "model.adapter": torch.rand(2)}
        tensors["optimizer.state.adapter.exp_avg"] = torch.rand(2)
        folder = checkpoints.save(Snapshot(snapshot_at(step).metadata, tensors), lambda: FENCE)
        assert_same(checkpoint_folder.load(folder).tensors, tensors)
        [file] = folder.glob("frozen*")
        return file

    first, same, changed = save(1, 1.0), save(2, 1.0), save(3, 2.0)
    changed.write_bytes(b"damaged")
    assert [one.stat().st_nlink for one in (first, same, changed, save(4, 2.0))] == [2, 2, 1, 1]
