"""Regrow's commands, drills and stores, on a script under `regrow.protect`."""

import contextlib
import json
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import operated
from elasticity import NEVER, kill
from harness import (
    FIXTURES,
    SCRIPTS,
    assert_each_sample_once,
    assert_same,
    history,
    nodes_with,
    on_ranks,
    wait_for,
)
from launchers import codes, rendezvous_flags, start_host
from prefect_server import Server, run_of, suspend

pytestmark = pytest.mark.extended


def job_of(site, before=(), step_seconds=0.02, steps=None, **fields):
    (out := site.folder / "out").mkdir(exist_ok=True)
    options = json.dumps({"out": str(out), "step_seconds": step_seconds, "steps": steps})
    words = [*before, str(SCRIPTS / "operated.py"), options]
    job = site.job(words, **{"nodes": 2} | fields)
    job.out, job.words = out, words
    return job


def assert_undisturbed(job):
    """Returns the result, which is that of two ranks without Regrow's launcher."""
    result, calm = torch.load(job.out / "result.pt"), job.site.folder / "calm"
    calm.mkdir()
    on_ranks(2, operated.main, json.dumps({"out": str(calm), "steps": result["step"]}))
    assert_same(result, torch.load(calm / "result.pt"))
    assert history(job.out) == history(calm)
    return result


def assert_no_step_redone(job):
    made = [(note["step"], note["rank"]) for note in job.notes("batches")]
    assert len(made) == len(set(made))


def test_a_notice_a_pause_and_a_stop_cost_no_step_and_drills_at_most_one(site, prefect_api):
    server = Server(prefect_api)
    job = job_of(site, health={"hang_timeout": "2s"}).start()
    status = job.until_training()
    assert status["loss"] > 0
    assert status["metrics"]["error"] > 0

    kill(nodes_with(status, "active")[:1], signal.SIGTERM)
    job.until_size(2, resizes=1)
    suspend(server, job, 3600)
    job.until(lambda now: now["state"] == "waiting" and "paused" in now["reason"])
    assert job.checkpoints()[-1] == len(history(job.out))
    server(f"flow_runs/{run_of(job)}/resume", {})
    job.until_more_steps(3)
    site.regrow("stop", "job")
    job.wait(code=3)
    assert job.checkpoints()[-1] == len(history(job.out))
    job.start()
    wait_for(lambda: len(job.events("job_started")) == 2)
    job.until_more_steps(3)
    assert_no_step_redone(job)
    assert not job.events("diagnosed")

    for count, kind in enumerate(["hang", "nan"], 1):
        site.regrow("fault", "job", kind)
        job.until(lambda _, count=count: len(job.events("recovered")) >= count)
        job.until_more_steps(3)
    job.finish()
    result = assert_undisturbed(job)
    ledger = json.loads(site.regrow("report", "job", "--json").stdout)
    assert (ledger["step"], ledger["protected"]) == (result["step"], True)
    assert all(one["steps_redone"] <= 1 for one in ledger["incidents"])
    site.regrow("export", "job", "-o", "model.safetensors")
    assert_same(safetensors.torch.load_file("model.safetensors"), result["model"])


def test_with_the_home_and_every_node_gone_a_job_resumes_from_s3(aws, monkeypatch, request):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    site = request.getfixturevalue("site")
    policy = {"path": "s3://team-bucket/runs/job", "every": "10 steps"}
    job = job_of(site, checkpoints=policy).start()
    job.until(lambda _: max(job.values("checkpoint_saved", "step"), default=0) >= 10)
    for process in site.processes():
        process.kill()
    site.assert_nothing_left()
    shutil.rmtree(site.home)
    job.start().until_training(step=len(history(job.out)))
    job.finish()
    assert job.values("state_restored", "rung") == ["storage"]
    assert job.values("state_restored", "step")[0] >= 10
    assert_undisturbed(job)


def test_a_stored_checkpoint_of_format_1_resumes_inside_its_epoch(site):
    job = job_of(site, steps=15)
    job.run("--from", FIXTURES / "checkpoint-1-protected")
    (calm := site.folder / "calm").mkdir()
    on_ranks(2, operated.main, json.dumps({"out": str(calm), "steps": 15}))
    assert history(job.out) == history(calm)[9:]
    assert_same(*(torch.load(one / "result.pt") for one in (job.out, calm)), exact=False)


def test_the_next_workers_are_forked_ahead_and_outlast_a_scheduler_s_warning(site):
    job = job_of(site).start()
    workers = [psutil.Process(node["worker_pids"][0]) for node in job.until_training()["nodes"]]

    def successor(worker):
        idle = [one for one in worker.parent().children() if one != worker and ignores_sigterm(one)]
        return idle[0] if idle else None

    def ignores_sigterm(process):
        with contextlib.suppress(OSError):
            mask = Path(f"/proc/{process.pid}/status").read_text().split("SigIgn:")[1].split()[0]
            return int(mask, 16) & 1 << signal.SIGTERM - 1

    successors = [wait_for(partial(successor, worker)) for worker in workers]
    successors[0].terminate()
    workers[1].kill()
    status = job.until_training(generation=2)
    assert [node["worker_pids"] for node in status["nodes"]] == [[one.pid] for one in successors]
    job.finish()
    assert_undisturbed(job)


def test_a_launched_shell_script_goes_past_its_training_only_once(site):
    Path("run.sh").write_text(f'{sys.executable} "$@"\necho "$RANK" >> after\n')
    job = job_of(site, ["sh", "run.sh"])
    words = [*rendezvous_flags(2), "--name", "job", "--no-python", *job.words]
    start_host(job, *words)
    other = site.start("launch", *words)
    job.until_training()
    site.regrow("fault", "job", "kill-worker")
    job.until_training(generation=2)
    job.finish()
    assert codes([other]) == [0]
    assert sorted(Path("after").read_text().split()) == ["0", "1"]
    assert job.values("recovered", "steps_redone") in ([0], [1])
    assert_undisturbed(job)


@pytest.mark.soak
def test_scale_takes_only_sizes_that_keep_the_batch(site):
    job = job_of(site, elastic=NEVER | {"min_nodes": 1, "max_nodes": 4}).start()
    job.until_training()
    assert "its sizes are 1, 2, 4" in site.regrow("scale", "job", 3, code=2).stderr
    for resizes, size in enumerate([1, 4], 1):
        site.regrow("scale", "job", size)
        job.until_size(size, resizes=resizes, steps=8)
    job.finish()
    assert_no_step_redone(job)
    steps = history(job.out)
    assert {len(step["seen"]) for step in steps} == {operated.BATCH}
    assert_each_sample_once(steps, operated.SAMPLES)


@pytest.mark.soak
def test_a_slow_node_is_swapped_for_a_spare(site):
    job = job_of(site, step_seconds=0.05, spares=1).start()
    slow = nodes_with(job.until_training(spares=1), "active")[-1]["id"]
    site.regrow("fault", "job", "slow-node")
    status = job.until_size(2, resizes=1)
    job.finish()
    assert slow not in [node["id"] for node in nodes_with(status, "active")]
    assert_no_step_redone(job)
    assert_undisturbed(job)
