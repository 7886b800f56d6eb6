"""Deployments on a real server with a real worker: schedules, cancelling, events and sending."""

import json
import shutil
import subprocess
import sys
import threading

import httpx
import psutil
import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from harness import ENDLESS, ROOT, Job, Site, wait_for
from prefect_server import STUBBORN, Server, in_the_documents, serve
from regrow.infra.system import processes


def test_cancelling_with_no_worker_saves_and_stops_and_events_tell_the_story(site, prefect_api):
    server = Server(prefect_api)
    faults = [{"rank": 1, "step": 4, "at": "forward", "do": "kill"}]
    job = site.trainer({**ENDLESS, "faults": faults}, "told", nodes=2).start()
    job.until_training(generation=2)
    run = server.cancel(job)
    job.wait(code=3)
    assert server.end_of(run)["type"] == "CANCELLED"
    assert job.checkpoints()[-1] == job.notes("samples")[-1]["step"]
    wait_for(lambda: len(server.events("told")) == 3)
    fault, recovered, stopped = server.events("told")
    assert [one["event"] for one in (fault, recovered, stopped)] == [
        "regrow.job.fault",
        "regrow.job.recovered",
        "regrow.job.stopped",
    ]
    assert (fault["payload"]["node"], recovered["payload"]["steps_redone"]) == ("node-2", 1)
    assert "cancelled in Prefect" in stopped["payload"]["message"]


def test_a_schedule_is_refused_with_no_lasting_server(bare_site):
    bare_site.script("", retrain={"data": "data", "metric": "loss"})
    said = bare_site.regrow("schedule", "job.yaml", "--cron", "0 3 * * *", code=2).stderr
    assert "regrow serve" in said
    bare_site.script("")
    assert "no `retrain` section" in bare_site.regrow("retrain", "job.yaml", code=2).stderr


@pytest.mark.extended
def test_the_documented_automation_notifies_of_a_fault(site, prefect_api):
    heard = []

    def listen(environ, start_response):
        heard.append(Request(environ).get_data(as_text=True))
        return Response()(environ, start_response)

    hook, server = make_server("127.0.0.1", 0, listen), Server(prefect_api)
    threading.Thread(target=hook.serve_forever, daemon=True).start()
    try:
        kind = server("block_types/slug/custom-webhook")["id"]
        [schema] = server(
            "block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}}
        )
        data = {
            "name": "hook",
            "url": f"http://127.0.0.1:{hook.server_port}",
            "json_data": {"text": "{{body}}"},
        }
        block = {
            "name": "hook",
            "data": data,
            "block_type_id": kind,
            "block_schema_id": schema["id"],
        }
        text = in_the_documents("## Events").replace(
            "BLOCK_ID", server("block_documents/", block)["id"]
        )
        automation = server("automations/", json.loads(text))["id"]
        site.trainer(
            {"faults": [{"rank": 1, "step": 4, "at": "forward", "do": "kill"}]}, nodes=2
        ).run()
        wait_for(lambda: any("rank 1 on node-2 was killed by SIGKILL" in one for one in heard))
        httpx.delete(f"{prefect_api}/automations/{automation}", trust_env=False)
    finally:
        hook.shutdown()
        hook.server_close()


@pytest.mark.soak
def test_a_schedule_fires_under_regrow_serve_which_saves_its_jobs_when_it_stops(bare_site):
    site, (process, server) = bare_site, serve(bare_site)
    example = shutil.copytree(ROOT / "examples/retrain", site.folder / "example") / "job.yaml"
    assert (
        "not a cron expression"
        in site.regrow("schedule", example, "--cron", "daily", code=2).stderr
    )
    assert "belongs to" in site.regrow("unschedule", "retrain", code=2).stderr
    assert "already running" in site.regrow("serve", code=2).stderr
    site.regrow("schedule", example, "--cron", "* * * * *")
    wait_for((site.home / "models/sensors/latest").exists, "the schedule to fire")
    site.regrow("unschedule", "sensors")
    assert "None is" in site.regrow("unschedule", "sensors", code=2).stderr

    form = server("deployments/name/train/train")["parameter_openapi_schema"]
    assert form["required"] == ["job_file"]
    assert all(field["description"] for field in form["properties"].values())
    refused = server.end_of(server.start("train/train", job_file="/absent.yaml"))
    assert (refused["name"], "Cannot read the job file" in refused["message"]) == ("Refused", True)

    job = site.trainer(ENDLESS)
    server.start("train/train", job_file=str(site.folder / "job.yaml"), nodes=2)
    assert job.until_training()["world_size"] == 2
    process.terminate()
    assert process.wait() == 0
    site.assert_nothing_left()
    assert job.checkpoints()[-1] == job.status()["step"] == job.notes("samples")[-1]["step"]


@pytest.mark.soak
def test_a_served_job_outlasts_its_server_and_its_worker(bare_site, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("server")) as other:
        api = other.regrow("ui").stdout.strip().removesuffix("/v2/runs") + "/api"
        quick = {"PREFECT_CLIENT_MAX_RETRIES": "0", "PREFECT_WORKER_QUERY_SECONDS": "0.05"}
        bare_site.env |= {"PREFECT_API_URL": api, "PREFECT_HOME": str(bare_site.folder), **quick}
        process, server = serve(bare_site)
        job = bare_site.trainer(ENDLESS, nodes=2)
        server.start("train/train", job_file=str(bare_site.folder / "job.yaml"))
        job.until_training()
        [worker] = psutil.Process(process.pid).children()
        other.regrow("down")
    # At that pace, Prefect's own worker gives up within a few seconds. Each step sleeps.
    job.until_training(step=job.status()["step"] + 400)
    assert processes.is_alive(worker)
    worker.kill()
    bare_site.regrow("fault", "job", "kill-worker")
    job.until_training(generation=2)
    process.terminate()
    assert process.wait() == 0
    bare_site.assert_nothing_left()
    assert job.checkpoints()[-1] == job.notes("samples")[-1]["step"]


