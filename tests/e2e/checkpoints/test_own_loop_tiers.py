"""The tiers as DCP's storage writer and reader, in a script with its own loop."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import own_tiers
from harness import SCRIPTS, assert_same, fault, on_ranks, read_lines, wait_for


def own_job(site, options, **fields):
    (out := site.folder / "out").mkdir(exist_ok=True)
    job = site.job([SCRIPTS / "own_tiers.py", json.dumps({"out": str(out), **options})], **fields)
    job.options, job.out = options, out
    return job


def weights_after(steps):
    model, x = own_tiers.build()
    for _ in range(steps):
        own_tiers.make_step(model, x)
    return dict(model.state_dict())


def resumed_at(out):
    return [note["step"] for note in read_lines(out / "entries.jsonl") if note["rank"] == 0]


def assert_result(out, steps):
    assert_same(torch.load(out / "result.pt"), weights_after(steps), exact=False)


@pytest.mark.extended
def test_it_resumes_from_memory_and_its_last_save_becomes_a_plain_checkpoint(site):
    options = {"steps": 11, "faults": [fault(1, 5, "stepped", "kill-node"), fault(0, 8, "stepped")]}
    job = own_job(site, options, nodes=3, spares=1)
    job.run()
    job.assert_faults_fired()
    assert resumed_at(job.out) == [0, 4, 7]
    assert job.values("state_restored", "rung") == ["memory", "memory"]
    assert_result(job.out, 11)
    assert job.checkpoints() == [1, 11]
    state = {"model": weights_after(0), "loop": {"step": 0}}
    dcp.load(state, checkpoint_id=job.folder / "checkpoints" / "step-00000011", no_dist=True)
    assert_same(state, {"model": weights_after(11), "loop": {"step": 11}}, exact=False)


@pytest.mark.extended
def test_it_resumes_from_a_checkpoint_at_another_size_and_rolls_back(site):
    checkpoints = {"every": "3 steps", "keep": 10}
    own_job(site, {"steps": 7}, nodes=3, checkpoints=checkpoints).run()
    job = own_job(site, {"steps": 10}, nodes=2, checkpoints=checkpoints)
    job.run("--resume")
    assert_result(job.out, 10)
    job = own_job(site, {"steps": 6, "faults": [fault(1, 5, "stepped")]}, nodes=2)
    job.run("--from", "1")
    job.assert_faults_fired()
    assert resumed_at(job.out) == [0, 7, 1, 4]
    # Which steps in between reach the disk depends on how far a write had got at the kill.
    first, *_, last = job.checkpoints()
    assert (first, last) == (1, 6)
    assert_result(job.out, 6)


def test_with_no_regrow_around_it_the_script_saves_to_a_folder(tmp_path):
    for steps in (3, 5):
        on_ranks(2, own_tiers.main, SimpleNamespace(out=tmp_path, steps=steps, faults=[]))
    assert resumed_at(tmp_path) == [0, 3]
    assert_result(tmp_path, 5)


@pytest.mark.extended
def test_a_fault_after_the_last_save_or_a_full_buddy_does_not_lose_the_result(site):
    options = {"steps": 7, "faults": [fault(1, None, "end")]}
    job = own_job(site, options, nodes=2, checkpoints={"snapshot_memory": "1B"})
    job.run()
    job.assert_faults_fired()
    assert resumed_at(job.out) == [0, 7]
    assert job.checkpoints() == [1, 7]


@pytest.mark.extended
def test_a_shrink_and_a_stop_keep_the_last_save_of_a_script_that_sigterm_ends(site):
    elastic = {"min_nodes": 1, "max_nodes": 3}
    job = own_job(site, {"steps": 10**6}, nodes=3, elastic=elastic).start()

    def saved(after):
        steps = [note["step"] for note in job.notes("saves")]
        return steps and steps[-1] > after + 3 and steps[-1]

    step = wait_for(lambda: saved(1))
    site.regrow("scale", "job", 1)
    wait_for(lambda: len(resumed_at(job.out)) == 2)
    assert resumed_at(job.out)[1] >= step
    step = wait_for(lambda: saved(resumed_at(job.out)[1]))
    site.regrow("stop", "job")
    job.wait(3)
    last = job.checkpoints()[-1]
    assert last >= step
    state = {"model": weights_after(0)}
    dcp.load(state, checkpoint_id=max(job.folder.glob("checkpoints/step-*")), no_dist=True)
    assert_same(state["model"], weights_after(last), exact=False)


@pytest.mark.extended
def test_a_step_that_falls_is_refused_and_one_that_stays_is_remarked_on(site):
    source = "import regrow\nfor step in (3, 3, 2):\n    regrow.storage_writer(step)\n"
    job = site.script(source)
    assert "step is 2, but step 3 has been saved" in job.run(code=2).stderr
    assert "saved a second time" in job.values("notice", "reason")[0]
