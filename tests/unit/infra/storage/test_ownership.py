"""A checkpoint location belongs to one job, whichever home or machine the next one comes from."""

import errno
import fcntl
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest

from harness import FIXTURES, wait_for
from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.storage import ownership
from regrow.infra.storage.factory import job_checkpoint_store, open_object_store


@pytest.fixture(params=["folder", "s3"])
def place(request):
    if request.param == "folder":
        return str(Path("store").absolute())
    request.getfixturevalue("aws")
    return "s3://team-bucket/store"


@pytest.fixture
def begin(monkeypatch):
    claims = []

    def begin(place, name="job", home="home", argument="1", **flags):
        monkeypatch.setenv("REGROW_HOME", str(Path(home).absolute()))
        claims.append(open_job(load(place, name, argument), **flags))
        return claims[-1]

    yield begin
    for one in claims:
        one.lock.close()
        one.writer.close()


def load(place, name, argument="1"):
    Path("train.py").touch()
    fields = {"name": name, "command": ["train.py", argument], "checkpoints": {"path": place}}
    (file := Path(f"{os.getpid()}.json")).write_text(json.dumps(fields))
    return specs.from_file(file)


def from_another_machine(monkeypatch, seconds):
    monkeypatch.setattr(ownership, "_machine", lambda: "another")
    monkeypatch.setattr(ownership, "WATCH_SECONDS", seconds)


def add_checkpoint(claimed):
    marker = layout.CheckpointMarker(job="job", step=1, time=0, epoch=1, generation=1, sha256={})
    objects = open_object_store(claimed.spec.checkpoints.path, claimed.spec)
    objects.write("step-00000001/regrow.json", marker.model_dump_json().encode())
    commit = layout.S3Commit(upload="a", head_sha256="")
    objects.write("step-00000001/commit.json", commit.model_dump_json().encode())


@pytest.mark.parametrize(("name", "home"), [("other", "home"), ("other", "two"), ("job", "two")])
def test_a_second_job_is_refused_before_there_is_a_checkpoint(place, begin, name, home):
    first = begin(place)
    for fresh in (False, True):
        with pytest.raises(BadInput, match=r"the job job under .*home on .* is already running"):
            begin(place, name, home, fresh=fresh)
    first.lock.close()
    assert begin(place, name, home).state.run_epoch > first.state.run_epoch


def race(barrier, results, number):
    os.environ["REGROW_HOME"] = str(Path(f"home-{number}").absolute())
    spec, held = load("store", "job"), None
    barrier.wait()
    try:
        held = open_job(spec)
    except BadInput:
        pass
    finally:
        results.put(held is not None)
        barrier.wait()


def test_of_many_that_start_at_once_one_gets_the_folder():
    forks = multiprocessing.get_context("fork")
    barrier, results = forks.Barrier(6), forks.SimpleQueue()
    racers = [forks.Process(target=race, args=(barrier, results, number)) for number in range(6)]
    for one in racers:
        one.start()
    for one in racers:
        one.join()
    assert sorted(results.get() for _ in racers) == [False] * 5 + [True]


def test_from_another_machine_a_claim_holds_while_it_is_renewed(place, begin, monkeypatch):
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0.05)
    first = begin(place)
    renewal = ownership.LeaseRenewer(first.spec, pytest.fail)
    machines = iter(range(10**6))
    monkeypatch.setattr(ownership, "_machine", lambda: str(next(machines)))
    with pytest.raises(BadInput, match="is already running"):
        begin(place, home="two")
    renewal.end(release=True)
    monkeypatch.setattr(ownership, "_changes", pytest.fail)
    assert begin(place, home="two").state.run_epoch == 2


def test_a_claim_that_is_not_renewed_passes_on_and_its_holder_stops(place, begin, monkeypatch):
    first, events = begin(place), []
    from_another_machine(monkeypatch, 0)
    begin(place, "other", "two")
    monkeypatch.setenv("REGROW_HOME", str(Path("home").absolute()))
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0.05)
    renewal = ownership.LeaseRenewer(first.spec, events.append)
    assert "the job other under" in wait_for(lambda: events)[0].reason
    renewal.end(release=True)


def test_a_home_that_moves_to_another_machine_does_not_wait_for_itself(place, begin, monkeypatch):
    begin(place).lock.close()
    from_another_machine(monkeypatch, 0)
    monkeypatch.setattr(ownership, "_changes", pytest.fail)
    assert begin(place).state.run_epoch == 2


def test_another_home_goes_on_with_a_run_only_if_it_is_the_same(place, begin):
    add_checkpoint(first := begin(place))
    first.lock.close()
    with pytest.raises(BadInput, match="another command"):
        begin(place, home="two", argument="2")
    (second := begin(place, home="two")).lock.close()
    assert second.state.started.run_id == first.state.started.run_id
    add_checkpoint(anew := begin(place, home="two", argument="2", fresh=True))
    anew.lock.close()
    with pytest.raises(BadInput, match="another run of job"):
        begin(place)
    begin(place, fresh=True)


def test_a_folder_with_no_claim_and_a_claim_of_format_1_are_taken(begin):
    shutil.copytree(FIXTURES / "checkpoint-1", "store/step-00000006")
    name = job_checkpoint_store(load("store", "job")).contents().job
    begin("store", name).lock.close()
    shutil.copy(FIXTURES / "claim-1.json", Path("store", layout.LEASE))
    assert begin("store", name).state.run_epoch == 5


def test_a_filesystem_with_no_locks_can_be_claimed(begin, monkeypatch):
    flock = fcntl.flock

    def only_in_the_home(file, how):
        if "store" in Path(file.name).parts:
            raise OSError(errno.ENOSYS, "Function not implemented")
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", only_in_the_home)
    monkeypatch.setattr(ownership, "_SETTLE_SECONDS", 0)
    begin("store")
    with pytest.raises(BadInput, match="is already running"):
        begin("store", "other")


def test_the_pods_of_two_jobs_cannot_share_a_volume_s_folder():
    for _ in range(2):
        ownership.acquire_from_pod(load("store", "job"))
    with pytest.raises(BadInput, match="the job job has claimed"):
        ownership.acquire_from_pod(load("store", "other"))
