"""The sinks, fed in this process from a job folder that holds the fixtures."""

import contextlib
import json
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from harness import FIXTURES, wait_for
from in_process_cli import regrow
from regrow.infra.jobs import specs
from regrow.infra.metrics import sinks
from regrow.infra.state.curve import CurvePoint
from regrow.infra.state.home import JobFolder, take_lock
from regrow.infra.state.live_progress import LiveProgress

CURVE = (FIXTURES / "curve-1.jsonl").read_text().splitlines(keepends=True)


@pytest.fixture(autouse=True)
def _quick_retries_and_own_environment(monkeypatch):
    monkeypatch.setattr(sinks, "_RETRY_SECONDS", 0.01)
    with mock.patch.dict(os.environ):
        yield


def job_file(metrics, **keys):
    Path("train.py").touch()
    keys = {"command": ["train.py"], "metrics": metrics, **keys}
    (path := Path("fixture.yaml")).write_text(json.dumps(keys))
    return path


def ended_job(metrics, lines=CURVE, **keys):
    if "mlflow" in metrics:  # the tests share a database
        metrics = {"mlflow_experiment": Path.cwd().name, **metrics}
    (folder := JobFolder("fixture")).path.mkdir(parents=True, exist_ok=True)
    folder.spec.write_text(specs.from_file(job_file(metrics, **keys)).model_dump_json())
    shutil.copy(FIXTURES / "journal-2.jsonl", folder.journal)
    folder.curve.write_text("".join(lines))
    return folder


def lines_of(steps, **logged):
    points = [CurvePoint(time=1e9 + step, step=step, logged=logged) for step in steps]
    return [CURVE[0], *(f"{one.model_dump_json()}\n" for one in points)]


@contextlib.contextmanager
def feeding(folder, *names):
    last, said = threading.Event(), []
    with ThreadPoolExecutor(1) as thread:
        fed = thread.submit(sinks.feed, folder, names, last, said.append)
        try:
            yield said
        finally:
            last.set()
    assert fed.result()


def test_tensorboard_drops_the_steps_that_a_rollback_undid(read_board):
    ended_job({"tensorboard": True}, CURVE[:-2])
    regrow("metrics", "fixture")
    assert read_board("runs")["val_loss"] == [(3, 2.0)]
    ended_job({"tensorboard": True})
    for _ in range(2):
        assert "All of fixture is in tensorboard" in regrow("metrics", "fixture")
    after = {"loss": [(1, 1.5), (2, 0.75)], "lr": [(1, 0.5), (2, 0.125)], "val_loss": []}
    assert read_board("runs") == after


def test_tensorboard_gets_each_step_once_after_a_full_disk(read_board, files_limited_to):
    ended_job({"tensorboard": True}, lines_of(range(1, 1201), loss=1))
    with files_limited_to(30_000):
        assert "File too large" in regrow("metrics", "fixture", code=1)
    assert len(read_board("runs")["loss"]) == 500
    regrow("metrics", "fixture")
    assert read_board("runs")["loss"] == [(step, 1) for step in range(1, 1201)]


def test_what_was_sent_but_not_bookmarked_is_not_doubled(tracking, read_board):
    for steps in (600, 700):
        metrics = {"tensorboard": True, "mlflow": tracking.url}
        folder = ended_job(metrics, lines_of(range(steps), loss=1))
        regrow("metrics", "fixture")
        for name in metrics:
            (folder.path / f"sent-to-{name}.json").unlink()
    (run,) = tracking.runs(Path.cwd().name)
    once = [(step, 1) for step in range(700)]
    assert read_board("runs")["loss"] == tracking.series(run, "loss") == once


def test_a_format_1_bookmark_holds_for_its_own_place_only(read_board):
    folder = ended_job({"tensorboard": "runs"}, CURVE[:-2])
    bookmark = (FIXTURES / "bookmark-1.json").read_text().replace("/project", str(Path.cwd()))
    (folder.path / "sent-to-tensorboard.json").write_text(bookmark)
    regrow("metrics", "fixture")
    assert read_board("runs")["lr"] == [(3, 0.25)]
    ended_job({"tensorboard": "elsewhere"}, CURVE[:-2])
    regrow("metrics", "fixture")
    assert read_board("elsewhere")["lr"] == [(1, 0.5), (2, 0.5), (3, 0.25)]


