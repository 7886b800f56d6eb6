"""Real jobs, with real faults, as each tool's own reader sees them."""

import json
import re
import socket
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import ENDLESS, ROOT, SCRIPTS, fault, undisturbed, wait_for
from regrow.training.runtime.session import Session

TOKEN = "a-token-that-must-stay-unseen"
DASHBOARD = ROOT / "infra" / "metrics" / "grafana.json"


def undisturbed_curve(options, steps):
    curve = {"loss": [], "lr": []}

    def log(session, metrics):
        for name, value in {**session.reporter.logged, **metrics}.items():
            curve[name].append((len(curve[name]) + 1, value))
        session.reporter.logged.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "log", log)
        undisturbed(options | {"steps": steps})
    return curve


def assert_trackers_have(curve, tracking, run, board):
    for name, series in curve.items():
        assert tracking.series(run, name) == series
        assert board[name] == [(step, pytest.approx(value)) for step, value in series]


def notices(job, start):
    return [reason for reason in job.values("notice", "reason") if reason.startswith(start)]


def sender_of(job):
    return [one for one in job.site.processes() if "regrow.infra.metrics" in one.cmdline()]


def scrape(port):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text
    return [one for family in text_string_to_metric_families(text) for one in family.samples]


def assert_dashboard_fits(samples):
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    shown = set()
    for target in targets:
        selectors = re.findall(r"(\w+)\{(.*?)\}", target["expr"])
        assert len(selectors) == len(re.findall(r"regrow_(?!job)", target["expr"])) > 0
        for name, matchers in selectors:
            own = [one.labels for one in samples if one.name == name]
            assert own, f"{name} is not exported"
            assert 'regrow_job="$job"' in matchers
            for label, value in re.findall(r'(\w+)!?="(.*?)"', matchers.replace("$job", "job")):
                assert value in {labels[label] for labels in own}
            assert set(re.findall("{{(.*?)}}", target["legendFormat"])) <= set(own[0])
            shown.add(name)
    assert shown == {one.name for one in samples}
    (jobs,) = [one["query"] for one in dashboard["templating"]["list"] if one["name"] == "job"]
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", jobs).groups()
    assert [one.labels[label] for one in samples if one.name == name] == ["job"]
    manual = (ROOT / "docs/how-to/metrics.md").read_text()
    assert [name for name in shown if f"`{name}`" not in manual] == []


def test_all_four_sinks_follow_a_job_through_two_lost_nodes(aws, site, tracking, read_board):
    faults = [fault(0, 6, "start", "kill-node"), fault(1, 11, "stepped", "kill-node")]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        metrics = {"prometheus": port, "cloudwatch": True, "tensorboard": True}
        metrics |= {"mlflow": tracking.url, "mlflow_experiment": "four"}
        options = {**ENDLESS, "faults": faults}
        keys = {"nodes": 2, "node_hour_price": 2, "recovery": {"heartbeat_timeout": 100}}
        keys["checkpoints"] = {"every": "1h", "snapshot_every": "never"}  # they need the agent
        job = site.trainer(options)
        command = [SCRIPTS / "unheard.py", json.dumps({"out": str(job.out), **options})]
        site.job(command, metrics=metrics, **keys)
        job.start()
        job.until(lambda _: notices(job, "metrics.prometheus fails: cannot listen"))
    job.until(lambda status: status["step"] > 14 and notices(job, "metrics.prometheus works"))

    samples = scrape(port)
    assert_dashboard_fits(samples)
    values = {(one.name, *sorted(one.labels.values())): one.value for one in samples}
    assert values["regrow_incidents_total", "job", "node_lost"] == 2
    assert values["regrow_world_size", "job"] == values["regrow_nodes", "active", "job"] == 2
    assert values["regrow_state", "job", "training"] == 1
    assert values["regrow_step", "job"] > 14
    assert 0 < values["regrow_goodput_ratio", "job"] < 1
    job.finish()

    job.assert_faults_fired()
    assert (job.out / "agent-frozen").exists()
    job.assert_undisturbed_result()
    steps = job.status()["step"]
    (run,) = tracking.runs("four")
    assert run.info.status == "FINISHED"
    assert_trackers_have(undisturbed_curve(options, steps), tracking, run, read_board("runs"))
    last = aws.made("PutMetricData")[-1].params["MetricData"]
    sent = {one["MetricName"]: one["Value"] for one in last}
    assert (sent["Step"], sent["Incidents"], sent["Training"]) == (steps, 2, 0)
    assert len(notices(job, "metrics.")) == 2
    assert not sender_of(job)


