"""Whose turn it is to take a launched job over, and which job a latecomer finds."""

import contextlib

import pytest

from regrow.core.common.errors import BadInput
from regrow.core.compat import launch_flags, torchrun
from regrow.core.config.providers.registry import LaunchSpec
from regrow.core.config.spec import JobSpec
from regrow.infra.jobs import takeover
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers.launched import election
from regrow.infra.providers.launched.protocol import Candidacy, ServerAddress
from regrow.infra.state.home import JobFolder, home, make_folder, take_lock
from regrow.infra.state.identity import LeaderRecord, new_identity
from regrow.infra.system import mounts

DOOR = ServerAddress(address="127.0.0.1", port=1)


def plan(*flags):
    words = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=first:1", *flags, "t.py"]
    return launch_flags.interpret(torchrun.parse(words, {}), {}).rendezvous


def begin(name="job"):
    folder = JobFolder(name)
    for path in (folder.path, folder.lock.parent):
        make_folder(path, "REGROW_HOME")
    folder.leader_record.write_text(
        LeaderRecord(url="wss://x:1", epoch=1, identity=new_identity()).model_dump_json()
    )
    record = election.ServerRecord(
        rendezvous=election.rendezvous_key(plan()), run_id="r", epoch=1, term=1, location=DOOR
    )
    election.publish(folder, record)
    return folder


@pytest.fixture
def candidate():
    def take(*order, **other):
        candidacy = {"home": str(home()), "job": "job", "run_id": "r", "epoch": 1, "term": 0}
        taken = election.Candidate(Candidacy(**candidacy | other, order=order), one_machine=False)
        held.callback(taken.withdraw)
        return taken

    with contextlib.ExitStack() as held:
        yield take


def due(places):
    for one in places:
        one.reset_wait()
    return [one.should_lead() for one in places]


def test_only_the_lowest_that_lives_is_due_and_only_while_the_lock_is_free(candidate):
    folder = begin()
    places = [candidate(2, 0, 9), candidate(2, 1, 1), candidate(10, 0, 1)]
    (folder.path / "launchers" / "000000000.turn").touch()  # of one that was killed
    with take_lock(folder.lock, 0):
        assert due(places) == [False, False, False]
    assert due(places) == [True, False, False]
    places[0].withdraw()
    assert due(places) == [False, True, False]


def test_each_launcher_that_hangs_is_passed_over_in_its_time(candidate, monkeypatch):
    begin()
    _, second, third = (candidate(number) for number in range(3))
    seen = []
    for now in (100, 114, 118, 131):
        monkeypatch.setattr(election.time, "monotonic", lambda now=now: now)
        seen.append((second.should_lead(), third.should_lead()))
    assert seen == [(False, False), (False, False), (True, False), (True, True)]


@pytest.mark.parametrize("name", ["job", "job-0123abcd"])
def test_a_latecomer_finds_only_a_run_of_its_endpoint_that_goes_on(candidate, name):
    folder = begin(name)
    assert not election.find("job", plan())
    candidate(1, job=name)
    assert takeover.has_nodes(folder)
    assert election.find("job", plan()).location == DOOR
    assert not election.find("job", plan("--rdzv-id=other"))
    assert not election.find("job", plan("--rdzv-endpoint=first:2"))
    assert not election.find("other", plan())
    folder.leader_record.unlink()
    assert not election.find("job", plan())


@pytest.mark.parametrize("other", [{"home": "/elsewhere"}, {"run_id": "other"}, {"job": "none"}])
def test_a_node_with_another_home_has_no_turn(candidate, other):
    begin()
    with pytest.raises(election.HomeNotShared, match="does not share its REGROW_HOME"):
        candidate(1, **other)


def test_a_node_whose_locks_are_its_own_has_no_turn(candidate, monkeypatch):
    begin()
    monkeypatch.setattr(mounts, "local_locks", lambda _: "nolock")
    with pytest.raises(election.HomeNotShared, match="mounted with nolock"):
        candidate(1)


def test_a_launcher_whose_run_is_over_starts_no_new_one(tmp_path):
    spec = JobSpec(name="job", command=["t.py"], workdir=str(tmp_path))
    spec = spec.model_copy(update={"provider": LaunchSpec(one_machine=True)})
    with pytest.raises(BadInput, match="has no run to take over"):
        open_job(spec, takeover_mode="restart")
    assert not JobFolder("job").journal.exists()
    assert not JobFolder("job").running


def test_the_servers_record_keeps_its_stored_keys():
    stored = {"rendezvous": "r", "run_id": "r", "epoch": 1, "term": 1, "door": DOOR.model_dump()}
    record = election.ServerRecord.model_validate(stored)
    assert (record.location, record.model_dump()) == (DOOR, stored)