@pytest.mark.parametrize("name", ["curve.jsonl", "sent-to-tensorboard.json"])
def test_a_later_format_is_refused(name):
    (path := ended_job({"tensorboard": True}).path / name).write_text('{"format":2}\n')
    said = " ".join(regrow("metrics", "fixture", code=2).split())
    assert name in said
    assert "format 2, and this release reads up to 1. Upgrade Regrow." in said
    assert path.read_text() == '{"format":2}\n'


def test_resending_needs_an_ended_job_with_a_tracker():
    assert "no job named" in regrow("metrics", "fixture", code=2)
    folder = ended_job({"prometheus": 9400})
    assert "neither metrics.tensorboard nor" in regrow("metrics", "fixture", code=2)
    folder.lock.parent.mkdir()
    with take_lock(folder.lock, 5):
        assert "is running" in regrow("metrics", "fixture", code=2)


def test_mlflow_gets_a_run_for_each_history_and_none_stays_open(tracking):
    ended_job({"mlflow": tracking.url})
    regrow("metrics", "fixture")
    first, second = tracking.runs(Path.cwd().name)
    assert (first.info.run_name, first.info.status) == ("fixture", "KILLED")
    assert (second.info.run_name, second.info.status) == ("fixture from step 1", "KILLED")  # a stop
    assert tracking.series(first, "lr") == [(1, 0.5), (2, 0.5), (3, 0.25)]
    assert math.isnan(tracking.series(first, "loss")[-1][1])
    assert tracking.series(second, "loss") == [(2, 0.75)]


def test_a_fork_has_one_mlflow_run_however_late_its_first_step(tracking):
    for lines in ([], [CURVE[0], *CURVE[-2:]]):
        ended_job({"mlflow": tracking.url}, lines)
        regrow("metrics", "fixture")
    assert len(tracking.runs(Path.cwd().name)) == 1


def test_mlflow_gets_each_step_once_although_replies_are_lost(tracking):
    folder = ended_job({"mlflow": tracking.url}, lines_of(range(1, 521), a=1, b=2, c=3))
    tracking.set("losing replies")
    with feeding(folder, "mlflow") as said:
        wait_for(lambda: tracking.lost.count("log-batch") > 1)
        tracking.set("up")
    assert tracking.lost.count("create") == 1
    assert [line.split()[1] for line in said] == ["fails:", "works"]
    (run,) = tracking.runs(Path.cwd().name)
    assert tracking.series(run, "c") == [(step, 3) for step in range(1, 521)]


def test_no_name_or_value_keeps_the_others_from_a_tracker(tracking, read_board):
    names = ["acc@1", "acc#1", "../up", "/a//b/", "", ".", "größe", "<b>'x'", "n" * 300, "a\nb"]
    logged = dict.fromkeys(names, 1.0) | {"huge": 1e300, "inf": math.inf, "loss": 0.5}
    ended_job({"mlflow": tracking.url, "tensorboard": True}, lines_of([1], **logged))
    regrow("metrics", "fixture")
    (run,) = tracking.runs(Path.cwd().name)
    assert {"acc_1", "up", "a/b", "größe", "loss"} < {one.split("-")[0] for one in run.data.metrics}
    assert len(run.data.metrics) == len(logged)
    assert set(read_board("runs")) == set(logged)


def test_a_server_that_hangs_is_reported_once_and_catches_up(tracking):
    folder = ended_job({"mlflow": tracking.url}, env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "1"})
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    tracking.set("hanging")
    with feeding(folder, "mlflow") as said:
        wait_for(lambda: tracking.troubled > 1)
        (failure,) = said
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "100"
        tracking.set("up")
        wait_for(lambda: "metrics.mlflow works again" in said)
    assert "timeout" in failure.lower()
    assert tracking.series(tracking.runs(Path.cwd().name)[-1], "loss") == [(2, 0.75)]