@pytest.mark.soak
@pytest.mark.parametrize("stop_timeout", [1, 35], ids=["in time", "past the worker's patience"])
def test_cancelling_on_a_worker_leaves_no_descendant(bare_site, stop_timeout):
    _, server = serve(bare_site)
    standing = set(bare_site.processes())
    job = bare_site.script(STUBBORN, recovery={"stop_timeout": stop_timeout})
    server.start("train/train", job_file=str(bare_site.folder / "job.yaml"))
    wait_for((bare_site.folder / "ready").exists)
    assert server.end_of(server.cancel(job))["type"] == "CANCELLED"
    wait_for(lambda: set(bare_site.processes()) <= standing, "the job's processes to end")
    assert "`regrow serve` is stopped" in bare_site.regrow("down").stdout


@pytest.mark.soak
def test_a_job_is_sent_to_a_controller_host_and_cancelled_there(aws, bare_site):
    host, (_, server) = bare_site, serve(bare_site)
    (folder := host.folder / "laptop").mkdir()
    laptop = Site(folder, server.api)
    laptop.env |= {**aws.environment("sender"), "API_KEY": "correct-horse-battery"}
    (folder / "boot.sh").write_text("touch $REGROW_NODE_ROOT/booted")
    fields = {"secrets": ["API_KEY"], **aws.provider(lifecycle_script="../boot.sh")}
    laptop.trainer(ENDLESS, **{**fields, "provider": {**fields["provider"], "subnets": "subnet-0"}})
    assert "provider.subnets is subnet-0" in laptop.regrow("send", "job.yaml", code=2).stderr
    sent, job = laptop.trainer(ENDLESS, **fields), Job(host, "job")
    assert "It has started" in laptop.regrow("send", "job.yaml").stdout
    shutil.rmtree(folder / "project")
    [node] = job.until_training()["nodes"]
    assert (aws.machines.root(node["machine"]) / "booted").exists()
    assert psutil.Process(node["worker_pids"][0]).cwd().startswith(str(host.folder / "machines"))
    run = server.cancel(job)
    assert server.end_of(run)["type"] == "CANCELLED"
    assert not aws.ec2.instances()
    assert job.values("checkpoint_saved", "step")[-1] == sent.notes("samples")[-1]["step"]
    assert "correct-horse" not in json.dumps(server(f"flow_runs/{run}"))


@pytest.mark.extended
def test_prefect_yaml_deploys_train_and_a_scheduled_retrain(bare_site):
    from prefect.workers.process import ProcessWorker

    site = bare_site
    api = site.regrow("ui").stdout.strip().removesuffix("/v2/runs") + "/api"
    server, env = Server(api), {**site.env, "PREFECT_API_URL": api, "PWD": str(site.folder)}
    env["PREFECT_HOME"] = str(site.folder / "prefect")

    def prefect(*words):
        subprocess.run(
            [sys.executable, "-m", "prefect", "--no-prompt", *words], env=env, check=True
        )

    # `prefect work-pool create` would ask GitHub for a template.
    template = ProcessWorker.get_default_base_job_template()
    server("work_pools/", {"name": "regrow", "type": "process", "base_job_template": template})
    shutil.copytree(ROOT / "examples", site.folder / "examples")
    shutil.copy(ROOT / "prefect.yaml", site.folder)
    prefect("deploy", "--all")
    assert server("deployments/name/govern/govern")["work_pool_name"] == "regrow"
    [schedule] = server("deployments/name/retrain/retrain")["schedules"]
    assert (schedule["active"], schedule["schedule"]["cron"]) == (True, "0 3 * * *")
    job = site.trainer(
        {"faults": [{"rank": 0, "step": 8, "at": "forward", "do": "kill-node"}]}, nodes=2
    )
    runs = [
        server.start("retrain/retrain"),
        server.start("train/train", job_file=str(site.folder / "job.yaml")),
    ]
    prefect("worker", "start", "--pool", "regrow", "--run-once")
    assert [server.end_of(run)["name"] for run in runs] == ["Promoted", "Completed"]
    job.assert_faults_fired()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_governor_runs_as_a_deployment_and_its_jobs_as_runs_of_their_own(bare_site):
    site = bare_site
    _, server = serve(site)
    (site.folder / "shared.yaml").write_text("nodes: 1")
    governing = server.start("govern/govern", cluster_file=str(site.folder / "shared.yaml"))
    wait_for(lambda: site.regrow("queue", code=None).returncode == 0)
    job = site.trainer(ENDLESS)
    site.regrow("submit", "job.yaml")
    job.until_training()
    training = job.values("flow_linked", "url")[-1].rpartition("/")[2]
    assert server(f"flow_runs/{training}")["parent_task_run_id"] is None

    server(f"flow_runs/{governing}/set_state", {"state": {"type": "CANCELLING"}})
    assert server.end_of(governing)["type"] == "CANCELLED"
    job.until_more_steps()
    (job.out / "finish").touch()
    assert server.end_of(training)["type"] == "COMPLETED"
    job.assert_undisturbed_result()
