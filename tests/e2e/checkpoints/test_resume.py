"""Checkpoints, when every replica is lost or the job is run again."""

import shutil

import pytest
import torch

from harness import assert_same, undisturbed

EVERY_FOUR = {"every": "4 steps", "keep": 2}


def all_nodes_die(step):
    return [{"rank": "all", "step": step, "at": "reduced", "do": "kill-node"}]


def test_when_every_node_is_lost_the_job_resumes_from_disk(site):
    options = {"steps": 14, "faults": all_nodes_die(11)}
    job = site.trainer(options, nodes=2, checkpoints=EVERY_FOUR)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert "storage" in job.values("state_restored", "rung")
    assert job.checkpoints() == [12, 14]


@pytest.mark.extended
def test_with_no_replica_and_no_checkpoint_the_job_fails_and_never_starts_over(site):
    job = site.trainer({"steps": 10**6, "until_told": True}).start()
    job.until_training()
    shutil.rmtree(job.folder / "checkpoints")
    site.regrow("fault", "job", "kill-node")
    job.wait(code=1)
    assert "no state to resume from" in job.terminal()
    assert "--fresh" in job.run(code=1).stderr
    assert [note["step"] for note in job.notes("samples")].count(1) == 1


@pytest.mark.extended
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_says_so(site):
    site.trainer({"steps": 8}, checkpoints={"every": "4 steps", "keep_every": "4 steps"}).run()
    job = site.trainer({"steps": 12}, nodes=3, checkpoints={"every": "4 steps"})
    [shard] = job.folder.glob("checkpoints/step-00000008/*.distcp")
    shard.write_bytes(shard.read_bytes()[:-100])

    refusal = job.run(code=2).stderr
    assert "--resume" in refusal
    assert "--fresh" in refusal

    assert "step-00000008 is damaged" in job.run("--resume").stdout
    assert job.values("state_restored", "step") == [0, 4]
    job.assert_undisturbed_result()
    assert len({entry["id"] for entry in job.notes("entries")}) == 1


@pytest.mark.extended
def test_a_checkpoint_that_does_not_fit_is_refused_and_nothing_is_lost(site):
    job = site.trainer({"steps": 4})
    job.run()
    for change, said in [
        ({"width": 12}, "`first.weight` is [16, 8] torch.float32 there and [12, 8]"),
        (
            {"seed": 1, "samples": 54},
            "length was 53 and is now 54, seed was 0 and is now 1",
        ),
    ]:
        assert said in site.trainer({"steps": 8, **change}, nodes=2).run("--resume", code=2).stderr
        assert job.checkpoints() == [1, 4]

    job = site.trainer({"steps": 3, "width": 12})
    job.run("--fresh")
    job.assert_undisturbed_result()
    assert len(list(site.home.glob("set-aside/job-*/checkpoints/step-00000004"))) == 1


@pytest.mark.extended
def test_from_rolls_a_job_back_or_forks_it(site):
    policy = {"every": "3 steps", "keep_every": "3 steps", "path": "store"}
    job = site.trainer({"steps": 9}, checkpoints=policy)
    job.run()
    assert "step-00000003" in job.run("--from", "4", code=2).stderr
    assert "job job" in site.trainer({}, "fork", checkpoints=policy).run(code=2).stderr

    fork = site.trainer({"steps": 12}, "fork", nodes=2)
    fork.run("--from", "store/step-00000006")
    fork.assert_undisturbed_result()
    assert min(note["step"] for note in fork.notes("samples")) == 7
    assert fork.checkpoints() == [6, 12]

    site.trainer({"steps": 5}, checkpoints=policy).run("--from", "3")
    assert_same(torch.load(job.out / "result.pt"), undisturbed({"steps": 5}))
    assert max(path.name for path in site.folder.glob("store/step-*")) == "step-00000005"
    assert len(list(site.folder.glob("store/set-aside/step-*"))) == 2
    assert job.status()["step"] == 5


@pytest.mark.extended
def test_a_loop_that_was_left_by_break_stays_ended(site):
    faults = [{"rank": 0, "at": "end", "do": "kill"}]
    job = site.trainer({"steps": 10**6, "until_told": True, "faults": faults}, nodes=2).start()
    job.until_training()
    job.finish()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    [last] = {end["step"] for end in job.notes("ends")}
    assert job.checkpoints()[-1] == job.status()["step"] == last


@pytest.mark.extended
def test_steps_go_on_while_checkpoints_cannot_be_written(site):
    job = site.trainer({"steps": 10**6, "until_told": True}, checkpoints={"every": "2 steps"})
    (obstacle := job.folder / "checkpoints" / ".fence").mkdir(parents=True)
    job.start().until(lambda now: now["step"] > 6 and len(job.events("checkpoint_failed")) >= 2)
    assert "could not be saved" in job.terminal()
    obstacle.rmdir()
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("checkpoint_saved", "step")[-1] == job.status()["step"]
