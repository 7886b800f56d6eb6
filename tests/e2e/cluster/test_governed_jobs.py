"""A real governor, with real jobs on the local provider's nodes."""

import json
import os
import signal

import psutil
import pytest

from elasticity import AT_ONCE
from harness import ENDLESS, PATIENCE_SECONDS, Job, nodes_with, wait_for
from regrow.infra.jobs.status import read_status
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes

TEAMS = {"research": {"quota": 2}, "product": {"quota": 2}}


def govern(site, **fields):
    (site.folder / "shared.yaml").write_text(json.dumps(fields))
    governor = site.start("govern", "shared.yaml")
    wait_for(lambda: (site.home / "cluster/cluster.json").exists() or governor.poll() is not None)
    return governor


def submit(site, name, options=ENDLESS, **fields):
    job = site.trainer(options, name, **fields)
    site.regrow("submit", f"{name}.yaml")
    return job


def queue(site):
    return json.loads(site.regrow("queue", "--json").stdout)


def pool_nodes():
    return read_status(JobFolder("shared.pool")).nodes


def until_state(job, state):
    return job.until(lambda status: status["state"] == state)


def finish(job):
    (job.out / "finish").touch()
    until_state(job, "succeeded")
    wait_for(lambda: not JobFolder(job.name).running)


def processes_of(nodes):
    return [
        one for node in nodes for one in processes.with_descendants(psutil.Process(node["pid"]))
    ]


@pytest.mark.extended
def test_an_elastic_job_makes_way_for_an_urgent_one_and_grows_back(site):
    governor = govern(site, nodes=4, teams=TEAMS, priority_classes={"urgent": 100})
    sizes = {"min_nodes": 2, "max_nodes": 4, **AT_ONCE}
    long = submit(site, "long", nodes=4, elastic=sizes, team="research")
    before = processes_of(nodes_with(long.until_size(4, resizes=0), "active")[-1:])
    assert queue(site)["teams"][:2] == [
        {"team": "research", "quota": 2, "used": 4, "borrowed": 2, "lent": 0},
        {"team": "product", "quota": 2, "used": 0, "borrowed": 0, "lent": 2},
    ]

    urgent = submit(site, "urgent", team="product", priority="urgent")
    urgent.until_training()
    long.until_size(3, resizes=1)
    assert not any(map(processes.is_alive, before))
    assert not (long.folder / "nodes/node-4").exists()
    finish(urgent)
    long.until_size(4, resizes=2)
    finish(long)

    assert long.sizes() == [(4, 3), (3, 4)]
    assert not long.events("diagnosed")
    long.assert_no_step_redone()
    for job in (long, urgent):
        job.assert_undisturbed_result()
    assert long.values("flow_linked", "url") != urgent.values("flow_linked", "url")
    governor.send_signal(signal.SIGINT)
    assert governor.wait(PATIENCE_SECONDS) == 3
    site.assert_nothing_left()


@pytest.mark.extended
def test_a_fixed_job_is_suspended_and_resumes_with_no_step_lost(site):
    govern(site, nodes=2)
    low = submit(site, "low", nodes=2)
    low.until_training()
    high = submit(site, "high", priority=5)
    high.until_training()
    waiting = until_state(low, "queued")
    assert waiting["checkpoint"]
    wait_for(lambda: [row["lacks"] for row in queue(site)["jobs"]] == [0, 1])
    assert "low" in site.regrow("queue").stdout

    finish(high)
    low.until_training(generation=2, step=waiting["step"] + 3)
    finish(low)
    low.assert_no_step_redone()
    low.assert_undisturbed_result()
    wait_for(lambda: not queue(site)["jobs"])


@pytest.mark.extended
def test_jobs_outlive_a_killed_governor_and_the_next_heals_with_the_shared_spare(site):
    governor = govern(site, nodes=2, spares=1)
    first = submit(site, "first", nodes=2, env={"ANY": "thing"})
    workers = [node["worker_pids"] for node in first.until_training()["nodes"]]
    second = submit(site, "second", {"steps": 5}, nodes=2)
    wait_for(lambda: queue(site)["ready"] == 3)
    pool = [node.pid for node in pool_nodes()]
    governor.kill()
    third = submit(site, "third", {"steps": 5})
    assert "governor is not running" in until_state(third, "queued")["reason"]
    first.until_more_steps()

    govern(site, nodes=2, spares=1)
    wait_for(lambda: (seen := queue(site))["idle"] == 1 and seen["jobs"][-1]["lacks"])
    assert [node.pid for node in pool_nodes()] == pool
    assert [node["worker_pids"] for node in first.until_more_steps()["nodes"]] == workers

    held = queue(site)["jobs"][0]["nodes"]
    assert {node.id for node in pool_nodes() if node.role == "active"} == {*held}
    os.killpg(next(node.pid for node in pool_nodes() if node.id == held[-1]), signal.SIGKILL)
    first.until_training(generation=2)
    assert queue(site)["jobs"][0]["nodes"] == [held[0], *{"node-1", "node-2", "node-3"} - {*held}]
    wait_for(lambda: queue(site)["ready"] == 3)
    finish(first)
    first.assert_undisturbed_result()
    for job in (second, third):
        until_state(job, "succeeded")


