"""What a script has not listed comes through real faults, resizes and resumes."""

import functools
import json

import numpy as np
import pytest
import torch

import unattended
import unlisted
from harness import ENDLESS, SCRIPTS, assert_same, fault

pytestmark = pytest.mark.extended


def job_of(site, options, **fields):
    (out := site.folder / "out").mkdir(exist_ok=True)
    job = site.job([SCRIPTS / "unlisted.py", json.dumps({"out": str(out), **options})], **fields)
    job.options, job.out = options, out
    return job


def resume(job, monkeypatch):
    monkeypatch.setattr(unattended, "claim", functools.partial(unattended.claim, resume=True))
    unattended.run(job)


def assert_undisturbed_result(job, monkeypatch):
    result = torch.load(job.out / "result.pt")
    monkeypatch.setattr(unlisted, "noise", np.random.default_rng(1))
    (calm := job.out / f"undisturbed-{result['step']}").mkdir()
    unlisted.train(unlisted.Options(str(calm), steps=result["step"]))
    assert_same(result, torch.load(calm / "result.pt"))


def test_a_lost_node_changes_nothing_and_a_new_rate_wins_in_the_next_run(bare_site, monkeypatch):
    options = {"steps": 12, "faults": [fault(0, 7, "backward", "kill-node")]}
    unattended.run(job := job_of(bare_site, options, nodes=2, spares=1))
    job.assert_faults_fired()
    assert_undisturbed_result(job, monkeypatch)
    resume(job := job_of(bare_site, {"steps": 14, "lr": 0.001}, nodes=1), monkeypatch)
    assert torch.load(job.out / "result.pt")["lr"][0] == pytest.approx(0.001 * 0.99**14)
    assert "`lr` of `optimizer` was 0.01 and is now 0.001" in job.values("notice", "reason")


def test_zero_redundancy_comes_through_a_lost_node_a_resize_and_a_resume(bare_site, monkeypatch):
    options = ENDLESS | {"zero": True, "faults": [fault(1, 7, "backward", "kill-node")]}
    fields = {"nodes": 2, "spares": 1, "elastic": {"min_nodes": 1, "max_nodes": 2}}
    job = job_of(bare_site, options, **fields)
    with unattended.controlled(job) as controller:
        unattended.until_steps_flow(controller, size=2, generation=2)
        unattended.resize(controller, 1)
        (job.out / "finish").touch()
    job.assert_faults_fired()
    assert_undisturbed_result(job, monkeypatch)
    steps = torch.load(job.out / "result.pt")["step"] + 3
    resume(job := job_of(bare_site, {"zero": True, "steps": steps}, nodes=2), monkeypatch)
    assert job.values("state_restored", "rung")[-1] == "storage"
    assert_undisturbed_result(job, monkeypatch)
