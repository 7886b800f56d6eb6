"""Checkpoints in S3, on moto's server."""

import shutil
from pathlib import Path

import pytest
import torch

from harness import ENDLESS, FIXTURES, Site, assert_same, undisturbed, wait_for
from regrow.core.checkpoint import layout
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.common.errors import BadInput
from regrow.core.config.spec import CheckpointSpec
from regrow.core.job import events as ev
from regrow.infra.storage import s3_checkpoints
from regrow.infra.storage.factory import job_checkpoint_store
from regrow.infra.storage.mirror import OutputMirror
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.storage.uploader import Uploader
from regrow.infra.system.aws_account import ERRORS, AwsAccount
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

URL = "s3://team-bucket/runs/job"
FIRST = layout.Fence(epoch=1, generation=1)


@pytest.fixture
def remote(aws, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "node")
    return s3_checkpoints.S3CheckpointStore(AwsAccount(None), URL)


@pytest.fixture
def as_user(aws, monkeypatch):
    """Local nodes have the credentials of whoever runs the job."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")


def on_disk(step, size=4, seed=0):
    metadata = SnapshotMetadata(step=step, schedule={"seed": seed}, parts={}, values=SavedValues())
    snapshot = Snapshot(metadata, {"model.w": torch.full([size], float(step))})
    disk = checkpoint_folder.CheckpointFolder(CheckpointSpec(path="disk"), "job", is_uploaded=True)
    return disk.save(snapshot, lambda: FIRST)


def loaded(url):
    shutil.rmtree("copy", ignore_errors=True)
    s3_checkpoints.download(S3ObjectStore(AwsAccount(None), url), Path("copy"))
    return checkpoint_folder.load(Path("copy"))


def committed(aws):
    return [
        int(key.split("/")[-2][5:])
        for key in aws.keys("runs/job/step-")
        if key.endswith("commit.json")
    ]


def test_a_large_file_goes_in_parts_and_the_commit_goes_last_and_conditionally(aws, remote):
    location = remote.upload(on_disk(3, size=10_000_000), lambda: FIRST)
    puts = aws.made("PutObject")
    assert sum("partNumber" in call.params for call in puts) == 3
    assert puts[-1].params["Keys"] == ["runs/job/step-00000003/commit.json"]
    assert puts[-1].headers["If-None-Match"] == "*"
    assert torch.equal(loaded(location).tensors["model.w"], torch.full([10_000_000], 3.0))


def test_an_upload_that_is_cut_short_anywhere_counts_for_nothing_and_is_cleared_away(aws, remote):
    policy = CheckpointSpec(keep=1)
    remote.upload(on_disk(1), lambda: FIRST)
    for name in (".metadata", "__0_0.distcp", "state.json", "regrow.json", "commit.json"):
        cut = aws.fail(
            "PutObject",
            "InternalError",
            500,
            when=lambda call, name=name: name in call.params["Keys"][0],
        )
        with pytest.raises(ERRORS):
            remote.upload(on_disk(2), lambda: FIRST)
        cut.end()
        assert (remote.steps(), loaded(remote.location_of(1)).step) == ([1], 1)
    aws.client("s3").create_multipart_upload(Bucket="team-bucket", Key="runs/job/step-00000002/x/y")
    aws.write("runs/job/notes/mine.txt", b"")
    remote.upload(on_disk(2), lambda: FIRST)
    remote.prune(policy, 2)
    assert (len(aws.keys("runs/job/step-")), loaded(remote.location_of(2)).step) == (5, 2)
    assert aws.keys("runs/job/notes")
    assert not remote.root.unfinished("")


def test_a_writer_that_has_been_replaced_commits_nothing(aws, remote):
    def replaced_meanwhile():
        if aws.keys("runs/job/step-"):
            remote.raise_fence(layout.Fence(epoch=1, generation=2))
        return FIRST

    with pytest.raises(layout.Fenced):
        remote.upload(on_disk(5), replaced_meanwhile)
    assert remote.steps() == []


def test_of_two_writers_of_one_step_the_first_to_commit_stands(aws, remote):
    slow = shutil.copytree(on_disk(5, seed=1), "slow")

    def overtaken():
        if aws.keys("runs/job/step-"):
            remote.upload(on_disk(5, seed=2), lambda: FIRST)
        return FIRST

    assert loaded(remote.upload(Path(slow), overtaken)).metadata.schedule == {"seed": 2}
    assert len(aws.keys("runs/job/step-")) == 5


def test_retention_keeps_the_newest_the_milestones_and_what_was_archived(remote):
    policy = CheckpointSpec(keep=2, keep_every="4 steps")
    for step in range(1, 8):
        remote.upload(on_disk(step), lambda: FIRST)
        if step == 2:
            archived = remote.archive(step)
        remote.prune(policy, step)
    assert (remote.steps(), loaded(archived).step) == ([4, 6, 7], 2)
    assert len(list(Path("disk").glob("step-*"))) == 2


def test_while_s3_is_away_the_backlog_is_bounded_and_the_newest_gets_through(aws, remote):
    reports, outage = [], aws.fail("s3", "ServiceUnavailable", 503)
    uploader = Uploader(
        remote, CheckpointSpec(keep_every="5 steps"), Path("outbox"), reports.append
    )
    for step in range(1, 29):
        uploader.send(ev.CheckpointSaved(step=step, path=str(on_disk(step)), seconds=0))
        assert len(list(Path("outbox").iterdir())) <= 4
    wait_for(lambda: outage.hits)
    assert "ServiceUnavailable" in wait_for(lambda: uploader.problem)
    outage.end()
    wait_for(lambda: uploader.idle)
    assert (uploader.problem, remote.steps()[-1], reports[-1].path) == (
        None,
        28,
        remote.location_of(28),
    )
    lost = {one.step for one in reports if "keep_every" in getattr(one, "error", "")}
    assert lost | set(remote.steps()) >= {5, 10, 15, 20, 25}
    assert not list(Path("outbox").iterdir())


def test_a_checkpoint_stored_in_s3_by_format_1_still_loads(aws, remote, load):
    fixture = FIXTURES
    for path in [*(fixture / "s3-1").rglob("*.json"), fixture / "s3-1/.fence"]:
        aws.write(f"runs/job/{path.relative_to(fixture / 's3-1')}", path.read_bytes())
    [step] = remote.steps()
    for path in (fixture / "checkpoint-1").iterdir():
        aws.write(f"runs/job/{layout.folder_name(step)}/0123abcd/{path.name}", path.read_bytes())
    assert_same(
        loaded(remote.location_of(step)).tensors,
        checkpoint_folder.load(fixture / "checkpoint-1").tensors,
    )
    found = job_checkpoint_store(load(checkpoints={"path": URL})).contents()
    assert (found.job, found.epoch, found.owner.run_id) == ("job", 1, "0123abcd")
    aws.write(f"runs/job/{layout.folder_name(step)}/commit.json", b'{"format": 2}')
    with pytest.raises(BadInput, match="Upgrade Regrow"):
        loaded(remote.location_of(step))


def test_a_spare_follows_the_output_folder_and_its_own_changes_win(aws, remote):
    one, two = Path("one/output"), Path("two/output")
    active, spare = (OutputMirror(folder, remote.root) for folder in (one, two))
    (one / "logs").mkdir(parents=True)
    for name in ("best.pt", "logs/old", "both"):
        (one / name).write_text("first")
    aws.write("runs/job/../outside", b"")
    active.push()
    spare.pull()
    (one / "logs/old").unlink()
    for path, text in (
        (one / "best.pt", "second"),
        (one / "both", "theirs"),
        (two / "both", "mine"),
    ):
        path.write_text(text)
    active.push()
    spare.pull()
    files = {str(path): path.read_text() for path in Path("two").rglob("*") if path.is_file()}
    assert files == {"two/output/best.pt": "second", "two/output/both": "mine"}


@pytest.mark.extended
def test_with_the_home_and_every_node_gone_a_job_resumes_from_s3_at_another_size(
    aws, as_user, site
):
    policy = {"path": URL, "every": "4 steps", "keep": 2}
    job = site.trainer(ENDLESS, nodes=2, checkpoints=policy).start()
    job.until(lambda _: job.events("checkpoint_saved"))
    outage = aws.fail("s3", "ServiceUnavailable", 503)
    step = job.until(lambda _: job.events("checkpoint_failed"))["step"]
    site.regrow("fault", "job", "kill-node")
    job.until_training(generation=2, step=step + 30)
    outage.end()
    wait_for(lambda: len(committed(aws)) == 2 and committed(aws)[0] > step)
    for process in site.processes():
        process.kill()
    site.assert_nothing_left()
    shutil.rmtree(site.home)

    *_, before, newest = committed(aws)
    [shard] = [key for key in aws.keys(f"runs/job/step-{newest:08d}") if key.endswith(".distcp")]
    aws.write(shard, aws.read(shard)[:-100])
    job = site.trainer(ENDLESS, nodes=3, checkpoints=policy).start()
    job.until_training(step=newest + 1)
    job.finish()
    job.assert_undisturbed_result()
    assert f"step-{newest:08d} is damaged" in job.terminal()
    assert job.values("state_restored", "step") == [before]
    assert len({entry["id"] for entry in job.notes("entries")}) == 1
    assert committed(aws)[-1] == job.status()["step"]


@pytest.mark.soak
def test_from_and_fresh_work_on_s3_and_lose_nothing(aws, as_user, site):
    policy = {"path": URL, "every": "3 steps", "keep_every": "3 steps"}
    site.trainer({"steps": 6}, checkpoints=policy).run()
    shutil.rmtree(site.home)
    job = site.trainer({"steps": 4}, checkpoints=policy)
    assert "another command" in job.run(code=2).stderr
    assert (
        "checkpoints of the job job"
        in site.trainer({}, "fork", checkpoints=policy).run(code=2).stderr
    )
    job.run("--from", "3")
    assert_same(torch.load(job.out / "result.pt"), undisturbed({"steps": 4}))
    assert committed(aws)[-2:] == [3, 4]
    undone = job.values("checkpoint_skipped", "reason")[0].rpartition(" ")[2]
    site.trainer({"steps": 2}, checkpoints=policy).run("--fresh")
    assert committed(aws) == [1, 2]
    fork = site.trainer({"steps": 8}, "fork")
    fork.run("--from", undone)
    fork.assert_undisturbed_result()
    assert fork.checkpoints() == [6, 8]


@pytest.mark.extended
def test_a_job_whose_last_checkpoint_cannot_be_stored_does_not_pass_for_a_success(
    aws, as_user, site
):
    aws.fail(
        "PutObject",
        "AccessDenied",
        403,
        when=lambda call: "step-00000012" in call.params["Keys"][0],
    )
    job = site.trainer({}, checkpoints={"path": URL}, recovery={"stop_timeout": 2})
    assert "last files are not in S3: PutObject failed with AccessDenied" in job.run(code=1).stderr


def test_a_profile_its_region_and_its_endpoint_are_used(aws, load, monkeypatch, tmp_path):
    settings = (
        f"region=eu-west-3\nendpoint_url={aws.url}\naws_access_key_id=user\naws_secret_access_key=x"
    )
    Path("config").write_text(f"[profile work]\n{settings}")
    for name in aws.environment("host"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    # Were the profile's endpoint ignored, this is where the request would go instead of to AWS.
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    load(checkpoints={"path": URL})
    assert "Unable to locate credentials" in Site(tmp_path).regrow("run", "job.yaml", code=2).stderr
    load(checkpoints={"path": "s3://absent/job"}, env={"AWS_PROFILE": "work"})
    assert "Create the bucket" in Site(tmp_path).regrow("run", "job.yaml", code=2).stderr
    assert "user/" in (header := aws.calls[-1].headers["Authorization"])
    assert "/eu-west-3/" in header
