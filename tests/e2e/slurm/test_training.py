"""`regrow run` on a real Slurm cluster. Each job must end in the bits of an undisturbed one."""

import psutil
import pytest

from harness import ENDLESS, ROOT, example_job, nodes_with, wait_for
from regrow.infra.jobs.status import read_status
from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes

pytestmark = pytest.mark.extended
GENTLE = {**ENDLESS, "batch_seconds": 0.05, "audit": True}

SLOW_SAVE = """
import os, signal, sys, time

def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(45)
    open("saved", "w").close()
    sys.exit()

if os.path.exists("saved"):
    print("resumed")
else:
    signal.signal(signal.SIGTERM, save)
    open("training", "w").close()
    time.sleep(3000)
"""


def trainer(site, provider=None, **fields):
    provider = {"kind": "slurm", "status_interval": 1, **(provider or {})}
    job = site.trainer(GENTLE, provider=provider, recovery={"heartbeat_timeout": 30}, **fields)
    (job.out / "slow").write_text("1")
    return job


def submit(cluster, site, example, *flags, run=()):
    script = ROOT / "examples" / f"slurm_{example}.sbatch"
    words = ["--parsable", "--output=terminal.txt", *flags, script, "job.yaml", *run]
    return cluster.run("sbatch", *words, env=site.env, cwd=site.folder)


def until_run(job, number, nodes):
    job.until_event("job_started", number)
    job.until(lambda now: now["state"] == "training" and len(nodes_with(now, "active")) == nodes)
    return job.until_more_steps(5)


def finish_in_batch(cluster, job):
    (job.out / "finish").touch()
    wait_for(lambda: not cluster.jobs("--state=RUNNING,PENDING"), "Slurm's jobs to end")
    assert job.status()["state"] == "succeeded", job.terminal()
    job.assert_undisturbed_result()


def cut_power(cluster, node):
    victims = cluster.kill_host(node["machine"])
    assert {node["pid"], *node["worker_pids"]} <= {one.pid for one in victims}


@pytest.mark.soak
def test_a_machine_dies_while_slurmctld_is_away_and_a_spare_steps_in(cluster, site):
    example = example_job("slurm")
    del example["command"]
    example["provider"] |= {"partition": "train", "gres": "gpu:1"}  # what this cluster has
    job = trainer(site, **example).start()
    victim, survivor = nodes_with(job.until_training(spares=1), "active")
    kept = cluster.job_of(survivor["id"])
    assert kept["limit"] == "4:00:00"
    cluster.stop_slurmctld()
    cut_power(cluster, victim)
    job.until_training(generation=2)
    job.until(lambda now: "Slurm is not answering" in (now["reason"] or ""))

    cluster.start_slurmctld()
    status = job.until_training(generation=2, spares=1)
    assert cluster.job_of(survivor["id"]) == kept
    assert cluster.job_of(nodes_with(status, "spare")[0]["id"])["excluded"] == victim["machine"]
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("node_lost", "node") == [victim["id"]]
    assert cluster.jobs("--state=RUNNING,PENDING") == []
    assert cluster.reason(victim["machine"]) in ("none", "Not responding")


def test_a_job_grows_into_idle_nodes_and_outlives_preemption_and_time_limits(cluster, site):
    cluster.occupy("--nodelist=n[3-4]", "--nodes=2")
    other = cluster.occupy("--nodelist=n2")
    elastic = {"min_nodes": 1, "max_nodes": 2, "scale_up_after": 0, "max_backoff": 0}
    job = trainer(site, {"partition": "train"}, elastic=elastic).start()
    job.until(lambda now: now["step"] and "is pending (Resources)" in (now["reason"] or ""))
    cluster.run("scancel", other)
    job.until_size(2, resizes=1)

    cluster.occupy("--partition=urgent", "--nodelist=n2")
    job.until_size(1, resizes=2)
    wait_for(lambda: cluster.jobs("--partition=urgent", "--state=RUNNING"), "the urgent job")

    # With no machine to go to, the job saves, and gets its own back in a new allocation.
    cluster.end_in(first := cluster.job_of("node-1")["id"], 25)
    job.until_size(1, resizes=3)
    assert first not in [one["id"] for one in cluster.jobs("--state=RUNNING")]
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.events("node_lost") == []
    assert f"is near the time limit of Slurm job {first}" in job.values("node_warned", "reason")


