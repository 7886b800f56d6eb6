"""Prefect's side of a controller's death: restarts, retries, and a record that ends up true."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

from harness import ENDLESS, ROOT, wait_for
from prefect_server import STUBBORN, Server, in_the_documents, serve
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.recovery.run_requests import RunRequest, giving_up, job_ending
from regrow.infra.jobs import run_requests
from regrow.infra.retraining.retrainer import Retrainer
from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes
from retraining_project import LEFT, Project


def runs(job):
    return [link.rpartition("/")[2] for link in job.values("flow_linked", "url")]


def count_with_restarts(server, job):
    name = server(f"flow_runs/{runs(job)[0]}")["name"]
    return len(server("flow_runs/filter", {"flow_runs": {"name": {"any_": [name]}}}))


def controller(name):
    return wait_for(lambda: processes.read_pid_file(JobFolder(name).controller_pid), "a controller")


def kill(*victims):
    for victim in victims:
        victim.kill()
    assert processes.wait_gone(victims, 60)


def until_taken_over(job, times):
    wait_for(lambda: len(runs(job)) > times, "the next controller")
    assert job.values("taken_over", "term") == [*range(1, times + 1)]


def set_state(server, run, kind):
    server(f"flow_runs/{run}/set_state", {"state": {"type": kind}, "force": True})


def state_of(server, run):
    return server(f"flow_runs/{run}")["state"]["type"]


def tasks(server, run, kind="RUNNING"):
    wanted = {"flow_run_id": {"any_": [run]}, "state": {"type": {"any_": [kind]}}}
    return server("task_runs/filter", {"task_runs": wanted})


def until_seen_training(server, job):
    wait_for(lambda: any(one["name"].startswith("train") for one in tasks(server, runs(job)[-1])))


def assert_crashed(server, run):
    assert server.end_of(run)["type"] == "CRASHED"
    wait_for(lambda: tasks(server, run, "CRASHED") and not tasks(server, run), "its tasks to end")


def finish(server, job):
    (job.out / "finish").touch()
    assert server.end_of(runs(job)[-1])["type"] == "COMPLETED"
    assert len(job.events("job_started")) == len(job.notes("entries")) == 1
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


def start(server, job, **parameters):
    run = server.start("train/train", job_file=str(job.site.folder / "job.yaml"), **parameters)
    job.until_training()
    return run


def test_only_deaths_with_no_new_step_in_between_add_up():
    request = RunRequest(id="a")
    for step in (0, 0, 5, 5, 9, 9):
        assert not giving_up(request := request.after_crash(step))
    assert giving_up(request.after_crash(9)).outcome == "failed"


def test_a_stop_is_finished_by_a_successor_only_if_there_are_nodes():
    stopping = JobState(stop=ev.StopRequested(reason="asked"))
    assert job_ending(stopping, has_nodes=True, stop=None) is None
    assert job_ending(stopping, has_nodes=False, stop=None).reason == "asked"
    assert job_ending(JobState(), has_nodes=False, stop=None) is None
    assert job_ending(JobState(), has_nodes=True, stop="since").outcome == "stopped"


def test_a_restart_keeps_its_attempt_although_the_data_has_changed(tmp_path):
    (data := tmp_path / "data").write_text("1")
    spec = JobSpec(name="job", command=["t.py"], retrain={"data": str(data), "metric": "loss"})
    (first := Retrainer(spec, force=True)).begin()
    data.write_text("22")
    (restart := Retrainer(spec, force=False, begun=[first.attempt.job])).begin()
    (another := Retrainer(spec, force=False)).begin()
    assert restart.attempt.job == first.attempt.job != another.attempt.job


@pytest.mark.extended
def test_the_next_controller_and_regrow_stop_close_a_dead_run(site, prefect_api):
    server, job = Server(prefect_api), site.trainer(ENDLESS).start()
    job.until_training()
    until_seen_training(server, job)
    set_state(server, runs(job)[0], "CRASHED")
    wait_for(lambda: state_of(server, runs(job)[0]) == "RUNNING", "the live run to say so")

    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    until_taken_over(job.start(), 1)
    assert_crashed(server, runs(job)[0])
    until_seen_training(server, job)
    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    site.regrow("stop", "job")
    assert_crashed(server, runs(job)[1])


@pytest.mark.extended
def test_regrow_serve_restarts_a_controller_that_dies_alone_or_with_the_worker(site):
    process, server = serve(site)
    job = site.trainer(ENDLESS)
    start(server, job, fresh=True)
    for times in (1, 2):
        until_seen_training(server, job)
        workers = [p for p in psutil.Process(process.pid).children() if is_worker(p)]
        assert len(workers) == 1
        kill(*workers * (times - 1), controller("job"))
        until_taken_over(job, times)
        assert_crashed(server, runs(job)[-2])
        job.until_more_steps()
        (site.folder / "job.yaml").unlink(missing_ok=True)
    finish(server, job)
    assert count_with_restarts(server, job) == 3
    assert not run_requests.read_all()


def is_worker(process):
    return processes.is_alive(process) and "regrow.flows.worker" in process.cmdline()


class Stock:
    """Prefect's own tools, with prefect.yaml."""

    def __init__(self, site):
        from prefect.workers.process import ProcessWorker

        self.server, self.log = Server(site.env["PREFECT_API_URL"]), site.folder / "worker.txt"
        self._env = site.env | {"PWD": str(site.folder), "PREFECT_WORKER_QUERY_SECONDS": "1"}
        self._env["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] = "30"
        template = ProcessWorker.get_default_base_job_template()
        pool = {"name": "regrow", "type": "process", "base_job_template": template}
        if not self.server("work_pools/filter", {}):
            self.server("work_pools/", pool)
        shutil.copy(ROOT / "prefect.yaml", site.folder)
        self.run("deploy", "--name", "train")

    def _start(self, *words):
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "prefect", "--no-prompt", *words]
            return psutil.Popen(command, env=self._env, stdout=log, stderr=subprocess.STDOUT)

    def run(self, *words):
        assert self._start(*words).wait() == 0, self.log.read_text()

    @contextmanager
    def worker(self):
        worker = self._start("worker", "start", "--pool", "regrow")
        try:
            yield worker
        finally:
            processes.send_signal([worker], signal.SIGKILL)
            worker.wait()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_prefects_own_worker_restarts_by_a_hook_and_by_the_documented_automation(site, request):
    stock, job = Stock(site), site.trainer(ENDLESS)
    server, automation = stock.server, json.loads(in_the_documents("## When the controller dies"))
    automation["trigger"]["within"] = 45
    (site.folder / "restart.json").write_text(json.dumps(automation))
    stock.run("automation", "create", "--from-file", "restart.json")
    [made] = [one for one in server("automations/filter", {}) if one["name"] == automation["name"]]
    request.addfinalizer(
        lambda: httpx.delete(f"{server.api}/automations/{made['id']}", trust_env=False)
    )
    with stock.worker() as worker:
        first = start(server, job, fresh=True)
        until_seen_training(server, job)
        kill(controller("job"))
        until_taken_over(job, 1)
        assert_crashed(server, first)
        until_seen_training(server, job)
        kill(worker, controller("job"))
    with stock.worker():
        until_taken_over(job, 2)
        assert runs(job)[1] == runs(job)[2]
        wait_for(lambda: tasks(server, runs(job)[1], "CRASHED"))
        job.until_more_steps()
        finish(server, job)
    assert count_with_restarts(server, job) == 2


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_retry_leaves_a_live_controller_alone_and_never_starts_over(site):
    stock, job = Stock(site), site.trainer(ENDLESS)
    server = stock.server
    with stock.worker() as worker:
        run = start(server, job, fresh=True)
        (first := controller("job")).suspend()  # or it would put the state right at once
        try:
            set_state(server, run, "CRASHED")
            stock.run("flow-run", "retry", run)
            wait_for(lambda: "aborted by orchestrator" in stock.log.read_text(), "the second")
        finally:
            first.resume()
        job.until_more_steps()
        assert (controller("job"), runs(job), state_of(server, run)) == (first, [run], "RUNNING")
        kill(worker, first)

    set_state(server, run, "CRASHED")
    set_state(server, run, "SCHEDULED")
    with stock.worker():
        until_taken_over(job, 1)
        job.until_more_steps()
        site.regrow("stop", "job")
        assert server.end_of(run)["name"] == "Stopped"
        set_state(server, run, "SCHEDULED")
        job.until_training(generation=2, step=job.checkpoints()[-1] + 3)
        (job.out / "finish").touch()
        assert server.end_of(run)["type"] == "COMPLETED"
    assert job.values("job_started", "fresh") == [True, False]
    assert count_with_restarts(server, job) == 1
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "why",
    [
        "it keeps dying",
        pytest.param("regrow stop", marks=pytest.mark.soak),
        pytest.param("cancelled", marks=pytest.mark.soak),
    ],
)
def test_a_job_is_not_brought_back_and_leaves_no_descendant(site, why):
    process, server = serve(site)
    job = site.script(STUBBORN, recovery={"stop_timeout": 1})
    server.start("train/train", job_file=str(site.folder / "job.yaml"))
    wait_for((site.folder / "ready").exists)
    family = processes.with_descendants(
        psutil.Process(job.until_training(step=0)["nodes"][0]["pid"])
    )
    if why == "it keeps dying":
        for times in (1, 2):
            kill(controller("job"))
            until_taken_over(job, times)
        kill(controller("job"))
    else:
        serving = psutil.Process(process.pid)
        serving.suspend()  # so that no worker sees the death first
        try:
            kill(*filter(is_worker, serving.children()), controller("job"))
            server.cancel(job) if why == "cancelled" else site.regrow("stop", "job")
        finally:
            serving.resume()
    outcome, kind = ("failed", "FAILED") if why == "it keeps dying" else ("stopped", "CANCELLED")
    wait_for(lambda: job.events("job_ended"))
    assert job.status()["state"] == outcome
    wait_for(
        lambda: not run_requests.read_all() and state_of(server, runs(job)[-1]) in (kind, "CRASHED")
    )
    assert processes.wait_gone(family, 60)
    assert count_with_restarts(server, job) == (3 if why == "it keeps dying" else 1)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_restarted_retraining_goes_on_with_its_attempt_and_its_workers(site):
    (_, server), project = serve(site), Project(site)
    (site.folder / "hold").touch()
    first = server.start("retrain/retrain", job_file=str(site.folder / "job.yaml"), force=True)
    wait_for((site.folder / "reached").exists)
    job = site.job(["unused"], project.read("runs/0001.json")["job"])
    kill(controller(job.name))
    until_taken_over(job, 1)
    (site.folder / "hold").unlink()
    assert [server.end_of(run)["name"] for run in (first, runs(job)[1])] == ["Crashed", "Promoted"]
    assert len(list(project.registry.glob("runs/*"))) == 1
    assert len((site.folder / "entries").read_text().splitlines()) == 1
    assert project.weight() == pytest.approx(1 - LEFT)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_governor_is_restarted_and_closes_the_run_of_a_job_that_died(site):
    _, server = serve(site)
    (site.folder / "shared.yaml").write_text("nodes: 1")
    first = server.start("govern/govern", cluster_file=str(site.folder / "shared.yaml"))
    wait_for(lambda: site.regrow("queue", code=None).returncode == 0)
    job, pool = site.trainer(ENDLESS), site.job(["unused"], "shared.pool")
    site.regrow("submit", "job.yaml")
    job.until_training()
    kill(controller(pool.name))
    until_taken_over(pool, 1)
    assert server.end_of(first)["type"] == "CRASHED"
    assert job.until_more_steps()["generation"] == 1

    until_seen_training(server, job)
    (doomed := controller("job")).suspend()
    (site.home / "cluster/queue/job.json").unlink()  # so that no next run does it
    kill(doomed)
    assert_crashed(server, runs(job)[0])
    assert len(runs(job)) == 1
