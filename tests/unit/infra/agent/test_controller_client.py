import asyncio
from pathlib import Path

from websockets.asyncio.server import serve

from regrow.core.protocol import messages as msg
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.link import controller_client, leader_record
from regrow.infra.state.identity import LeaderRecord, new_identity


def test_a_node_that_reads_a_new_leader_record_before_its_welcome_stays_connected(monkeypatch):
    """The controller has recorded it by then, and would take the dropped link for its loss."""
    identity, readings, read = new_identity(), [], leader_record.read
    monkeypatch.setattr(controller_client, "_LEADER_POLL_SECONDS", 0.01)
    monkeypatch.setattr(
        leader_record, "read", lambda endpoint: readings.append(read(endpoint)) or readings[-1]
    )

    async def count_greetings():
        greetings, called = [], asyncio.Event()

        async def answer_late(connection):
            greetings.append(await connection.recv())
            Path("post.json").write_text(
                LeaderRecord(**address, term=1, identity=identity).model_dump_json()
            )
            while sum(map(bool, readings)) < 2:
                await asyncio.sleep(0.01)
            await connection.send(
                msg.Call(id=1, run_epoch=1, term=1, command=msg.SyncReports()).model_dump_json()
            )
            await connection.wait_closed()

        async with serve(answer_late, "127.0.0.1", 0, ssl=identity.context()) as server:
            address = {"url": f"wss://127.0.0.1:{server.sockets[0].getsockname()[1]}", "epoch": 1}
            endpoint = ControllerEndpoint(
                **address, certificate=identity.certificate, token="any", post="post.json"
            )
            settings = AgentSettings(
                node="node-1", host="", controller=endpoint, scratch="", kernel_log=""
            )
            link = controller_client.ControllerClient(settings, lambda _: called.set())
            tasks = [
                asyncio.create_task(work) for work in (link.stay_connected(), link.follow_leader())
            ]
            await called.wait()
            for task in tasks:
                task.cancel()
        return len(greetings)

    assert asyncio.run(count_greetings()) == 1