@pytest.mark.soak
def test_a_claim_takes_nodes_from_a_job_and_gives_them_back(site):
    govern(site, nodes=3, spares=0)
    job = submit(site, "job", nodes=3, elastic={"min_nodes": 1, "max_nodes": 3, **AT_ONCE})
    job.until_size(3, resizes=0)
    assert len(site.regrow("claim", "serving", "--nodes", 2, "--wait").stdout.split()) == 2
    assert len(nodes_with(job.status(), "active")) == 1
    site.regrow("release", "serving")
    job.until(lambda status: len(nodes_with(status, "active")) == 3)

    waiting = submit(site, "waiting", nodes=3, priority=-1)
    site.regrow("stop", "waiting")
    assert waiting.status()["state"] == "stopped"
    assert "the newest checkpoint is at step" in site.regrow("stop", "job").stdout
    assert job.status()["state"] == "stopped"
    wait_for(lambda: queue(site)["idle"] == 3)
    (job.out / "finish").touch()
    site.regrow("submit", "job.yaml")
    until_state(job, "succeeded")
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


@pytest.mark.extended
def test_a_job_whose_controller_is_killed_saves_and_starts_again(site):
    govern(site, nodes=2)
    job = submit(site, "job", nodes=2)
    job.until_training()
    processes.read_pid_file(job.folder / "controller.pid").kill()
    job.until_training(generation=2)
    finish(job)
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_sigterm_leaves_the_jobs_running_and_ctrl_c_suspends_them(site):
    governor = govern(site, nodes=1)
    job = submit(site, "job")
    job.until_training()
    governor.terminate()
    assert governor.wait(PATIENCE_SECONDS) == 3
    job.until_more_steps()
    (site.folder / "other.yaml").write_text("{name: shared, nodes: 1, env: {A: b}}")
    assert "env: the nodes of shared are still running" in (
        site.regrow("govern", "other.yaml", code=2).stderr
    )

    governor = govern(site, nodes=2)
    wait_for(lambda: queue(site)["ready"] == 2)
    assert "already running" in site.regrow("govern", "shared.yaml", code=2).stderr
    assert job.status()["generation"] == 1
    governor.send_signal(signal.SIGINT)
    assert governor.wait(PATIENCE_SECONDS) == 3
    site.assert_nothing_left()
    assert job.status()["state"] == "queued"

    govern(site, nodes=1)
    job.until_training(generation=2)
    finish(job)
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


@pytest.mark.extended
def test_a_job_that_will_not_save_loses_its_nodes_when_its_grace_is_over(site):
    govern(site, nodes=1, grace=2)
    (site.folder / "script.py").write_text(
        "import os, signal, subprocess, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "orphan = subprocess.Popen(['sleep', '1000'], start_new_session=True)\n"
        "open('orphan', 'w').write(str(orphan.pid))\ntime.sleep(1000)"
    )
    site.job(["script.py"], "deaf", recovery={"stop_timeout": "1h"})
    site.regrow("submit", "deaf.yaml")
    pid = wait_for(lambda: (path := site.folder / "orphan").exists() and path.read_text())
    orphan = psutil.Process(int(pid))
    submit(site, "high", priority=1).until_training()
    assert not processes.is_alive(orphan)
    assert read_status(JobFolder("deaf")).state == "queued"


SLOW_TO_SAVE = """
import os, signal, sys, time

def save(*_):
    open("saving", "w").close()
    time.sleep(float(sys.argv[1]))
    open("saved", "w").close()
    sys.exit()

signal.signal(signal.SIGTERM, save)
open("training", "w").close()
time.sleep(1000)
"""


def submit_slow_saver(site, seconds, **fields):
    (site.folder / "script.py").write_text(SLOW_TO_SAVE)
    site.job(["script.py", seconds], "slow", **fields)
    site.regrow("submit", "slow.yaml")
    wait_for((site.folder / "training").exists)


@pytest.mark.soak
def test_an_unmodified_script_has_the_whole_grace_to_save(site):
    govern(site, nodes=1, grace="5m")
    submit_slow_saver(site, 35)
    submit(site, "high", priority=1).until_training()
    assert (site.folder / "saved").exists()


@pytest.mark.soak
def test_a_node_comes_back_from_a_job_that_ended_between_governors(site):
    governor = govern(site, nodes=1)
    submit_slow_saver(site, 1000, recovery={"stop_timeout": "1h"})
    site.start("stop", "slow")
    wait_for((site.folder / "saving").exists)
    governor.kill()
    governor = govern(site, nodes=1)
    wait_for(lambda: len(Job(site, "shared.pool").events("flow_linked")) == 2)
    wait_for(lambda: not ClusterStore().status.read().jobs)
    governor.kill()
    site.regrow("stop", "slow", "--force")
    govern(site, nodes=1)
    submit(site, "next").until_training()