def test_in_an_allocation_a_machine_dies_and_then_the_time_runs_out(cluster, site):
    job = trainer(site, nodes=2)
    own = submit(cluster, site, "allocation", "--gres=gpu:1", "--nodelist=n[1-3]")
    status = until_run(job, 1, nodes=2)
    cut_power(cluster, next(one for one in status["nodes"] if one["machine"] == "n2"))
    status = job.until_training(generation=2)
    assert {node["machine"] for node in nodes_with(status, "active")} == {"n1", "n3"}
    assert [one["id"] for one in cluster.jobs()] == [own]
    assert len(job.events("job_started")) == 1

    cluster.start_host("n2")
    cluster.end_in(own, 25)
    job.until_event("job_started", 2)
    cluster.run("scontrol", "update", f"JobId={own}", "TimeLimit=60")
    until_run(job, 2, nodes=2)
    assert [one["id"] for one in cluster.jobs()] == [own]
    finish_in_batch(cluster, job)
    stopped = job.events("job_ended")[0]
    assert f"Slurm job {own} must end at its time limit" in stopped["reason"]
    assert job.events("state_restored")[-1]["step"] == stopped["step"]
    assert not any("--no-kill" in said for said in job.values("notice", "reason"))


def test_a_controller_in_a_job_of_its_own_hands_over_without_starting_afresh(cluster, site):
    job = trainer(site, {"partition": "train"})
    own = submit(cluster, site, "controller", "--partition=cpu", run=["--fresh"])
    assert nodes_with(until_run(job, 1, nodes=1), "active")[0]["machine"] == "n1"
    cluster.run("scancel", "--batch", "--signal=USR1", own)
    until_run(job, 2, nodes=1)
    [successor] = cluster.jobs("--partition=cpu")
    assert successor["id"] != own
    finish_in_batch(cluster, job)
    job.assert_no_step_redone()


@pytest.mark.soak
def test_nodes_with_a_short_limit_hand_over_to_successors(cluster, site):
    job = trainer(site, {"time_limit": "2m"}, nodes=2).start()
    job.until_training()
    job.until(lambda now: {one["id"] for one in nodes_with(now, "active")} == {"node-3", "node-4"})
    job.until_more_steps(5)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.events("node_lost") == []


@pytest.mark.soak
def test_a_job_under_salloc_goes_on_in_a_batch_job(cluster, site):
    site.env["SLURM_JOB_ID"] = own = cluster.allocate(2)
    job = trainer(site, nodes=2).start()
    job.until_training()
    cluster.end_in(own, 25)
    job.wait(3)
    job.process = None
    [successor] = cluster.jobs("--state=PENDING")
    assert successor["gres"] == "gres:gpu:1"
    cluster.run("scontrol", "update", f"JobId={successor['id']}", "TimeLimit=60")
    cluster.run("scancel", own)
    until_run(job, 2, nodes=2)
    assert [one["id"] for one in cluster.jobs("--state=RUNNING")] == [successor["id"]]
    finish_in_batch(cluster, job)
    job.assert_no_step_redone()


@pytest.mark.soak
def test_a_save_after_preemption_may_outlast_killwait(cluster, site):
    recovery = {"heartbeat_timeout": 30, "stop_timeout": 100}
    job = site.script(SLOW_SAVE, provider={"kind": "slurm"}, recovery=recovery).start()
    wait_for((site.folder / "training").exists)
    cluster.occupy("--partition=urgent", f"--nodelist={cluster.job_of('node-1')['host']}")
    job.wait()
    assert "resumed" in (job.folder / "workers.log").read_text()
    assert job.events("node_lost") == []


