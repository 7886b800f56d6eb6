"""What crosses the network between snapshot stores, and who is let in from there.

A connection to 127.0.0.2 comes from 127.0.0.1, so its ends take each other for two machines.
"""

import contextlib
import socket
import ssl
import threading

import pytest

from regrow.core.checkpoint import layout
from regrow.core.checkpoint import snapshot_protocol as vm
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.config.spec import CheckpointSpec
from regrow.core.protocol.messages import Address, GenerationPlan, Save
from regrow.infra.agent.checkpoints.snapshot_server import SnapshotServer
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotStore
from regrow.infra.state import identity
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.util.threads import map_in_threads

HERE, THERE = "127.0.0.1", "127.0.0.2"
KEY = identity.snapshot_key("token")
WEIGHTS = b"the weights of a private model. " * 100_000


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def open_store(stack, host, key=KEY, write=lambda _: vm.SnapshotReply()):
    server = SnapshotServer(host, host, key, SnapshotStore(None, print), write)
    stack.callback(server.close)
    return server.address


def recorded(stack, store):
    """The same store behind a relay, and the bytes that have passed it."""
    listener, seen = stack.enter_context(socket.create_server((store.host, 0))), bytearray()
    stack.callback(listener.shutdown, socket.SHUT_RDWR)

    def copy(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(2**16):
                seen.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((store.host, store.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    threading.Thread(target=relay, daemon=True).start()
    return store.model_copy(update={"port": listener.getsockname()[1]}), seen


def put_snapshot(lines, own, buddy):
    label = SnapshotLabel(key=SnapshotSetKey(1, 1), rank=0, part=0, parts=1, sharded=True)
    line = lines.connect(own)
    room = line.request(vm.Reserve(label=label, size=len(WEIGHTS), keep=None, optional=False))
    with open(room.path, "r+b") as file:  # noqa: PTH123
        file.write(WEIGHTS)
    line.request(vm.Commit(id=room.id, manifest="{}", buddy=buddy))
    line.read_reply()


@pytest.mark.parametrize(("host", "in_the_clear"), [(HERE, True), (THERE, False)])
def test_snapshots_and_files_are_encrypted_between_machines(stack, tmp_path, host, in_the_clear):
    lines = stack.enter_context(SnapshotClient(identity.snapshot_key("token")))
    buddy, seen = recorded(stack, open_store(stack, host))
    put_snapshot(lines, open_store(stack, HERE), buddy)
    (tmp_path / layout.MARKER).touch()
    (tmp_path / "part").write_bytes(WEIGHTS)
    [copy], line = lines.list_copies([buddy], []), lines.connect(buddy)
    for request in (
        vm.Read(id=copy.id, spans=[(7, len(WEIGHTS) - 7)]),
        vm.ReadFile(path=str(tmp_path / "part"), start=7, length=len(WEIGHTS) - 7),
    ):
        line.request(request)
        line.read_into(arrived := bytearray(len(WEIGHTS) - 7))
        assert arrived == WEIGHTS[7:]
    assert len(seen) > 3 * len(WEIGHTS) - 14
    assert (b"private model" in seen, vm.local_greeting(KEY) in seen) == (in_the_clear,) * 2
    assert not any(part.encode() in seen for part in KEY.splitlines())


def test_a_write_request_does_not_carry_the_key(stack):
    heard = []
    store = open_store(
        stack, THERE, write=lambda request: heard.append(request) or vm.SnapshotReply()
    )
    numbers = dict.fromkeys(["attempt", "nodes", "procs_per_node", "max_restarts"], 1)
    plan = GenerationPlan(
        job="a",
        run_id="b",
        run_epoch=1,
        generation=1,
        output_dir="",
        rendezvous={"store": Address(host="", port=0), **numbers},
        restore={"snapshot_key": KEY},
        checkpoint={"spec": CheckpointSpec()},
    )
    stack.enter_context(SnapshotClient(KEY)).request(
        store, vm.WriteAll(plan=plan, save=Save(rank=0))
    )
    assert [request.plan.restore.snapshot_key for request in heard] == [""]


def test_neither_end_speaks_to_another_job(stack):
    other = open_store(stack, THERE, identity.snapshot_key("another token"))
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        stack.enter_context(SnapshotClient(KEY)).connect(other)
    with pytest.raises(vm.RequestRefused, match="CERTIFICATE_VERIFY_FAILED"):
        put_snapshot(stack.enter_context(SnapshotClient(KEY)), open_store(stack, HERE), other)


@pytest.mark.parametrize("caller", ["no TLS", "no certificate", "another key"])
def test_a_caller_from_elsewhere_gets_nothing_without_the_key(stack, caller):
    store, request = open_store(stack, THERE), vm.line_of(vm.ListSnapshots())
    link, answer = stack.enter_context(socket.create_connection((THERE, store.port))), b""
    context = ssl.create_default_context()
    if caller == "another key":
        context = identity.tls_context(identity.snapshot_key("another token"), server=False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with contextlib.suppress(OSError):
        if caller == "no TLS":
            request = vm.local_greeting(KEY) + request
        else:
            name = vm.server_name(KEY)
            link = stack.enter_context(context.wrap_socket(link, server_hostname=name))
        link.sendall(request)
        answer = link.recv(1000)
    assert answer == b""
    assert stack.enter_context(SnapshotClient(KEY)).request(store, vm.ListSnapshots()).copies == []


def test_many_workers_get_in_at_once_past_callers_that_stall(stack):
    store, lines = open_store(stack, THERE), stack.enter_context(SnapshotClient(KEY))
    for _ in range(100):
        stack.enter_context(socket.create_connection((THERE, store.port))).send(b"\x16")
    answers = map_in_threads(
        lambda _: lines.request(store, vm.ListSnapshots()), range(100), threads=100
    )
    assert answers == [vm.SnapshotReply()] * 100


def test_closing_frees_a_thread_that_waits_over_tls(stack):
    lines, waiting = SnapshotClient(KEY), threading.Event()
    line = lines.connect(open_store(stack, THERE))

    def listen(_):
        waiting.set()
        line.read_reply()

    with pytest.raises(ConnectionError):
        map_in_threads(listen, [None], lambda: waiting.is_set() and lines.close())
