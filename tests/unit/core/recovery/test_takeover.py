"""What decides whether a run is taken over, and how its agents find the successor."""

import asyncio
import socket
from pathlib import Path
from unittest import mock

import pytest

from harness import PATIENCE_SECONDS, wait_for
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.link.controller_client import ControllerClient
from regrow.infra.controller.controller import Controller
from regrow.infra.controller.server import ControllerServer
from regrow.infra.jobs import specs, takeover
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import lookup
from regrow.infra.providers.local import provider as local_provider
from regrow.infra.state.identity import LeaderRecord, new_identity


def job_with(**fields):
    Path("train.py").touch()
    return specs.from_command(["train.py"], fields)


def is_taken_over(spec, **how):
    """The controller that it opens leaves its leader record behind, as a killed one does."""
    provider = mock.create_autospec(local_provider.LocalProvider, controller_host="127.0.0.1")
    job = Controller(open_job(spec, **how), lambda _: provider)
    job.close(release=False)
    return job.taken_over


@pytest.fixture
def _live_nodes(monkeypatch):
    monkeypatch.setattr(lookup, "has_nodes", lambda _: True)
    assert not is_taken_over(job_with())


@pytest.mark.usefixtures("_live_nodes")
def test_an_edit_that_a_restart_has_passed_over_counts_when_somebody_runs_the_job():
    assert is_taken_over(job_with())
    assert is_taken_over(job_with(spares=1), takeover_mode="restart")
    assert not is_taken_over(job_with(spares=1))


@pytest.mark.usefixtures("_live_nodes")
@pytest.mark.parametrize("mode", ["same job", "restart"])
def test_another_release_takes_no_agent_over(monkeypatch, mode):
    monkeypatch.setattr(takeover, "own_release", lambda: "99")
    assert not is_taken_over(job_with(), takeover_mode=mode)


def test_an_expected_node_s_silence_begins_when_it_has_had_time_to_connect(monkeypatch):
    monkeypatch.setattr("regrow.infra.controller.server._RECONNECT_SECONDS", 3600)
    links = ControllerServer(listener := mock.Mock(), 1, 1, "127.0.0.1", None)
    links.start(["node-1"])
    wait_for(lambda: listener.on_tick.call_count > 1)
    links.close()
    assert listener.on_tick.call_args.args[0]["node-1"] < 0


def test_an_agent_gives_up_an_address_that_the_leader_record_no_longer_names(monkeypatch):
    monkeypatch.setattr("regrow.infra.agent.link.controller_client._OPEN_SECONDS", None)
    identity = new_identity()

    async def follow(mute):
        connected = asyncio.Event()
        old = f"wss://127.0.0.1:{mute.getsockname()[1]}"
        endpoint = ControllerEndpoint(
            url=old, certificate=identity.certificate, token="", epoch=1, post="post.json"
        )
        client = ControllerClient(
            AgentSettings(node="n", host="", controller=endpoint, scratch="", kernel_log=""), print
        )
        async with await asyncio.start_server(
            lambda _, writer: (connected.set(), writer.close()), "127.0.0.1"
        ) as server:
            url = f"wss://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            leader = LeaderRecord(url=url, epoch=1, term=1, identity=identity)
            Path("post.json").write_text(leader.model_dump_json())
            tasks = [
                asyncio.create_task(one()) for one in (client.stay_connected, client.follow_leader)
            ]
            await asyncio.wait_for(connected.wait(), PATIENCE_SECONDS)
        assert not any(task.done() for task in tasks)

    with socket.create_server(("127.0.0.1", 0)) as mute:
        asyncio.run(follow(mute))
