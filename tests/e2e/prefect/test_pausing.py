"""Pause and Resume, with the requests that Prefect's UI makes."""

import os
import signal

import pytest

import without_prefect
from harness import ENDLESS, nodes_with, wait_for
from prefect_server import Server, run_of, serve, state_of, suspend
from regrow.core.job import events as ev


def last_step(job):
    return max(note["step"] for note in job.notes("samples"))


def until_paused(job):
    status = job.until(lambda now: now["state"] == "waiting" and "paused" in now["reason"])
    assert job.checkpoints()[-1] == last_step(job)
    return status


def kill_a_node(status):
    os.killpg(nodes_with(status, "active")[0]["pid"], signal.SIGKILL)


@pytest.mark.extended
def test_a_pause_saves_and_waits_and_faults_are_healed_during_it_and_after(site, prefect_api):
    server = Server(prefect_api)
    job = site.trainer(ENDLESS | {"batch_seconds": 0.02}, nodes=2).start()
    job.until_training()

    suspend(server, job, 3600)
    status, step = until_paused(job), last_step(job)
    kill_a_node(status)
    job.until_event("node_admitted", 3)
    assert (last_step(job), state_of(server, job)) == (step, "PAUSED")
    assert server(f"flow_runs/{run_of(job)}/resume", {})["status"] == "ACCEPT"
    status = job.until_training(generation=2, step=step + 3)
    job.assert_no_step_redone()
    assert (status["resizes"], status["incidents"]) == (0, 0)

    kill_a_node(status)
    job.until_training(generation=3)
    assert job.values("diagnosed", "cause") == ["node_lost"]

    # A successor keeps the pause, whose timeout then ends it.
    suspend(server, job, 3600)
    until_paused(job)
    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    job.start().until_event("flow_linked", 2)
    wait_for(lambda: state_of(server, job) == "PAUSED")
    until_paused(job)
    suspend(server, job, 1)
    job.until_training(generation=4)
    assert "timed out" in job.values("pause_ended", "reason")[-1]
    wait_for(lambda: state_of(server, job) == "RUNNING")

    server(f"flow_runs/{run_of(job)}/set_state", {"state": {"type": "PAUSED"}})
    until_paused(job)
    step, run = last_step(job), server.cancel(job)
    job.wait(code=3)
    assert server.end_of(run)["type"] == "CANCELLED"
    assert job.checkpoints()[-1] == last_step(job) == step

    (job.out / "finish").touch()
    job.run()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_deployment_s_run_is_resumed_in_its_own_process(bare_site):
    _, server = serve(bare_site)
    job = bare_site.trainer(ENDLESS | {"batch_seconds": 0.02})
    run = server.start("train/train", job_file=str(bare_site.folder / "job.yaml"))
    wait_for(lambda: job.events("steps_flowing"))
    suspend(server, job, 3600)
    until_paused(job)
    server(f"flow_runs/{run}/resume", {})
    kill_a_node(job.until_training(generation=2))
    job.until_training(generation=3)
    (job.out / "finish").touch()
    assert server.end_of(run)["type"] == "COMPLETED"
    assert len(job.events("flow_linked")) == 1
    job.assert_undisturbed_result()


OWN_LOOP = """
import pathlib, time, regrow
saved = pathlib.Path("saved")
step = int(saved.read_text()) if saved.exists() else 0
with open("starts", "a") as starts:
    print(step, file=starts)
while not (regrow.elastic_event_detected() or pathlib.Path("finish").exists()):
    step += 1
    pathlib.Path("stepped").touch()
    time.sleep(0.01)
saved.write_text(str(step))
"""


@pytest.mark.extended
def test_a_script_with_its_own_loop_saves_and_is_started_again(site):
    job = site.script(OWN_LOOP)
    with without_prefect.controlled(job) as controller:
        wait_for((site.folder / "stepped").exists)
        controller.record(ev.PauseRequested(reason="paused"))
        without_prefect.until(controller, lambda state: state.waiting == "paused", "the pause")
        saved = (site.folder / "saved").read_text()
        (site.folder / "finish").touch()
        controller.record(ev.PauseEnded(reason="resumed"))
    assert (site.folder / "starts").read_text().split() == ["0", saved]
    assert not job.events("resized") + job.events("diagnosed")
