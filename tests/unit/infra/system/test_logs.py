"""Workers' output keeps to a pace and to a size, and a reader misses none that is kept."""

import asyncio

import pytest

from regrow.cli.common.terminal_text import LogReader
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.link.controller_client import ControllerClient
from regrow.infra.system import log_files


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "PART_BYTES", 100)
    return tmp_path / "workers.log"


@pytest.mark.parametrize("lines_between_reads", [1, 7, 20])
def test_a_log_rotates_and_is_followed_across_its_parts(path, lines_between_reads):
    writer, reader, seen = log_files.LogWriter(path), LogReader(path, None), []
    lines = [f"[rank 0] {number:03}" for number in range(200)]
    for number, line in enumerate(lines, start=1):
        writer.add(f"{line}\n")
        writer.flush()
        if number % lines_between_reads == 0:
            seen += reader.read()
    assert [*seen, *reader.read()] == lines
    assert sorted(path.parent.glob("workers.log*")) == sorted(log_files.parts(path))
    assert list(LogReader(path, None).read()) == lines[-24:]
    assert not list(LogReader(path, None, from_start=False).read())


def test_a_log_that_others_write_is_cut_back_under_them(path):
    with path.open("a", buffering=1) as file:
        for text in ("a" * 200, "b" * 200, "c"):
            print(text, file=file)
            log_files.copy_truncate(path)
    assert [one.read_text() for one in log_files.parts(path)[-2:]] == [f"{'b' * 200}\n", "c\n"]


def test_a_report_does_not_wait_behind_a_flood_and_no_line_is_lost():
    lines = [(0, f"{number:0100}") for number in range(100_000)]

    async def flood():
        endpoint = ControllerEndpoint(url="", certificate="", token="", epoch=1)
        client = ControllerClient(
            AgentSettings(node="n", host="", controller=endpoint, scratch="", kernel_log=""), print
        )
        client.connected, client.output.nodes = True, 1024
        for at in range(0, len(lines), 500):
            client.send(msg.Output(lines=lines[at : at + 500]))
        client.send(ev.Notice(reason="urgent"))
        await client.output.flush()
        return list(map(msg.FROM_NODE.validate_json, client._backlog))

    sent = asyncio.run(flood())
    assert sent.pop(1).reason == "urgent"
    assert [line for output in sent for line in output.lines] == lines
