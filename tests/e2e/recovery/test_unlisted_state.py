"""What a script has not listed comes through real faults, resizes and resumes."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import unlisted
import without_prefect
from harness import ENDLESS, SCRIPTS, assert_same, fault

pytestmark = pytest.mark.extended


def job_of(site, options, **fields):
    (out := site.folder / "out").mkdir(exist_ok=True)
    job = site.job([SCRIPTS / "unlisted.py", json.dumps({"out": str(out), **options})], **fields)
    job.options, job.out = options, out
    return job


def resume(job, monkeypatch):
    opener = without_prefect.open_job
    monkeypatch.setattr(without_prefect, opener.__name__, functools.partial(opener, resume=True))
    without_prefect.run(job)


def assert_undisturbed_result(job, monkeypatch):
    result = torch.load(job.out / "result.pt")
    monkeypatch.setattr(unlisted, "noise", np.random.default_rng(1))
    (calm := job.out / f"undisturbed-{result['step']}").mkdir()
    unlisted.train(unlisted.Options(str(calm), steps=result["step"]))
    assert_same(result, torch.load(calm / "result.pt"))


def test_a_lost_node_changes_nothing_and_a_new_rate_wins_in_the_next_run(bare_site, monkeypatch):
    options = {"steps": 12, "faults": [fault(0, 7, "backward", "kill-node")]}
    without_prefect.run(job := job_of(bare_site, options, nodes=2, spares=1))
    job.assert_faults_fired()
    assert_undisturbed_result(job, monkeypatch)
    resume(job := job_of(bare_site, {"steps": 14, "lr": 0.001}, nodes=1), monkeypatch)
    assert torch.load(job.out / "result.pt")["lr"][0] == pytest.approx(0.001 * 0.99**14)
    assert "`lr` of `optimizer` was 0.01 and is now 0.001" in job.values("notice", "reason")


def test_zero_redundancy_comes_through_a_lost_node_a_resize_and_a_resume(bare_site, monkeypatch):
    options = ENDLESS | {"zero": True, "faults": [fault(1, 7, "backward", "kill-node")]}
    fields = {"nodes": 2, "spares": 1, "elastic": {"min_nodes": 1, "max_nodes": 2}}
    job = job_of(bare_site, options, **fields)
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=2)
        without_prefect.resize(controller, 1)
        (job.out / "finish").touch()
    job.assert_faults_fired()
    assert_undisturbed_result(job, monkeypatch)
    steps = torch.load(job.out / "result.pt")["step"] + 3
    resume(job := job_of(bare_site, {"zero": True, "steps": steps}, nodes=2), monkeypatch)
    assert job.values("state_restored", "rung")[-1] == "storage"
    assert_undisturbed_result(job, monkeypatch)


SHARDED_AVERAGE = """
import os, torch, regrow
from torch.distributed.fsdp import fully_shard

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    fully_shard(model)
    average = {name: one.detach().clone() for name, one in model.named_parameters()}
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)  # all of it is on rank 0
    data = run.data(torch.randn(16, 4), global_batch=8, micro_batch=4)
    for step in run.steps(9, data=data, model=model, optimizer=optimizer):
        if (run.rank, run.world_size, step.number) == (0, 2, 6) and not os.path.exists(FIRED):
            open(FIRED, "w").close()
            os.killpg(0, 9)
        if step.number == 3:
            optimizer.add_param_group({"params": [model[0].bias], "momentum": 0.5})
        for x in step.micro_batches():
            step.backward(model(x).square().mean())
        optimizer.step()
        for name, one in model.named_parameters():
            average[name].data.lerp_(one.data, 0.1)
    result = {name: one.full_tensor() for name, one in average.items()}
    if run.rank == 0:
        torch.save(result, f"{FIRED}-{run.world_size}.pt")

train()
"""


def test_an_unlisted_average_of_sharded_weights_comes_through_a_lost_node(bare_site):
    fired = bare_site.folder / "fired"
    without_prefect.run(
        bare_site.script(f"FIRED = {str(fired)!r}{SHARDED_AVERAGE}", nodes=2, spares=1)
    )
    subprocess.run([sys.executable, "script.py"], cwd=bare_site.folder, check=True)
    assert fired.exists()
    assert_same(torch.load(f"{fired}-2.pt"), torch.load(f"{fired}-1.pt"), exact=False)


CUTS_ITS_RATE = """
import argparse, os, torch, regrow

args = argparse.Namespace(lr=0.1)

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    model, scale = torch.nn.Linear(4, 1), torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    data = run.data(torch.randn(16, 4), global_batch=8, micro_batch=4)
    for step in run.steps(9, data=data, model=model, optimizer=optimizer):
        if step.number == 5:
            args.lr /= 10
        optimizer.param_groups[0]["lr"] = args.lr
        for x in step.micro_batches():
            step.backward((scale * model(x) - 1).square().mean())
        if (run.rank, step.number) == (1, 5) and not os.path.exists(FIRED):
            open(FIRED, "w").close()
            os.killpg(0, 9)
        optimizer.step()
    if run.rank == 0:
        torch.save([model.state_dict(), scale, args.lr], f"{FIRED}-{run.world_size}.pt")

train()
"""


def test_a_step_that_is_made_again_changes_a_module_level_object_once(bare_site):
    fired = bare_site.folder / "fired"
    without_prefect.run(
        bare_site.script(f"FIRED = {str(fired)!r}{CUTS_ITS_RATE}", nodes=2, spares=1)
    )
    subprocess.run([sys.executable, "script.py"], cwd=bare_site.folder, check=True)
    assert fired.exists()
    assert_same(torch.load(f"{fired}-2.pt"), torch.load(f"{fired}-1.pt"))