@pytest.mark.extended
def test_steps_go_on_while_a_sink_hangs_and_its_sender_is_frozen_or_killed(
    site, tracking, read_board
):
    site.env["MLFLOW_TRACKING_TOKEN"] = TOKEN
    tracking.set("hanging")
    metrics = {"tensorboard": "runs", "mlflow": tracking.url, "mlflow_experiment": "hanging"}
    job = site.trainer(ENDLESS, metrics=metrics).start()
    job.until(lambda _: tracking.troubled and list(Path("runs").glob("*/events*")))
    step = job.until_more_steps()["step"]
    job.until(lambda _: len(read_board("runs").get("loss", [])) >= step)  # one waits for no other

    (sender,) = sender_of(job)
    sender.suspend()
    job.until_more_steps()
    sender.kill()
    tracking.set("down")
    job.until(lambda _: notices(job, "metrics.mlflow fails"))
    job.finish()

    job.assert_undisturbed_result()
    assert len(notices(job, "the process that sends metrics ended with code -9")) == 1
    (failure,) = notices(job, "metrics.")
    assert "no: Bearer ***" in failure
    assert "`regrow metrics job` sends the rest" in job.terminal()
    assert not sender_of(job)
    for path in [site.folder / "terminal.txt", *filter(Path.is_file, job.folder.rglob("*"))]:
        assert TOKEN.encode() not in path.read_bytes(), path

    tracking.set("up")
    site.regrow("metrics", "job")
    (run,) = tracking.runs("hanging")
    curve = undisturbed_curve(ENDLESS, job.status()["step"])
    assert_trackers_have(curve, tracking, run, read_board("runs"))


@pytest.mark.soak
def test_a_stop_a_killed_controller_a_rollback_and_a_fresh_start(site, tracking, read_board):
    metrics = {"tensorboard": "runs", "mlflow": tracking.url, "mlflow_experiment": "lives"}
    keys = {"metrics": metrics, "checkpoints": {"keep_every": "5 steps"}}
    job = site.trainer(ENDLESS, **keys).start()
    job.until(lambda status: status["step"] > 12)
    site.regrow("stop", "job")
    job.wait(3)
    assert [run.info.status for run in tracking.runs("lives")] == ["KILLED"]

    job.start().until(lambda _: len(job.events("steps_flowing")) == 2)
    job.until(lambda _: tracking.runs("lives")[0].info.status == "RUNNING")
    heard = tracking.series(tracking.runs("lives")[0], "loss")[-1][0]
    job.process.kill()
    wait_for(lambda: not sender_of(job), "the sender to end with its controller")
    job.start().until_event("taken_over")
    job.until_more_steps()
    job.finish()
    assert len(job.events("workers_started")) == 2
    (run,) = tracking.runs("lives")
    curve = undisturbed_curve(ENDLESS, job.status()["step"])
    # Nodes train on and save with no controller, and nobody hears of those steps.
    kept = {step for step, _ in tracking.series(run, "loss")} | set(range(1, heard + 1))
    known = {name: [one for one in series if one[0] in kept] for name, series in curve.items()}
    assert max(kept) == len(curve["loss"])
    assert_trackers_have(known, tracking, run, read_board("runs"))

    job = site.trainer({"steps": 8}, **keys)
    job.run("--from", "5")
    first, second = tracking.runs("lives")
    assert (first.info.status, second.info.run_name) == ("FINISHED", "job from step 5")
    assert tracking.series(second, "loss") == curve["loss"][5:8]
    assert [step for step, _ in read_board("runs")["loss"]] == list(range(1, 9))

    (earlier,) = Path("runs").iterdir()
    earlier.rename("earlier")
    job.run("--fresh")
    *_, third = tracking.runs("lives")
    eight = {name: series[:8] for name, series in curve.items()}
    assert_trackers_have(eight, tracking, third, read_board("runs"))
    assert not earlier.exists()
