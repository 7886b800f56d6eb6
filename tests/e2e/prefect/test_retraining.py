"""`regrow retrain`: when it trains, what it promotes, and what a crash or a bug leaves."""

import json
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
import torch
from safetensors.torch import load, load_file

from harness import ROOT, wait_for
from retraining_project import LEFT, Project


@pytest.mark.extended
def test_a_model_is_promoted_only_if_it_beats_the_current_one_on_the_same_data(site, prefect_api):
    project = Project(site)
    assert project.retrain().startswith("Promoted: error is 0.6561, and there is no model yet")
    project.aim_at(1)
    assert project.retrain() == "Skipped: nothing has changed since version 1"

    # The new error is larger than version 1's was. Only scored again does version 1 lose.
    project.aim_at(3)
    assert project.retrain().startswith("Promoted")
    second, distance = project.read("v0002/version.json"), 3 - (1 - LEFT)
    assert (second["started_from"], second["replaced"]) == (1, 1)
    assert (second["replaced_value"], second["value"]) == pytest.approx((distance, distance * LEFT))
    assert project.weight() == pytest.approx(3 - distance * LEFT)
    assert (site.folder / "entries").read_text().split() == ["None", "True", "True"]
    artifacts = httpx.get(f"{prefect_api}/artifacts/retrain-job/latest", trust_env=False).json()
    assert f"| Version 1, scored again | {distance:.6g} | 4 |" in artifacts["data"]


@pytest.mark.soak
def test_a_worse_model_a_bug_and_a_missing_metric_leave_latest_alone(site):
    project = Project(site, metric="average_error")
    project.retrain()
    before, first = project.read("latest"), project.read("v0001/version.json")
    (site.folder / "worse").touch()
    said = project.retrain("--force")
    assert said.startswith("Rejected")
    assert f"the current model's {first['value']:.6g}," in said
    project.aim_at(2)
    (site.folder / "bug").touch()
    assert "AssertionError" in project.retrain(code=1)
    assert project.read("runs/0003.json")["outcome"] == "failed"
    job_file = site.folder / "job.yaml"
    job_file.write_text(job_file.read_text().replace("average_error", "accuracy"))
    assert "did not log 'accuracy'" in project.retrain(code=2)
    assert project.read("latest") == before
    assert [path.name for path in project.registry.glob("v*")] == ["v0001"]


@pytest.mark.extended
def test_runs_do_not_overlap_a_crashed_one_resumes_and_changed_data_is_scored_again(site):
    project = Project(site)
    project.retrain()
    project.aim_at(3)
    (site.folder / "reached").unlink()
    (site.folder / "hold").touch()
    crashing = site.start("retrain", "job.yaml")
    wait_for((site.folder / "reached").exists)
    assert project.retrain().startswith("Skipped: a retraining is still running")
    crashing.kill()
    assert crashing.wait() == -signal.SIGKILL
    for process in site.processes():
        process.kill()
    (site.folder / "reached").unlink()
    resumed = site.start("retrain", "job.yaml")
    wait_for((site.folder / "reached").exists)
    project.aim_at(2)
    (site.folder / "hold").unlink()
    assert resumed.wait() == 0
    assert "step 1: state from the checkpoint" in (site.folder / "terminal.txt").read_text()
    assert len(list(project.registry.glob("runs/*"))) == 2
    second = project.read("v0002/version.json")
    assert project.weight() == pytest.approx(3 - (2 + LEFT) * LEFT)
    assert (second["replaced_value"], second["value"]) == pytest.approx(
        (1 + LEFT, 2 - project.weight())
    )


@pytest.mark.soak
def test_the_nodes_of_a_crashed_run_are_ended_before_a_new_one_starts(site):
    project = Project(site)
    (site.folder / "hold").touch()
    crashing = site.start("retrain", "job.yaml")
    wait_for((site.folder / "reached").exists)
    crashing.kill()
    crashing.wait()
    assert site.processes()
    project.aim_at(2)
    (site.folder / "hold").unlink()
    assert project.retrain().startswith("Promoted")
    assert not site.processes()


@pytest.mark.soak
def test_retraining_on_ec2_keeps_its_models_in_s3(aws, site):
    project = Project(site, aws.provider())
    project.retrain()
    project.aim_at(3)
    assert project.retrain().endswith("s3://team-bucket/regrow/models/job/v0002")
    assert json.loads(aws.read("regrow/models/job/latest"))["folder"] == "v0002"
    weights = load(aws.read("regrow/models/job/v0002/model.safetensors"))
    torch.testing.assert_close(weights["tied"], torch.tensor([[3 - (2 + LEFT) * LEFT]]))
    assert not aws.ec2.instances()


@pytest.mark.soak
def test_the_example_improves_with_a_new_day(site):
    example = shutil.copytree(ROOT / "examples/retrain", site.folder / "example")
    assert "Promoted" in site.regrow("retrain", example / "job.yaml").stdout
    subprocess.run([sys.executable, example / "new_day.py"], check=True)
    assert "against the current model's" in site.regrow("retrain", example / "job.yaml").stdout
    assert (site.home / "models/sensors/v0002/model.safetensors").exists()


SHARDED = """
import torch, regrow
from torch.distributed.fsdp import fully_shard

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 3, bias=False)
    model.weight.detach().copy_(torch.arange(3.0)[:, None])
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), 0.05)
    data = run.data(torch.ones(8, 1), global_batch=4, micro_batch=2)
    for step in run.steps(9, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for x in step.micro_batches():
            step.backward((model(x) - 5).square().sum(1).mean())
        optimizer.step()
        if step.number == 4:
            break
    run.log(error=(model.weight.full_tensor() - 5).abs().max())

train()
"""


@pytest.mark.soak
def test_a_sharded_model_is_exported_whole_and_starts_from_its_shards_of_the_current_one(site):
    project = Project(site, {"nodes": 2})
    (project.folder / "retrained.py").write_text(SHARDED)
    for version in (1, 2):
        assert project.retrain("--force").startswith("Promoted")
        found = load_file(project.registry / f"v000{version}/model.safetensors")["weight"]
        expected = [5 - (5 - start) * LEFT**version for start in range(3)]
        assert found.flatten().tolist() == pytest.approx(expected)
    assert project.read("v0002/version.json")["replaced_value"] == pytest.approx(5 * LEFT)
