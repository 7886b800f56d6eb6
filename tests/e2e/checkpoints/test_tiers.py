"""What a job falls to when a tier is not enough, or is full."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import ENDLESS, SCRIPTS, fault, nodes_with
from sharding import assert_checkpoint, assert_result, assert_undisturbed, restores, sharded_job

pytestmark = pytest.mark.extended
EVERY_FOUR = {"every": "4 steps", "snapshot_every": "1 step"}
needs_mounts = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True).returncode != 0,
    reason="needs the right to make a mount namespace",
)


def own_disks(site, **more):
    plan = {"at": str(site.folder / "disk"), "in": str(site.folder / "disks"), **more}
    folders = filter(None, [str(SCRIPTS / "own_disks"), os.environ.get("PYTHONPATH")])
    return {"OWN_DISKS": json.dumps(plan), "PYTHONPATH": os.pathsep.join(folders)}


def lose_the_first_node_and_its_buddy(job):
    """Frozen first, so that neither can outlive the other by a recovery."""
    job.until_event("checkpoint_saved", 2)
    saved = job.values("checkpoint_saved", "step")[-1]
    status = job.until(lambda status: status["step"] > saved)
    pids = [node["pid"] for node in nodes_with(status, "active") if node["ranks"][0] < 2]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.killpg(pid, number)
    restored = job.until_event("state_restored", 2)
    assert (restored["rung"], restored["step"] >= saved) == ("storage", True)
    assert "nor did the snapshots" in restored["reason"]
    job.until_more_steps(2)
    return restored["reason"]


def test_the_loss_of_a_node_with_its_buddy_falls_to_the_shared_disk(site):
    job = sharded_job(site, ENDLESS, nodes=3, checkpoints=EVERY_FOUR).start()
    assert str(job.folder / "checkpoints") in lose_the_first_node_and_its_buddy(job)
    job.finish()
    assert_undisturbed(job)


def test_and_to_s3_when_the_disk_has_gone_with_them(aws, site):
    checkpoints = {"path": "s3://team-bucket/job", **EVERY_FOUR}
    site.env["AWS_ACCESS_KEY_ID"] = "user"
    job = sharded_job(site, ENDLESS, nodes=3, checkpoints=checkpoints).start()
    assert "the checkpoint s3://team-bucket/job/step-" in lose_the_first_node_and_its_buddy(job)
    job.finish()
    assert_result(job.out, job.options)


@needs_mounts
def test_each_node_may_have_a_disk_of_its_own(site):
    checkpoints = {"path": "disk", **EVERY_FOUR}
    job = sharded_job(site, ENDLESS, nodes=4, env=own_disks(site), checkpoints=checkpoints).start()
    assert "on node-3's disk" in lose_the_first_node_and_its_buddy(job)
    job.finish()
    assert_result(job.out, job.options)
    assert not list(site.folder.glob("disk/step-*"))

    # The machines come back in another order, and one of them with an old checkpoint.
    last = max(site.folder.glob("disks/node-3/step-*"))
    assert_checkpoint(last, job.options)
    step, number = int(last.name[5:]), len(job.events("node_requested"))
    names = {f"node-{number + 1}": "node-1", f"node-{number + 2}": "node-3"}
    env = own_disks(site, names=names)
    job = sharded_job(site, {"steps": step + 2}, nodes=2, env=env, checkpoints=checkpoints)
    job.run("--resume")
    assert restores(job)[-1] == ("storage", step)
    assert_result(job.out, job.options)

    job = sharded_job(site, {"steps": 2}, nodes=2, env=own_disks(site), checkpoints=checkpoints)
    job.run("--fresh")
    assert job.values("state_restored", "rung") == ["new"]
    assert job.values("checkpoint_saved", "step") == [1, 2]


@needs_mounts
@pytest.mark.parametrize("layout", [pytest.param("plain", marks=pytest.mark.soak), "fsdp"])
def test_a_full_disk_warns_and_keeps_the_last_checkpoint(site, layout):
    fields = {
        "env": own_disks(site, size="2m"),
        "checkpoints": {"path": "disk", "every": "9 steps"},
    }
    job = sharded_job(site, {"layout": layout, **ENDLESS}, nodes=2, **fields).start()
    first = min(nodes_with(job.until_training(), "active"), key=lambda node: node["ranks"])
    disk = Path(f"/proc/{first['pid']}/root{site.folder}/disk")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**21))
    assert "No space left" in job.until_event("checkpoint_failed")["error"]
    job.until_more_steps(3)
    assert_checkpoint(max(disk.glob("step-*")), job.options)
    (disk / "filler").unlink()
    job.until_event("checkpoint_saved", len(job.events("checkpoint_saved")) + 1)
    job.finish()
    assert not job.events("diagnosed")
    assert_result(job.out, job.options)


def test_full_memory_warns_once_and_keeps_the_last_whole_snapshot(site):
    """There is room for one set, which is that of the first checkpoint."""
    checkpoints = {"snapshot_every": "2 steps", "snapshot_memory": "40kB"}
    job = sharded_job(
        site, {"faults": [fault(1, 7, "forward", "kill-node")]}, nodes=2, checkpoints=checkpoints
    )
    job.run()
    job.assert_faults_fired()
    warnings = [one for one in job.values("notice", "reason") if "no room for a snapshot" in one]
    assert 2 <= len(warnings) <= 4  # from each node, in each generation
    assert "checkpoints.snapshot_memory" in warnings[0]
    assert restores(job) == [("memory", 1)]
    assert_undisturbed(job)


def test_a_node_s_ranks_divide_a_replica_s_snapshot_among_them(site):
    options = {"faults": [fault("all", 6, "forward")]}
    job = site.trainer(options, nodes=2, procs_per_node=2, checkpoints=EVERY_FOUR)
    job.run()
    job.assert_faults_fired()
    assert restores(job) == [("memory", 5)]
    job.assert_undisturbed_result()


def test_the_first_step_after_a_recovery_has_a_snapshot_at_any_interval(site):
    faults = [fault(1, 7, "forward", "kill-node"), fault(2, 9, "forward", "kill-node")]
    job = sharded_job(site, {"faults": faults}, nodes=3, checkpoints={"snapshot_every": "5 steps"})
    job.run()
    job.assert_faults_fired()
    assert restores(job) == [("memory", 5), ("memory", 6)]
    assert_undisturbed(job)
