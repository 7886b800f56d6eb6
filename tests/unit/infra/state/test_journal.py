import json
import shutil

import pytest

from harness import FIXTURES
from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.core.job.narrate import _SENTENCES, narrate
from regrow.infra.analysis.goodput_reader import GoodputReader
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.jobs.status import read_status
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder

FORMAT_1 = FIXTURES / "journal-1.jsonl"


@pytest.mark.parametrize(
    ("version", "facts"),
    [
        (1, ("succeeded", 6, 2, 0)),
        (2, ("stopped", 608, 1, 3)),
        ("2-simulated", ("succeeded", 517, 3, 1)),
        (3, ("succeeded", 35, 1, 0)),
        (4, ("succeeded", 0, 1, 0)),
    ],
)
def test_each_format_opens_whole(version, facts):
    fixture = FIXTURES / f"journal-{version}.jsonl"
    folder = JobFolder("fixture")
    folder.path.mkdir(parents=True)
    shutil.copy(fixture, folder.journal)
    events = list(journal.JournalReader(folder.journal).read())
    for event, line in zip(events, fixture.read_text().splitlines(), strict=True):
        assert event.model_dump(mode="json", exclude_unset=True) == json.loads(line)
        assert narrate(event)
    status = read_status(folder)
    assert (status.state, status.step, status.incidents, status.resizes) == facts


def test_every_kind_of_event_has_a_sentence():
    kinds = journal.KINDS
    assert [k for k in kinds if k not in _SENTENCES and not issubclass(k, ev.Decision)] == []


def test_a_line_that_a_crash_cut_short_is_dropped_and_the_rest_goes_on(tmp_path):
    (path := tmp_path / "journal").write_bytes(FORMAT_1.read_bytes()[:-20])
    reader = journal.JournalReader(path)
    whole = list(reader.read())
    writer = journal.JournalWriter(path, reader.offset)
    writer.append(ev.Notice(reason="later\n"))
    writer.close()
    assert list(journal.JournalReader(path).read()) == [*whole, ev.Notice(reason="later\n")]


@pytest.mark.parametrize(
    ("line", "said"),
    [("garbage", "line 2, is not an event"), ('{"kind": "job_started", "format": 99}', "Upgrade")],
)
def test_a_damaged_or_newer_journal_is_refused(tmp_path, line, said):
    (path := tmp_path / "journal").write_text(f"{FORMAT_1.read_text().splitlines()[0]}\n{line}\n")
    with pytest.raises(BadInput, match=said):
        list(journal.JournalReader(path).read())


@pytest.mark.parametrize("read", [read_status, lambda folder: GoodputReader(folder).read_report()])
def test_a_journal_that_has_lost_lines_is_refused_in_words(read):
    folder = JobFolder("fixture")
    folder.path.mkdir(parents=True)
    lines = FORMAT_1.read_text().splitlines(keepends=True)
    folder.journal.write_text("".join(one for one in lines if "node_requested" not in one))
    with pytest.raises(BadInput, match="has lost lines"):
        read(folder)


def test_what_a_superseded_writer_appends_is_not_in_the_journal(tmp_path):
    old = journal.JournalWriter(path := tmp_path / "journal", 0)
    old.append(ev.Notice(reason="before"))
    assert not old.superseded
    journal.fence_last_writer(path)
    old.append(ev.Notice(reason="after"))
    assert old.superseded
    old.close()
    assert list(journal.JournalReader(path).read()) == [ev.Notice(reason="before")]


def test_a_fresh_run_knows_the_flow_run_of_the_controller_that_died(tmp_path):
    (tmp_path / "train.py").touch()
    spec = specs.from_command(["train.py"], {})
    for fresh in (False, True):
        claimed = open_job(spec, fresh=fresh)
        claimed.writer.append(ev.FlowLinked(url="the run"))
        claimed.folder.leader_record.touch()
        claimed.writer.close()
        claimed.lock.close()
    assert (claimed.state.abandoned_url, claimed.state.run_epoch) == ("the run", 1)
