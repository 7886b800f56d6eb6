"""What the first release has archived stays, as it promised."""

import json
import os
from pathlib import Path

from regrow.core.checkpoint import layout
from regrow.core.config.spec import CheckpointSpec
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.state.home import JobFolder, home
from regrow.infra.storage.s3_checkpoints import S3CheckpointStore
from regrow.infra.system.aws_account import AwsAccount
from saving import FENCE, snapshot_at, store_in

RUNS = [f"20250101-00000{number}-abcd" for number in range(5)]
ROLLBACKS = [f"step-0000000{number}-17{number}0000000000000000" for number in range(5)]


def make_old(folders):
    for folder in folders:
        folder.mkdir(parents=True)
        os.utime(folder, (0, 0))
    return folders


def test_in_the_home_also_inside_a_run_that_is_archived_now():
    Path("train.py").touch()
    Path("job.yaml").write_text(json.dumps({"command": ["train.py"]}))
    earlier = make_old([home() / f"set-aside/job-{run}" for run in RUNS])
    for number in range(7):
        claimed = open_job(specs.from_file(Path("job.yaml")), fresh=True)
        if not number:
            make_old([JobFolder("job").path / "checkpoints/set-aside" / ROLLBACKS[0]])
        os.utime(claimed.folder.path, (number, number))
        claimed.writer.close()
        claimed.lock.close()
    assert all(one.is_dir() for one in earlier)
    assert len(list(home().glob(f"set-aside/*/checkpoints/set-aside/{ROLLBACKS[0]}"))) == 1
    assert len(list(home().glob("set-aside/*.expires"))) == layout.ARCHIVES_KEPT


def test_in_a_folder(tmp_path):
    earlier = make_old([tmp_path / "store/set-aside" / name for name in RUNS + ROLLBACKS])
    store_in(tmp_path / "store").save(snapshot_at(1), lambda: FENCE)
    assert all(one.is_dir() for one in earlier)


def test_in_s3(aws, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    monkeypatch.setattr(layout, "_SAME_ROLLBACK_SECONDS", -1)
    remote, disk = (
        S3CheckpointStore(AwsAccount(None), "s3://team-bucket/a"),
        store_in(tmp_path / "disk"),
    )
    for step in range(1, 6):
        remote.upload(disk.save(snapshot_at(step), lambda: FENCE), lambda: FENCE)
        remote.archive(step)
    remote.root.delete([name for name in remote.root.entries() if name.endswith(".expires")])
    earlier = set(aws.keys("a/"))
    remote.upload(disk.save(snapshot_at(6), lambda: FENCE), lambda: FENCE)
    remote.prune(CheckpointSpec(), 6)
    assert len(aws.keys("a/set-aside")) == 5
    assert earlier < set(aws.keys("a/"))