@pytest.mark.soak
@pytest.mark.parametrize("grace", [120, pytest.param(0, marks=pytest.mark.soak)])
def test_a_preempted_allocation_saves_and_queues_again_until_it_is_stopped(cluster, site, grace):
    cluster.run("scontrol", "update", "PartitionName=train", f"GraceTime={grace}")
    job = trainer(site, nodes=2)
    own = submit(cluster, site, "allocation", "--nodes=2", "--nodelist=n[1-2]")
    until_run(job, 1, nodes=2)
    urgent = cluster.occupy("--partition=urgent", "--nodelist=n2")
    wait_for(lambda: cluster.jobs("--partition=urgent", "--state=RUNNING"), "the urgent job")
    cluster.run("scancel", urgent)
    until_run(job, 2, nodes=2)
    job.assert_no_step_redone()

    cluster.occupy("--partition=urgent", "--nodelist=n2")
    wait_for(lambda: cluster.jobs(f"--job={own}", "--state=PENDING"), "the requeue")
    site.regrow("stop", "job")
    assert cluster.jobs("--partition=train") == []
    job.assert_no_step_redone()
    (job.out / "finish").touch()
    job.run()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_controller_that_is_cancelled_saves_and_nothing_goes_on(cluster, site):
    job = trainer(site, {"partition": "train"})
    own = submit(cluster, site, "controller", "--partition=cpu")
    until_run(job, 1, nodes=1)
    cluster.run("scancel", own)
    wait_for(lambda: not cluster.jobs(), "Slurm's jobs to end")
    assert job.checkpoints()[-1] == job.events("job_ended")[0]["step"]
    assert not JobFolder("job").unreleased.exists()


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_down_saves_and_cancels_what_a_killed_controller_left(cluster, site, inside):
    other = cluster.occupy("--nodelist=n[3-4]", "--nodes=2")
    others = {other, cluster.allocate(2) if inside else cluster.occupy("--nodelist=n2")}
    site.env |= {"SLURM_JOB_ID": max(others, key=int)} if inside else {}
    job = trainer(site, spares=2).start()
    status = job.until(lambda now: now["step"] > 3 and "Slurm job" in (now["reason"] or ""))
    agent = psutil.Process(nodes_with(status, "active")[0]["pid"])
    job.process.kill()
    job.process.wait()
    assert processes.is_alive(agent)

    site.env.pop("SLURM_JOB_ID", None)
    assert f"ended {2 if inside else 3} nodes" in site.regrow("down").stdout
    assert {one["id"] for one in cluster.jobs("--state=RUNNING,PENDING")} == others
    assert job.checkpoints()[-1] == max(note["step"] for note in job.notes("samples"))
    assert not JobFolder("job").unreleased.exists()


@pytest.mark.soak
def test_a_controller_whose_time_runs_out_while_its_nodes_are_queued_is_requeued(cluster, site):
    other = cluster.occupy("--nodes=4")
    job = trainer(site, {"partition": "train"})
    own = submit(cluster, site, "controller", "--partition=cpu", "--time=1")
    job.until_event("job_started", 2)
    cluster.run("scontrol", "update", f"JobId={own}", "TimeLimit=60")
    cluster.run("scancel", other)
    until_run(job, 2, nodes=1)
    finish_in_batch(cluster, job)


@pytest.mark.soak
def test_a_gpu_that_falls_off_the_bus_gets_its_machine_replaced_by_hyperpod(cluster, site):
    setup = "mkdir $SLURMD_NODENAME; cd $SLURMD_NODENAME; ln -s ../trainer.py; touch kmsg"
    job = trainer(site, {"repair": "hyperpod"}, nodes=2, setup=setup, health={"kernel_log": "kmsg"})
    host = nodes_with(job.start().until_training(), "active")[1]["machine"]
    xid = "NVRM: Xid (PCI:0000:00:00): 79, pid=0, name=test, GPU has fallen off the bus.\n"
    (site.folder / "project" / host / "kmsg").write_text(xid)
    job.until_training(generation=2)
    wait_for(lambda: cluster.reason(host).startswith("Action:"), "the request")
    job.finish()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_drill_kills_a_node_whose_state_a_peer_has(cluster, site):
    job = trainer(site, nodes=2).start()
    job.until_training()
    assert "SIGKILL" in site.regrow("fault", "job", "kill-node").stdout
    job.until_training(generation=2)
    job.finish()
    job.assert_undisturbed_result()
    assert read_status(JobFolder("job")).incidents == 1


@pytest.mark.soak
def test_a_full_allocation_starts_although_a_node_fails_at_first(cluster, site):
    job = trainer(site, nodes=2, setup=f"! mkdir {site.folder}/failed || exit 1")
    submit(cluster, site, "allocation", "--gres=gpu:1", "--nodes=2")
    until_run(job, 1, 2)
    assert job.values("node_lost", "how") == ["never_joined"]
    finish_in_batch(cluster, job)


@pytest.mark.soak
def test_a_typo_in_setup_asks_for_no_machine_outside_the_allocation(cluster, site):
    job = trainer(site, nodes=2, setup="no-such-command")
    submit(cluster, site, "allocation", "--gres=gpu:1", "--nodes=2")
    assert job.until_event("job_ended")["outcome"] == "failed"
    assert all("a step of" in detail for detail in job.values("node_launched", "detail"))
