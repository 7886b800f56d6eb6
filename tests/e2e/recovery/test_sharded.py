"""FSDP2, HSDP and tensor parallelism through real faults and resizes."""

import json
import os
import signal

import psutil
import pytest
import torch

import sharded
from harness import ENDLESS, assert_same, fault, nodes_with, on_ranks, wait_for
from sharding import (
    assert_checkpoint,
    assert_undisturbed,
    restore_tiers,
    restores,
    sharded_job,
)

EACH_STEP = {"snapshot_every": "1 step"}
QUICK = {"scale_up_after": 0, "shrink_after": 0}


def test_fsdp_heals_from_memory_with_the_default_settings(site):
    faults = [
        fault(1, 8, "backward", "kill-node"),
        fault(0, 16, "stepped"),
        fault(2, 24, "reduced"),
    ]
    job = sharded_job(site, {"steps": 28, "faults": faults, "evaluate": True}, nodes=3, spares=1)
    job.run()
    job.assert_faults_fired()
    assert restore_tiers(job) == ["memory"] * 3
    assert len({note["pid"] for note in job.notes("entries")}) == 3 + 3
    assert_undisturbed(job)


@pytest.mark.extended
def test_hsdp_heals_from_the_live_replica(site):
    faults = [fault(1, 4, "forward", "kill-node"), fault(2, 8, "start"), fault(0, 10, "backward")]
    options = {"layout": "hsdp", "faults": faults}
    job = sharded_job(site, options, nodes=4, spares=1, checkpoints={"snapshot_every": "never"})
    job.run()
    job.assert_faults_fired()
    assert restores(job) == [("in-process", 3), ("in-process", 7), ("in-process", 9)]
    assert_undisturbed(job)


@pytest.mark.extended
def test_from_4_to_2_to_3_nodes_no_step_is_redone_and_no_storage_is_read(site):
    elastic = {"min_nodes": 2, "max_nodes": 4, **QUICK}
    checkpoints = {"every": "5 steps", "keep": 100}
    job = sharded_job(site, ENDLESS, nodes=4, elastic=elastic, checkpoints=checkpoints).start()
    job.until_training()
    for resizes, size in enumerate((2, 3), start=1):
        site.regrow("scale", "job", size)
        job.until_size(size, resizes=resizes, steps=6)
    job.finish()
    assert job.sizes() == [(4, 2), (2, 3)]
    assert restore_tiers(job) == ["in-process"] * 2
    job.assert_no_step_redone()
    assert_undisturbed(job)


def active(job):
    return sorted(nodes_with(job.until(bool), "active"), key=lambda node: node["ranks"])


@pytest.mark.soak
def test_from_4_to_3_to_4_with_rank_1_lost_a_survivor_changes_its_rank(site):
    (capacity := site.folder / "capacity").write_text("4")
    job = sharded_job(
        site,
        ENDLESS,
        nodes=4,
        provider={"kind": "local", "capacity_file": "capacity"},
        elastic={"min_nodes": 3, "max_nodes": 4, "max_backoff": "1s", **QUICK},
        checkpoints={"every": "6 steps", "keep": 100, **EACH_STEP},
    ).start()
    job.until_training()
    capacity.write_text("3")
    os.killpg(active(job)[1]["pid"], signal.SIGKILL)
    job.until_size(3, resizes=1, steps=7)
    capacity.write_text("4")
    job.until_size(4, resizes=2, steps=7)
    job.finish()
    ranks = {}
    for note in job.notes("entries"):
        ranks.setdefault(note["pid"], []).append(note["rank"])
    assert [3, 1, 1] in ranks.values()
    assert restore_tiers(job) == ["memory", "in-process"]
    assert_undisturbed(job)


@pytest.mark.extended
def test_tensor_parallelism_recovers_and_resizes_along_the_data_axis(site):
    faults = [fault(3, 3, "backward", "kill-node"), fault(0, 6, "forward")]
    options = {"layout": "tp", "width": 6, "faults": faults, "evaluate": True, **ENDLESS}
    fields = {"elastic": {"min_nodes": 1, "max_nodes": 3}, "checkpoints": EACH_STEP}
    job = sharded_job(site, options, nodes=2, procs_per_node=2, **fields).start()
    job.until_event("job_started")
    site.regrow("scale", "job", 2)
    job.until(lambda status: status["step"] > 8 and status["state"] == "training")
    before = job.until(bool)["resizes"]
    for resizes, size in enumerate((1, 3), start=before + 1):
        site.regrow("scale", "job", size)
        job.until_size(size, resizes=resizes)
    job.finish()
    job.assert_faults_fired()
    assert "storage" not in restore_tiers(job)
    assert job.sizes()[-2:] == [(2, 1), (1, 3)]
    assert_undisturbed(job)