def test_a_secret_too_long_for_the_notice_is_not_shown_in_part(tracking):
    os.environ["MLFLOW_TRACKING_TOKEN"] = "unseen" * 100
    ended_job({"mlflow": tracking.url})
    tracking.set("down")
    said = regrow("metrics", "fixture", code=1)
    assert "Bearer ***" in said
    assert "unseen" not in said


def test_a_password_that_the_server_echoes_is_not_shown_in_base64(tracking):
    os.environ.update(MLFLOW_TRACKING_USERNAME="user", MLFLOW_TRACKING_PASSWORD="unseen")
    ended_job({"mlflow": tracking.url})
    tracking.set("down")
    assert "Basic ***" in regrow("metrics", "fixture", code=1)


def test_cloudwatch_gets_its_numbers_with_the_hosts_rights_and_without_a_nan(aws):
    folder = ended_job({"cloudwatch": "Team/LLM"})
    folder.progress.write_text(LiveProgress(loss=math.nan, samples_per_second=5).model_dump_json())
    outage = aws.fail("PutMetricData", "InternalServiceError", 500, times=3)
    with feeding(folder, "cloudwatch") as said:
        wait_for(lambda: len(said) == 2)
    assert outage.hits == 3
    assert "PutMetricData failed with InternalServiceError" in said[0]
    assert said[1:] == ["metrics.cloudwatch works again"]
    stored = aws.client("cloudwatch").list_metrics(Namespace="Team/LLM")["Metrics"]
    names = {"Step", "Throughput", "WorldSize", "Goodput", "Incidents", "Training"}
    assert {one["MetricName"] for one in stored} == names
    assert all(one["Dimensions"] == [{"Name": "Job", "Value": "fixture"}] for one in stored)


def test_a_sink_that_comes_and_goes_does_not_fill_the_journal(aws, monkeypatch):
    monkeypatch.setattr("regrow.infra.metrics.cloudwatch.CloudWatch.seconds_between", 0)
    outage = aws.fail("PutMetricData", "Throttling", when=lambda _: len(aws.calls) % 2)
    with feeding(ended_job({"cloudwatch": True}), "cloudwatch") as said:
        wait_for(lambda: outage.hits > 7)
    assert len(said) == 10
    assert said[-1].endswith("Further outages are not reported")


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"prometheus": 70000}, "metrics.prometheus: '70000' must be a port, or HOST:PORT"),
        ({"prometheus": True}, "'true' must be a port, or HOST:PORT to listen beyond loopback: 0"),
        ({"cloudwatch": "AWS/EC2"}, "'AWS/EC2' must be a CloudWatch namespace of your own, such"),
        ({"tensorboard": "s3://b/runs"}, "'s3://b/runs' must be a path on a disk"),
        ({"tensorbord": "runs"}, "Did you mean `metrics.tensorboard`?"),
        ({"mlflow": "localhost:5000"}, "metrics.mlflow: must be MLflow's tracking URI, such as"),
        ({"mlflow": "http://"}, "must be MLflow's tracking URI"),
        ({"mlflow": "https://me:un/seen@host"}, "Take it out, and set MLFLOW_TRACKING_USERNAME"),
        ({"mlflow": "postgresql://host/db?password=unseen"}, "holds a password"),
        ({"mlflow_experiment": "a"}, "and no `mlflow`. Add the tracking URI"),
        ("tensorboard", "metrics: 'tensorboard' must be a mapping"),
    ],
)
def test_a_bad_value_is_explained(metrics, expected):
    said = " ".join(regrow("validate", job_file(metrics), code=2).split())
    assert expected in said
    assert "seen" not in said


def test_short_forms_are_spelled_out():
    keys = {"prometheus": 9400, "cloudwatch": "yes", "tensorboard": True}
    metrics = specs.from_file(job_file(keys)).metrics
    assert (metrics.prometheus, metrics.cloudwatch) == ("127.0.0.1:9400", "Regrow")
    assert metrics.tensorboard == str(Path.cwd() / "runs")
    off = specs.from_file(job_file({"cloudwatch": False, "tensorboard": "off"}))
    assert off.metrics.sinks == []
