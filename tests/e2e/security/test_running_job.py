"""What others can reach of a real job, and what they can do to it."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import stat
from pathlib import Path

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from harness import ENDLESS, Site, nodes_with, wait_for
from in_process_cli import regrow
from other_user import by_stranger, needs_root, open_folder, within_reach
from regrow.cli import app  # noqa: F401  the stranger could not import them
from regrow.cli.jobs import stop  # noqa: F401  the stranger could not import them
from regrow.core.checkpoint import snapshot_protocol as vm
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.checkpoints.snapshot_server import SnapshotServer
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotStore
from regrow.infra.agent.link.controller_client import open_connection
from regrow.infra.state.identity import LeaderRecord, snapshot_key
from regrow.training.checkpoint.memory.client import SnapshotClient

UNMODIFIED = """
import pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1), group=dist.new_group())
pathlib.Path(f"ready-{dist.get_rank()}").touch()
while not pathlib.Path("go").exists():
    time.sleep(0.02)
"""
NONSENSE = [b"", b"0" * 64 + b"\n", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 2**20]


def listeners(site):
    """Each TCP or UDP address at which one of its processes waits, with that process."""
    found = {}
    for process in site.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            waiting = [one for one in process.net_connections("inet") if not one.raddr]
            found |= {tuple(one.laddr): process.pid for one in waiting}
    return found


def assert_on_loopback(job, others):
    """The controller, a TCPStore, each node's snapshot and reachability ports, and gloo's."""
    found, nodes = listeners(job.site), job.status()["nodes"]
    assert all(ipaddress.ip_address(host).is_loopback for host, _ in found), found
    pids = list(found.values())
    assert sum(pids.count(node["pid"]) for node in nodes) > 2 * len(nodes)
    workers = [pid for node in nodes if node["ranks"] for pid in node["worker_pids"]]
    assert {job.process.pid, *workers} <= set(pids)
    assert set(others) <= found.keys()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def say(address, data):
    """Returns what comes back until the other side hangs up."""
    with socket.create_connection(address) as link, contextlib.suppress(OSError):
        link.sendall(data)
        link.shutdown(socket.SHUT_WR)
        return link.makefile("rb").read()
    return b""


def speak(to, node, *texts):
    """As that node, until the controller hangs up. Returns whether it was welcomed."""

    async def talk():
        async with open_connection(to) as link:
            await link.send(
                msg.Hello(node=node, host="", pid=0, run_epoch=to.epoch).model_dump_json()
                if node
                else texts[0]
            )
            await link.recv()
            with contextlib.suppress(ConnectionClosed):
                for text in texts:
                    await link.send(text)
                async for _ in link:
                    pass

    try:
        asyncio.run(talk())
    except ConnectionClosed:
        return False
    return True


def reserve(key, size):
    label = SnapshotLabel(key=key, rank=0, part=0, parts=1, sharded=True)
    return vm.Reserve(label=label, size=size, keep=[], optional=False)


@pytest.fixture
def open_site(prefect_api, monkeypatch):
    """In a folder that all can enter, with no umask, and with a home that all can write to."""
    with open_folder() as folder, Site(folder, prefect_api) as site:
        (site.home / "jobs").mkdir(parents=True)
        monkeypatch.setenv("REGROW_HOME", str(site.home))
        del site.env["GLOO_SOCKET_IFNAME"]
        yield site


def test_a_job_listens_on_loopback_and_trains_on_through_what_it_refuses(site):
    del site.env["GLOO_SOCKET_IFNAME"]
    job = site.trainer(ENDLESS, nodes=2, spares=1).start()
    gone = nodes_with(job.until_training(spares=1), "active")[-1]["id"]
    assert_on_loopback(job, [])
    site.regrow("fault", "job", "kill-node", "--node", gone)
    nodes = nodes_with(job.until_training(generation=2, spares=1), "active")
    leader = LeaderRecord.model_validate_json((job.folder / "post.json").read_bytes())
    token, certificate = leader.identity.token, leader.identity.certificate
    to = msg.ControllerEndpoint(
        url=leader.url, certificate=certificate, token=token, epoch=leader.epoch
    )

    oversized = "x" * (msg.MAX_MESSAGE_BYTES + 1)
    with pytest.raises(InvalidStatus, match="401"):
        speak(to.model_copy(update={"token": token[:-1]}), nodes[0]["id"])
    assert not speak(to.model_copy(update={"epoch": leader.epoch - 1}), nodes[0]["id"])
    assert not any(speak(to, None, hello) for hello in ("{", b"\xff", oversized))
    stale = [
        ev.WorkerFailed(generation=1, rank=0, how="error", node=nodes[0]["id"], error="stale"),
        msg.StepProgress(generation=1, step=10**9),
        ev.Notice(reason="the stale ones have been read"),
    ]
    assert speak(to, gone, *(one.model_dump_json() for one in stale), "{")
    assert speak(to, gone, oversized)
    assert stale[-1].reason in job.values("notice", "reason")

    key = vm.local_greeting(snapshot_key(token))
    pids, stores = {job.process.pid, *(node["pid"] for node in nodes)}, []
    for address in [address for address, pid in listeners(site).items() if pid in pids]:
        assert not any(b"copies" in say(address, data) for data in NONSENSE)
        stores += [address] * (b"copies" in say(address, key + vm.line_of(vm.ListSnapshots())))
    assert len(stores) == 2
    for address in stores:
        assert [say(address, key + line) for line in (b"{\n", b'{"kind": "x"}\n')] == [b"", b""]
        assert b"no room" in say(
            address, key + vm.line_of(reserve(SnapshotSetKey(2, 10**9), 2**70))
        )

    status = job.until_more_steps()
    assert (status["generation"], status["step"] < 10**9) == (2, True)
    job.finish()
    assert [cause for cause, *_ in job.verdicts()] == ["node_lost"]
    job.assert_undisturbed_result()


@needs_root
@pytest.mark.extended
def test_an_unmodified_script_and_its_metrics_are_on_loopback_and_closed_to_others(open_site):
    port, folder = free_port(), open_site.folder
    job = open_site.script(UNMODIFIED, nodes=2, metrics={"prometheus": port}).start()
    job.until(lambda _: len(list(folder.glob("ready-*"))) == 2)
    wait_for(lambda: port in [port for _, port in listeners(open_site)])
    assert_on_loopback(job, [("127.0.0.1", port)])

    assert by_stranger(within_reach, open_site.home) == []
    assert isinstance(by_stranger((job.folder / "stop.json").write_text, "{}"), PermissionError)
    for words in (["stop"], ["logs"], ["scale", "1"], ["fault", "kill-node"]):
        said = by_stranger(lambda w: regrow(w[0], "job", *w[1:], code=2), words)
        assert "is closed to you" in said
    for process in open_site.processes():
        assert isinstance(by_stranger(os.listdir, f"/proc/{process.pid}/fd"), PermissionError)
        assert not [one.laddr for one in process.net_connections("unix") if one.laddr]
        for path in {Path(one.path) for one in (*process.open_files(), *process.memory_maps())}:
            if path.is_relative_to("/dev/shm") and path.exists():
                assert stat.S_IMODE(path.stat().st_mode) == 0o600
    (folder / "go").touch()
    job.wait()
    assert not job.events("diagnosed")


@pytest.mark.extended
def test_a_standalone_launch_listens_on_loopback(site):
    (site.folder / "script.py").write_text(UNMODIFIED)
    del site.env["GLOO_SOCKET_IFNAME"]
    launcher = site.start("launch", "--standalone", "--nproc-per-node=2", "script.py")
    wait_for(lambda: len(list(site.folder.glob("ready-*"))) == 2)
    assert {host for host, _ in listeners(site)} == {"127.0.0.1"}
    (site.folder / "go").touch()
    assert launcher.wait() == 0


@pytest.fixture
def store():
    server = SnapshotServer(
        "node", "127.0.0.1", "key", SnapshotStore(None, print), lambda _: vm.SnapshotReply()
    )
    yield server.address
    server.close()


def test_callers_without_the_key_cannot_use_up_a_store_s_threads_or_crowd_out_a_worker(store):
    threads = psutil.Process().num_threads()
    with contextlib.ExitStack() as stack, SnapshotClient("key") as lines:
        for _ in range(300):
            stack.enter_context(socket.create_connection((store.host, store.port))).send(b"k")
        assert lines.connect(store).request(vm.ListSnapshots()).copies == []
        assert psutil.Process().num_threads() < threads + 100


def test_a_stale_generation_or_a_bad_request_takes_nothing_from_a_store(store, monkeypatch):
    monkeypatch.setattr(vm, "MAX_LINE_BYTES", 1000)
    with SnapshotClient("key") as lines:
        line = lines.connect(store)
        for key in (SnapshotSetKey(2, 5), SnapshotSetKey(1, 9)):
            line.request(vm.Commit(id=line.request(reserve(key, 8)).id, manifest="{}", buddy=None))
        for request in (reserve(SnapshotSetKey(3, 1), 2**70), vm.Describe(id=99)):
            with pytest.raises(vm.RequestRefused):
                line.request(request)
        for data in (
            vm.line_of(vm.ReadFile(path="")),
            b" " * 1000 + vm.line_of(vm.ListSnapshots()),
        ):
            assert say((store.host, store.port), vm.local_greeting("key") + data) == b""
        assert SnapshotSetKey(2, 5) in [
            label.key for _, label in line.request(vm.ListSnapshots()).copies
        ]