@pytest.mark.extended
def test_a_node_and_its_buddy_that_are_drained_together_hand_their_shards_on(site):
    elastic = {"min_nodes": 2, "max_nodes": 4, "scale_up_after": "1h"}
    job = sharded_job(site, ENDLESS, nodes=4, elastic=elastic).start()
    job.until_training()
    for node in active(job)[:2]:
        os.kill(node["pid"], signal.SIGTERM)
    job.until_event("node_retired", 2)
    job.until_more_steps(3)
    job.finish()
    assert set(restore_tiers(job)) == {"in-process"}
    assert not job.events("diagnosed")
    job.assert_no_step_redone()
    assert_undisturbed(job)


@pytest.mark.extended
def test_faults_in_a_recovery_after_the_update_and_after_the_loop(site):
    faults = [
        fault(2, 4, "stepped", "kill-node"),
        fault(0, None, "setup", after=0),
        fault(1, 8, "forward", "raise"),
        fault(1, None, "end"),
    ]
    options = {"faults": faults, "log_collective": True, "amp": True}
    job = sharded_job(site, options, nodes=3, spares=1, checkpoints=EACH_STEP)
    job.run()
    job.assert_faults_fired()
    assert "storage" not in restore_tiers(job)
    assert restores(job)[1:] == [("in-process", 7), ("memory", 12)]
    # Which steps overflow in half precision depends on how the gradients are summed.
    (calm := job.out / "undisturbed").mkdir()
    on_ranks(3, sharded.main, json.dumps({"out": str(calm), "amp": True}))
    assert_same(torch.load(job.out / "result.pt"), torch.load(calm / "result.pt"), exact=False)


@pytest.mark.extended
def test_a_hung_rank_is_named_and_the_job_s_own_nan_is_skipped(site):
    options = {"faults": [fault(1, 9, "forward", "hang")], "poisoned": [4]}
    job = sharded_job(site, options, nodes=3, health={"hang_timeout": "4s"}, checkpoints=EACH_STEP)
    job.run()
    job.assert_faults_fired()
    assert job.values("diagnosed", "rank")[-1] == 1
    assert job.values("diagnosed", "cause") == ["nonfinite", "nonfinite", "hang"]
    assert_undisturbed(job)


@pytest.mark.extended
def test_a_stopped_job_goes_on_at_another_size_and_sharded_in_another_way(site):
    keep = {"checkpoints": {"keep": 10}}
    job = sharded_job(site, ENDLESS, nodes=3, **keep).start()
    job.until_training()
    site.regrow("stop", "job")
    job.wait(3)
    step = job.status()["step"]
    assert job.checkpoints()[-1] == step
    for layout, nodes in (("plain", 2), ("hsdp", 4)):
        job = sharded_job(site, {"layout": layout, "steps": step + 3}, nodes=nodes, **keep)
        job.run("--resume")
        assert restores(job)[-1] == ("storage", step)
        assert_undisturbed(job)
        step += 3
    job = sharded_job(site, {"steps": 5}, nodes=2, **keep)
    job.run("--from", "1")
    assert job.checkpoints() == [1, 5]
    assert_undisturbed(job)


@pytest.mark.extended
def test_nodes_with_no_controller_save_their_shards_before_they_go(site):
    job = sharded_job(site, ENDLESS, nodes=3).start()
    step = job.until_training(step=5)["step"]
    agents = [psutil.Process(node["pid"]) for node in active(job)]
    job.process.kill()
    site.regrow("stop", "job")
    wait_for(lambda: not any(agent.is_running() for agent in agents))
    assert job.checkpoints()[-1] == max(note["step"] for note in job.notes("samples")) >= step
    assert_checkpoint(sorted(job.folder.glob("checkpoints/step-*"))[-1], job.options)


@pytest.mark.parametrize(
    ("layout", "nodes"), [("plain", 2), pytest.param("hsdp", 4, marks=pytest.mark.soak)]
)
@pytest.mark.extended
def test_a_survivor_that_gloo_never_lets_go_hands_its_state_to_a_new_worker(site, layout, nodes):
    options = {"layout": layout, "cut_message": 5, "faults": [fault(1, None, "message")]}
    job = sharded_job(site, options, nodes=nodes, checkpoints={"snapshot_every": "never"})
    job.run()
    job.assert_faults_fired()
    assert "rank 0 was stuck in a message" in job.values("notice", "reason")[0]
    assert restores(job) == [("in-process", 4)]
    assert job.values("diagnosed", "counted") == [False]
    assert_undisturbed(job)
