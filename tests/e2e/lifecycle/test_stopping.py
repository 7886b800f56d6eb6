"""However a job is stopped, it saves at one step and leaves nothing behind."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from harness import ENDLESS, nodes_with, wait_for


def last_steps(job):
    """The last step that each rank reduced."""
    return set({note["rank"]: note["step"] for note in job.notes("samples")}.values())


@pytest.mark.extended
def test_every_way_of_stopping_saves_at_an_agreed_step_and_loses_none(site):
    def one_rank(status):
        os.kill(nodes_with(status, "active")[-1]["worker_pids"][0], signal.SIGTERM)

    def every_process(_):
        for process in site.processes():
            process.terminate()

    ways = [
        lambda _: os.killpg(job.process.pid, signal.SIGINT),
        lambda _: job.process.terminate(),
        lambda _: site.regrow("stop", "job"),
        one_rank,
        every_process,
    ]
    job, step = site.trainer(ENDLESS, nodes=3, spares=1), 0
    for generation, stop in enumerate(ways, start=1):
        job.start(start_new_session=True)
        stop(job.until_training(spares=1, generation=generation, step=step + 3))
        job.wait(code=3)
        assert not site.processes()
        [step] = last_steps(job)
        status = job.status()
        assert (status["state"], status["step"], job.checkpoints()[-1]) == ("stopped", step, step)
    job.start().until_training(spares=1, generation=6, step=step + 1)
    job.finish()
    job.assert_undisturbed_result()
    steps = [note["step"] for note in job.notes("samples") if note["rank"] == 0]
    assert steps == list(range(1, len(steps) + 1))
    assert len(job.events("checkpoint_saved")) == 1 + len(ways) + 1


@pytest.mark.extended
def test_a_stop_that_meets_a_lost_rank_0_is_saved_by_a_survivor(site):
    job = site.trainer(ENDLESS, nodes=3).start()
    first = nodes_with(job.until_training(), "active")[0]
    os.killpg(first["pid"], signal.SIGSTOP)
    site.regrow("stop", "job")
    job.wait(code=3)
    assert job.checkpoints()[-1] >= max(last_steps(job)) - 1 >= 2
    job.start().until(lambda status: status["state"] == "training")
    job.finish()
    job.assert_undisturbed_result()


STUBBORN = """
import multiprocessing, os, pathlib, signal, subprocess, threading, torch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 1000 & sleep 1000"], start_new_session=True)
batches = iter(torch.utils.data.DataLoader(torch.ones(100, 1000), num_workers=1))
kept = next(batches)
lock = multiprocessing.get_context("spawn").Lock()  # a named semaphore in /dev/shm
print("\\rbar 1\\rbar 2", end="")
pathlib.Path(f"ready-{os.getpid()}").write_text(lock._semlock.name)
threading.Event().wait()
"""


@pytest.mark.extended
def test_no_descendant_or_shared_memory_outlives_a_node_or_the_job(site):
    job = site.script(STUBBORN, nodes=2, recovery={"stop_timeout": 1}).start()
    wait_for(lambda: len(list(site.folder.glob("ready-*"))) == 2)
    agents = [psutil.Process(node["pid"]) for node in job.status()["nodes"]]
    first = [process for agent in agents for process in agent.children(recursive=True)]
    wait_for(lambda: "[rank 0] bar 1" in job.terminal())
    site.regrow("fault", "job", "freeze-node")
    wait_for(lambda: len(list(site.folder.glob("ready-*"))) == 4)
    wait_for(lambda: not [p for p in first if p in site.processes() and p.name() == "sleep"])
    pids = {process.pid for process in first + site.processes()}
    job.process.terminate()
    job.wait(code=3)
    assert not site.processes()
    assert not [path for pid in pids for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
    for ready in site.folder.glob("ready-*"):
        assert not Path("/dev/shm", f"sem.{ready.read_text().lstrip('/')}").exists()


@pytest.mark.parametrize("then", ["down", "give up", "run another size"])
def test_steps_go_on_without_a_controller_and_are_saved(site, then):
    timeout = 1 if then == "give up" else "1h"
    job = site.trainer(ENDLESS, nodes=2, recovery={"orphan_timeout": timeout}).start()
    job.until_training()
    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    killed_at = max(last_steps(job))
    wait_for(lambda: min(last_steps(job)) > killed_at)
    assert "controller is gone" in job.status()["reason"]
    if then == "run another size":
        job.start("--nodes", 3).until_training(generation=2)
        job.finish()
        job.assert_undisturbed_result()
        assert job.values("state_restored", "step")[-1] > killed_at
        return
    if then == "down":
        assert "2 nodes" in site.regrow("down").stdout
    site.assert_nothing_left()
    assert {job.checkpoints()[-1]} == last_steps(job)


@pytest.mark.soak
def test_a_suspended_controller_evicts_nobody(site):
    job = site.trainer(ENDLESS, nodes=2, spares=1, recovery={"heartbeat_timeout": 2}).start()
    step = job.until_training(spares=1)["step"]
    job.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: min(last_steps(job)) > step + 150)  # each step sleeps, so well past 2 s
    job.process.send_signal(signal.SIGCONT)
    job.finish()
    assert not job.events("node_lost")


def test_a_detached_job_outlives_its_terminal_and_cannot_be_started_twice(site):
    job = site.trainer(ENDLESS, nodes=2)
    shell = site.start("run", "job.yaml", "--detach", start_new_session=True)
    assert shell.wait() == 0
    assert "/runs/flow-run/" in job.terminal()
    with pytest.raises(ProcessLookupError):  # nothing is left for a logout to hang up on
        os.killpg(shell.pid, signal.SIGHUP)
    job.until_training()
    assert "already running" in job.run(code=2).stderr
    assert "node-1, node-2" in site.regrow("fault", "job", "kill-node", "--node=x", code=2).stderr
    follower = site.start("events", "job", "--follow")
    site.regrow("down")
    assert follower.wait() == 0
    assert "stopped at step" in job.terminal()
    site.assert_nothing_left()
