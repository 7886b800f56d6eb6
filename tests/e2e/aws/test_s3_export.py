"""`regrow checkpoints` and `regrow export`, on moto's S3."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from botocore.exceptions import ReadTimeoutError
from safetensors.torch import load_file

from harness import assert_same
from in_process_cli import listed, regrow
from regrow.core.config.spec import CheckpointSpec
from regrow.infra.jobs.opening import open_job
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.storage.s3_checkpoints import S3CheckpointStore
from regrow.infra.system.aws_account import AwsAccount
from saving import FENCE, snapshot_at, store_in

URL = "s3://team-bucket/runs/job"


@pytest.fixture
def upload(aws, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")

    def upload(step, keep=9):
        remote = S3CheckpointStore(AwsAccount(None), URL)
        remote.upload(store_in("disk").save(snapshot_at(step), lambda: FENCE), lambda: FENCE)
        remote.prune(CheckpointSpec(keep=keep), step)

    return upload


def tensor_file(aws, step):
    [key] = [key for key in aws.keys(f"runs/job/step-{step:08d}") if key.endswith(".distcp")]
    return key


def assert_exports(step, *words):
    assert f"step {step}" in regrow("export", *words, "-o", "out", "--force")
    weight = load_file("out/model.safetensors")["weight"]
    assert_same(weight, snapshot_at(step).tensors["model.weight"])


def test_damage_is_found_and_a_whole_checkpoint_is_exported_by_any_of_its_urls(aws, upload):
    for step in (1, 2, 3):
        upload(step)
    aws.client("s3").delete_object(Bucket="team-bucket", Key=tensor_file(aws, 2))
    aws.write(tensor_file(aws, 3), b"other")
    aws.write("runs/job/step-00000004/uncommitted/state.json", b"{}")
    found = listed(URL, code=1)
    assert [(one["step"], one["damage"]) for one in found] == [
        (1, None),
        (2, "__0_0.distcp is missing"),
        (3, "__0_0.distcp does not match its checksum"),
    ]
    assert "checksum" in regrow("export", URL, "-o", "out", code=1)
    assert "is missing" in regrow("export", URL, "--step", 2, "-o", "out", code=1)
    assert [path.name for path in Path().glob("*") if "out" in path.name] == []
    assert_exports(1, URL, "--step", 1)
    assert_exports(1, found[0]["place"] + "/")
    assert_exports(1, f"s3://team-bucket/{Path(tensor_file(aws, 1)).parent}")


def test_a_job_s_name_brings_its_place_and_its_settings(aws, upload, load, monkeypatch):
    upload(1)
    claimed = open_job(load(checkpoints={"path": URL}, env={"AWS_ENDPOINT_URL": aws.url}))
    claimed.writer.close()
    claimed.lock.close()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    aws.calls.clear()
    assert [one["state"] for one in listed("job", "--no-verify")] == ["unverified"]
    assert "distcp" not in json.dumps([call.params for call in aws.made("GetObject")])
    assert_exports(1, "job")


@pytest.mark.extended
@pytest.mark.parametrize("reading", ["sha256", "download"])
def test_a_checkpoint_that_is_pruned_meanwhile_is_not_damaged(upload, monkeypatch, reading):
    upload(1)
    upload(2)
    read, coming = getattr(S3ObjectStore, reading), [3]

    def after_pruning(*arguments):
        if coming:
            upload(coming.pop(), keep=1)
        return read(*arguments)

    monkeypatch.setattr(S3ObjectStore, reading, after_pruning)
    if reading == "download":
        assert_exports(3, URL)
    assert [(one["step"], one["state"]) for one in listed(URL)] == [(3, "whole")]


@pytest.mark.extended
def test_s3_that_cannot_be_read_is_not_taken_for_damage(aws, upload, monkeypatch):
    upload(1)
    assert "Create the bucket" in regrow("checkpoints", "s3://no-such-bucket/job", code=2)
    assert "no checkpoint" in regrow("checkpoints", f"{URL}-other")
    aws.fail("GetObject", "AccessDenied", 403, when=lambda call: "distcp" in str(call.params))
    assert "Grant that right" in regrow("checkpoints", URL, code=2)
    assert "Grant that right" in regrow("export", URL, "-o", "out", code=2)
    monkeypatch.setattr(
        S3ObjectStore, "sha256", Mock(side_effect=ReadTimeoutError(endpoint_url=aws.url))
    )
    assert "Check the network" in regrow("checkpoints", URL, code=2)
