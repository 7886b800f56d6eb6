"""Sharded models under plain torchrun: what they train to, and which are refused."""

import json

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import meshes
import regrow
import sharded
from harness import FIXTURES, on_ranks
from regrow.training.checkpoint.disk import checkpoint_folder
from sharding import assert_checkpoint, assert_result


@pytest.mark.parametrize(
    ("layout", "ranks", "width"),
    [("fsdp", 1, 13), ("tp", 4, 7), pytest.param("hsdp", 6, 13, marks=pytest.mark.extended)],
)
def test_it_trains_as_one_plain_process_does(tmp_path, layout, ranks, width):
    options = {"layout": layout, "width": width, "steps": 4, "evaluate": True}
    on_ranks(ranks, sharded.main, json.dumps({"out": str(tmp_path), **options}))
    assert_result(tmp_path, options)


def test_format_1_in_several_files_opens_with_regrow_and_without():
    folder = FIXTURES / "checkpoint-1-sharded/step-00000003"
    assert len(list(folder.glob("*.distcp"))) == 2
    assert checkpoint_folder.load(folder).step == 3
    assert_checkpoint(folder, {"width": 2})


def test_a_mesh_that_could_not_be_recovered_is_refused_before_the_first_step():
    on_ranks(2, meshes.try_each)


def test_ranks_that_hold_the_same_shard_start_from_the_same_values():
    on_ranks(4, meshes.begin_unlike)


def test_an_in_place_write_to_a_shard_invalidates_the_snapshot_ref():
    @regrow.resilient
    def train(run):
        model = fully_shard(torch.nn.Linear(32, 2))
        data = run.data(torch.ones(2, 32), global_batch=2, micro_batch=2)
        run.steps(1, data=data, model=model, optimizer=torch.optim.SGD(model.parameters()))
        assert run._session.state_ref.snapshot()
        model.weight.detach().clamp_(max=model.weight.to_local()[-1, :8].max().item())
        assert run._session.state_ref.snapshot() is None

    train()
