"""Every line of a worker reaches the log, or is counted in a notice that stands in its place."""

import asyncio
import re
import tempfile

import pytest

from regrow.infra.agent.link import spool
from regrow.infra.agent.link.output import OutputSender

LINES = [(0, f"{number:0100}") for number in range(30_000)]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(spool, "_PART_SIZE", 100_000)


def after_an_outage(seconds=60):
    async def lose_and_regain():
        sent, linked = [], False
        sender = OutputSender(
            lambda output: linked and not sent.extend(output.lines), lambda: linked
        )
        for at in range(0, len(LINES), 500):
            sender.add(LINES[at : at + 500])
        await sender.flush()
        linked = True
        await sender.flush(seconds)
        return sent

    return asyncio.run(lose_and_regain())


def count_lost(sent):
    """Checks that each notice has the size and the place of a gap."""
    at = lost = 0
    for rank, text in sent:
        if rank is None:
            count = int(re.fullmatch(r"regrow: (\d+) lines are lost here, .*", text)[1])
            at, lost = at + count, lost + count
        else:
            assert (rank, text) == LINES[at]
            at += 1
    assert (at, sent[-1]) == (len(LINES), LINES[-1])
    return lost


def test_lines_wait_for_the_next_controller_and_are_in_the_node_s_log_too(small_parts, capsys):
    assert after_an_outage() == LINES
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {text}" for _, text in LINES]


def test_a_full_spool_keeps_the_newest_lines(small_parts, monkeypatch):
    monkeypatch.setattr(spool, "MOST_BYTES", 1_000_000)
    assert 15_000 < count_lost(after_an_outage()) < 25_000


def test_lines_that_the_disk_refuses_are_counted(small_parts, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert count_lost(after_an_outage()) > 25_000


def test_a_node_that_must_leave_sends_its_last_lines(small_parts):
    assert count_lost(after_an_outage(seconds=0)) > 25_000
