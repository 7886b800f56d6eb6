"""A live job keeps its claim, or says that it cannot."""

import errno
import json
from pathlib import Path

import pytest

from harness import wait_for
from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.storage import ownership
from regrow.infra.storage.object_store import FolderObjectStore

FILE = Path("store", layout.LEASE)


def load():
    Path("train.py").touch()
    fields = {"command": ["train.py"], "checkpoints": {"path": "store"}}
    Path("job.yaml").write_text(json.dumps(fields))
    return specs.from_file(Path("job.yaml"))


@pytest.fixture
def events(monkeypatch):
    """Those of a job whose claim has been renewed once."""
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0.05)
    claimed, heard = open_job(load()), []
    first = FILE.read_bytes()
    renewal = ownership.LeaseRenewer(claimed.spec, heard.append, claimed.state.run_epoch)
    wait_for(lambda: FILE.read_bytes() != first)
    yield heard
    renewal.end(release=True)
    claimed.writer.close()
    claimed.lock.close()


def fail_writes(monkeypatch, number):
    failed = []

    def write(*_):
        failed.append(number)
        raise OSError(number, errno.errorcode[number])

    monkeypatch.setattr(FolderObjectStore, "write", write)
    return failed


def test_on_a_full_disk_another_machine_is_still_refused(events, monkeypatch):
    failed = fail_writes(monkeypatch, errno.ENOSPC)
    wait_for(lambda: len(failed) > 2)
    machines = iter(range(10**6))
    monkeypatch.setattr(ownership, "_machine", lambda: str(next(machines)))
    monkeypatch.setenv("REGROW_HOME", str(Path("two").absolute()))
    with pytest.raises(BadInput, match="is already running"):
        open_job(load())
    assert events == []


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_text("{")])
def test_a_claim_that_is_deleted_or_damaged_is_written_again(events, harm):
    before = json.loads(FILE.read_text())
    harm(FILE)
    wait_for(lambda: FILE.exists() and len(FILE.read_text()) > 1)
    assert json.loads(FILE.read_text()) | {"renewed": 0} == before | {"renewed": 0}
    assert events == []


def test_renewals_that_keep_failing_get_one_notice(events, monkeypatch):
    failed = fail_writes(monkeypatch, errno.EIO)
    wait_for(lambda: len(failed) > 4)
    (notice,) = events
    assert "cannot renew its claim" in notice.reason
    assert "EIO" in notice.reason
