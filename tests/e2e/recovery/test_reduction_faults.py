"""Faults while gradients are being summed, or between a step's passes."""

import json

import pytest
import torch

import passes
import without_prefect
from harness import SCRIPTS, fault
from regrow.training.reduction import exact


@pytest.mark.parametrize(
    "do",
    [
        pytest.param("kill", marks=pytest.mark.extended),
        pytest.param("hang", marks=pytest.mark.soak),
    ],
)
def test_a_fault_while_buckets_are_under_way_changes_no_bit(site, do):
    width = 1024
    assert 3 * width**2 * 4 > exact.BUCKET_BYTES
    faults = [fault(2, 4, "backward", do)]  # that rank has one micro-batch, and the others two
    options = {"width": width, "steps": 6, "faults": faults}
    job = site.trainer(options, nodes=3, health={"hang_timeout": 5})
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.values("diagnosed", "rank") == [2]


@pytest.mark.extended
@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_in_a_later_pass_costs_only_its_step(bare_site, tmp_path, stream):
    faults = {"5": "kill", "7": "nan", "9": "kill", "11": "kill", "13": "kill"}
    (out := tmp_path / "out").mkdir()
    command = [SCRIPTS / "passes.py", json.dumps([str(out), faults, stream])]
    job = bare_site.job(command, nodes=2, checkpoints={"snapshot_every": "never"})
    without_prefect.run(job)
    assert {one.name for one in out.glob("fired-*")} == {f"fired-{n}" for n in (5, 9, 11, 13)}
    assert (out / "replayed-in-pass-3").exists()
    assert set(job.values("state_restored", "step")) == {0, 4, 6, 8, 10, 12}
    assert job.values("diagnosed", "cause").count("nonfinite") >= 1
    assert "corruption" not in job.values("diagnosed", "cause")
    passes.train_through_faults(tmp_path, {"7": "nan"}, stream)
    assert torch.equal(torch.load(out / "result.pt"), torch.load(tmp_path / "result.pt"))
