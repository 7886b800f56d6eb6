"""What is archived is bounded, and the latest of it stays whole."""

import json
import os
from pathlib import Path

from regrow.core.checkpoint import layout
from regrow.core.config.spec import CheckpointSpec
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.state.home import home
from regrow.infra.storage.s3_checkpoints import S3CheckpointStore
from regrow.infra.system.aws_account import AwsAccount
from regrow.training.checkpoint.disk import checkpoint_folder
from saving import FENCE, snapshot_at, store_in


def test_a_rollback_of_many_checkpoints_counts_once():
    times = {"oldest": 0, "a": 100, "b": 200} | {f"step {n}": 300 + n for n in range(50)}
    expiring = {f"{name}.expires": time for name, time in times.items()}
    assert layout.expired_archives(expiring) == ["oldest.expires"]


def test_a_save_deletes_the_oldest_rollbacks_and_runs_and_nothing_of_the_user_s(tmp_path):
    checkpoints, archive = store_in(tmp_path / "store"), tmp_path / "store/set-aside"
    (archive / "mine").mkdir(parents=True)
    os.utime(archive / "mine", (0, 0))
    for number in range(1, 6):
        aside = checkpoints.archive(checkpoints.save(snapshot_at(number), lambda: FENCE))
        name, _, now = aside.stem.rpartition("-")
        aside.rename(aside.with_stem(f"{name}-{int(now) + number * 10**11}"))
        (run := archive / f"20250101-00000{number}-abcd.expires").mkdir()
        os.utime(run, (number, number))
    checkpoints.save(snapshot_at(6), lambda: FENCE)
    assert [checkpoint_folder.load(one).step for one in sorted(archive.glob("step-*"))] == [3, 4, 5]
    assert [one.name[14] for one in sorted(archive.glob("2025*"))] == ["3", "4", "5"]
    assert (archive / "mine").is_dir()


def test_fresh_keeps_the_last_three_runs_of_its_own_job():
    Path("train.py").touch()
    Path("job.yaml").write_text(json.dumps({"command": ["train.py"]}))
    (other := home() / "set-aside/job-b-20200101-000000-abcd.expires").mkdir(parents=True)
    for number in range(6):
        claimed = open_job(specs.from_file(Path("job.yaml")), fresh=True)
        (claimed.folder.path / "number").write_text(str(number))
        os.utime(claimed.folder.path, (number, number))
        claimed.writer.close()
        claimed.lock.close()
    assert sorted(one.read_text() for one in home().glob("set-aside/*/number")) == ["2", "3", "4"]
    assert other.is_dir()


def test_in_s3_the_oldest_go_with_their_uploads(aws, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    monkeypatch.setattr(layout, "_SAME_ROLLBACK_SECONDS", -1)
    remote, disk = (
        S3CheckpointStore(AwsAccount(None), "s3://team-bucket/a"),
        store_in(tmp_path / "disk"),
    )
    for step in range(1, 7):
        remote.upload(disk.save(snapshot_at(step), lambda: FENCE), lambda: FENCE)
        remote.prune(CheckpointSpec(), step)
        if step < 6:
            remote.archive(step)
    archived = {key.split("/")[2][:13] for key in aws.keys("a/set-aside")}
    uploaded = {key.split("/")[1] for key in aws.keys("a/step-")}
    assert (len(archived), uploaded - archived) == (3, {"step-00000006"})
    assert archived < uploaded
