"""The link's guards, the provider's contract, and the probes."""

import asyncio
import os
import signal
import ssl
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
import torch
from websockets.exceptions import ConnectionClosed, InvalidStatus

from harness import wait_for
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.link.controller_client import open_connection
from regrow.infra.agent.probes import machine_probes
from regrow.infra.controller import nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.prefect import local_server
from regrow.infra.providers.fork_server import share_of_gpus
from regrow.infra.state.identity import new_identity


@pytest.fixture
def job(bare_site):
    Path("train.py").touch()
    controller = Controller(open_job(specs.from_command(["train.py"], {"nodes": 2})))
    yield controller
    controller.close()
    assert not bare_site.processes()


def greet(to, node="newcomer", epoch=1, then=None):
    async def talk():
        async with open_connection(to) as connection:
            await connection.send(
                msg.Hello(node=node, host="", pid=1, run_epoch=epoch).model_dump_json()
            )
            welcome = await connection.recv()
            if then:
                await connection.send(then)
                await connection.recv()
            return msg.Call.model_validate_json(welcome).command

    return asyncio.run(talk())


def test_only_this_run_s_agents_are_let_in(job):
    job.record(ev.NodeRequested(node="newcomer", reason="a test"))
    with pytest.raises(InvalidStatus, match="401"):
        greet(job.endpoint.model_copy(update={"token": "wrong"}))
    with pytest.raises(ssl.SSLCertVerificationError):
        greet(job.endpoint.model_copy(update={"certificate": new_identity().certificate}))
    for stranger in ({"node": "unasked"}, {"epoch": 0}):
        with pytest.raises(ConnectionClosed):
            greet(job.endpoint, **stranger)
    assert job.state.nodes["newcomer"].status == "requested"
    assert greet(job.endpoint).kind == "welcome"

    verdict = ev.JobEnded(outcome="succeeded", reason="only the controller may say this")
    with pytest.raises(ConnectionClosed):
        greet(job.endpoint, then=verdict.model_dump_json())
    assert not job.state.ended
    for path in job.folder.path.rglob("*"):
        if path != job.folder.leader_record:
            assert path.is_dir() or job.endpoint.token.encode() not in path.read_bytes()
    assert job.folder.leader_record.stat().st_mode & 0o777 == 0o600


@pytest.mark.extended
def test_the_provider_starts_one_node_for_a_name_and_release_ends_it(job):
    nodes.acquire(job)
    first, second = (psutil.Process(node.pid) for node in job.state.nodes.values())
    job.provider.acquire(["node-1"], job.endpoint)
    assert job.provider.running() == {"node-1", "node-2"}
    assert first.parent().children() == [first, second]
    assert os.getpgid(first.pid) == first.pid
    assert first.children()[0].num_threads() == 1  # or forking workers from it would be unsafe
    for _ in range(2):
        job.provider.release(["node-1"])
    assert job.provider.running() == {"node-2"}
    assert not list(job.folder.nodes.glob("node-1*"))
    (log := job.folder.nodes / "node-2.log").write_text("last words")

    fork_server = second.parent()
    fork_server.send_signal(signal.SIGKILL)
    wait_for(lambda: fork_server.status() == psutil.STATUS_ZOMBIE)
    wait_for(lambda: job.state.nodes["node-1"].status == "lost")
    nodes.acquire(job)
    nodes.check(job)
    assert [node.id for node in job.state.nodes_with("admitted")] == ["node-2", "node-3"]
    job.provider.release(["node-2"])
    assert log.read_text() == "last words"


def test_a_node_whose_link_breaks_reconnects_and_is_checked_again(job):
    nodes.acquire(job)
    nodes.check(job)
    links = job.agents.server
    links._loop.call_soon_threadsafe(links._links["node-1"].connection.transport.abort)
    wait_for(lambda: job.state.nodes["node-1"].status == "joined")
    nodes.check(job)
    assert len(job.state.nodes_with("admitted")) == 2


def test_the_probes_notice_a_wrong_answer_and_a_lack_of_room(monkeypatch, tmp_path):
    cpu = [torch.device("cpu")]
    assert machine_probes.compute(cpu).endswith("known answers on cpu")

    def off_by_one(left, right):
        product = torch.matmul(left, right)
        product[100, 7] += 1
        return product

    monkeypatch.setattr(torch.Tensor, "__matmul__", off_by_one)
    room = namedtuple("Room", "free available")(1, 1)
    monkeypatch.setattr(machine_probes.shutil, "disk_usage", lambda _: room)
    monkeypatch.setattr(machine_probes.psutil, "virtual_memory", lambda: room)
    for probe, argument in [
        (machine_probes.compute, cpu),
        (machine_probes.memory, cpu),
        (machine_probes.disk, tmp_path),
    ]:
        with pytest.raises(machine_probes.ProbeFailed):
            probe(argument)


@pytest.mark.parametrize(
    ("gpus", "fields", "shares"),
    [
        ("01234567", {"nodes": 1}, ["01234567"]),
        ("01234567", {"nodes": 3, "spares": 1}, ["01", "23", "45", "67"]),
        ("4567", {"nodes": 2, "procs_per_node": 2, "spares": 1}, ["45", "67", "45"]),
        ("0", {"nodes": 2, "procs_per_node": 2}, ["0", "0"]),
    ],
)
def test_local_nodes_divide_the_gpus(gpus, fields, shares):
    spec = JobSpec(name="job", command=["t.py"], **fields)
    assert ["".join(share_of_gpus(list(gpus), n, spec)) for n in range(len(shares))] == shares


def test_regrow_s_own_server_is_wanted_until_it_has_been_idle(job):
    (stamp := job.folder.path.parents[1] / "prefect" / "last-used").parent.mkdir()
    stamp.touch()
    os.utime(stamp, (0, 0))
    assert local_server.is_wanted(16 * 60)
    job.close()
    used = stamp.stat().st_mtime
    assert local_server.is_wanted(used + 14 * 60)
    assert not local_server.is_wanted(used + 16 * 60)
