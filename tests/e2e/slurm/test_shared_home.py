"""One home on two login nodes. Each mounts it with bindfs, and so has a cache of its own."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import ENDLESS, Site, wait_for
from regrow.core.common.errors import BadInput
from regrow.infra.state import home
from regrow.infra.system import mounts


@contextlib.contextmanager
def mounted(export, place):
    place.mkdir(parents=True)
    caching = "attr_timeout=3,entry_timeout=3,negative_timeout=3"
    flags = ["-f", "--multithreaded", "--enable-lock-forwarding", "-o", caching]
    with subprocess.Popen(["bindfs", *flags, export, place], env={"PATH": os.defpath}) as server:
        try:
            wait_for(lambda: place.is_mount() or server.poll() is not None, "the mount")
            if not place.is_mount():
                pytest.skip("cannot mount with FUSE")
            yield
        finally:
            server.terminate()


@pytest.mark.extended
@pytest.mark.skipif(os.getuid() or not shutil.which("bindfs"), reason="needs root and bindfs")
def test_another_login_node_sees_and_stops_a_job_and_no_database_is_shared(tmp_path):
    (export := tmp_path / "export").mkdir()
    first, second = Site(tmp_path), Site(tmp_path / "second")
    apart = ["unshare", "--uts", "--pid", "--fork", "--mount-proc"]
    second.program = [*apart, "sh", "-c", 'hostname login-2; exec "$@"', "-", sys.executable]
    second.program += ["-m", "regrow"]
    with mounted(export, first.home), mounted(export, second.home), first:
        job = first.trainer(ENDLESS, recovery={"heartbeat_timeout": 30}).start()
        job.until_training()
        [link] = export.glob("prefect/*/database")
        try:
            assert (link / "prefect.db").is_file()
            assert not mounts.is_shared(link.resolve())
            assert not list(export.glob("prefect/*/*.db*"))

            seen = json.loads(second.regrow("status", "job", "--json").stdout)
            assert seen["state"] == "training"
            again = second.regrow("run", tmp_path / "job.yaml", code=2)
            assert "already running" in again.stderr
            second.regrow("stop", "job")
            job.wait(3)
            [ended] = job.events("job_ended")
            assert job.checkpoints()[-1] == ended["step"]
        finally:
            first.regrow("down", "--force")
            shutil.rmtree(link.resolve())


def test_the_nearest_and_latest_mount_counts(monkeypatch):
    table = [
        ("/", "ext4", "rw"),
        ("/home", "autofs", "rw"),
        ("/home", "nfs4", "rw,local_lock=none"),
        ("/home/me/local", "xfs", "rw"),
        ("/fsx", "lustre", "rw,localflock"),
    ]
    rows = [SimpleNamespace(mountpoint=at, fstype=kind, opts=opts) for at, kind, opts in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: rows)
    places = map(Path, ["/home/me", "/home/me/local/x", "/homely", "/fsx/me"])
    assert [(mounts.is_shared(one), mounts.local_locks(one)) for one in places] == [
        (True, None),
        (False, None),
        (False, None),
        (True, "localflock"),
    ]


def test_a_file_system_without_locks_gets_a_clear_error(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    for attempt in (lambda path: home.take_lock(path, 0), home.is_locked):
        with pytest.raises(BadInput, match=r"REGROW_HOME: cannot lock .*No locks available"):
            attempt(tmp_path / "lock")
