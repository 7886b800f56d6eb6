"""A node's snapshot store, through its socket."""

import resource

import pytest
import torch

from harness import assert_same
from regrow.core.checkpoint import snapshot_protocol as vm
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.checkpoint.snapshot_protocol import RequestRefused
from regrow.infra.agent.checkpoints.snapshot_server import SnapshotServer
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotStore
from regrow.training.checkpoint.memory import snapshot_reader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.checkpoint.memory.manifest import SnapshotManifest, entries_of, lay_out
from regrow.training.checkpoint.memory.stager import Stager
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

SIZE = 6 * 8 * 4


class Node:
    def __init__(self, name, limit=None):
        self.warnings = []
        self.slots = SnapshotStore(limit, self.warnings.append)
        self.server = SnapshotServer(
            name, "127.0.0.1", "key", self.slots, lambda _: vm.SnapshotReply()
        )
        self.address = self.server.address
        self.stager = Stager(self.address, "key", torch.device("cpu"))

    def put(self, step, keep=None, buddy=None, commit=True):
        metadata = SnapshotMetadata(step=step, schedule={}, parts={}, values=SavedValues())
        snapshot = Snapshot(metadata, {"model.w": weights(step)})
        label = SnapshotLabel(key=SnapshotSetKey(1, step), rank=0, part=0, parts=1, sharded=True)
        keep, size = keep and [SnapshotSetKey(1, one) for one in keep], lay_out(snapshot.tensors)[1]
        asked = vm.Reserve(label=label, size=size, keep=keep, optional=True)
        room = self.stager.reserve(asked, snapshot.tensors).result()
        self.stager.fill(room, snapshot.tensors, overlap=False)
        manifest = SnapshotManifest(
            metadata=snapshot.described(), entries=entries_of(snapshot, snapshot.tensors)
        )
        if commit:
            self.stager.commit(room, manifest.model_dump_json, buddy and buddy.address).result()

    def steps(self):
        return sorted(label.key.step for _, label in self.slots.listing())

    def read(self, step, chunk):
        with SnapshotClient("key") as lines:
            copies = [c for c in lines.list_copies([self.address], []) if c.label.key.step == step]
            targets = {"model.w": (chunk, torch.zeros(chunk.sizes))}
            snapshot_reader.pull(lines, [copies], targets, lambda: None)
        return targets["model.w"][1]


def weights(step):
    return torch.arange(48.0).view(6, 8) + 100 * step


@pytest.fixture
def node():
    made = []

    def make(*arguments):
        made.append(Node(*arguments))
        return made[-1]

    yield make
    for one in made:
        one.stager.close()
        one.server.close()


def test_two_buffers_take_turns_and_one_that_is_being_written_does_not_count(node):
    source, buddy = node("source"), node("buddy")
    inodes = set()
    for step in range(1, 6):
        source.put(step, [step - 1], buddy)
        inodes.update(source.slots.inodes())
    assert len(inodes) == 2
    source.put(6, [5], commit=False)
    assert (source.steps(), buddy.steps()) == ([5], [4, 5])
    assert_same(buddy.read(5, Chunk((1, 2), (3, 4))), weights(5)[1:4, 2:6])


def test_a_set_that_is_held_outlasts_newer_ones_until_its_holder_is_gone(node):
    own = node("own")
    with own.slots.pinned(SnapshotSetKey(1, 1)):
        for step in range(1, 5):
            own.put(step, [step - 1])
        assert_same(own.read(1, Chunk.whole((6, 8))), weights(1))
    own.put(5, [4])
    assert own.steps() == [4, 5]
    assert len(own.slots.inodes()) == 2


def test_a_full_buddy_warns_once_and_keeps_what_it_has(node):
    source, buddy = node("source"), node("buddy", SIZE)
    source.put(1, None, buddy)
    for step in (2, 3):
        with pytest.raises(RequestRefused, match="buddy: has no room"):
            source.put(step, [1], buddy)
    assert len(buddy.warnings) == 1
    assert (source.steps(), buddy.steps()) == ([1, 3], [1])


def test_memory_that_the_kernel_refuses_is_a_warning_too(node):
    own, limits = node("own"), resource.getrlimit(resource.RLIMIT_FSIZE)
    own.put(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE - 1, limits[1]))
    try:
        with pytest.raises(RequestRefused, match="no room"):
            own.put(2, [1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (own.steps(), len(own.warnings)) == ([1], 1)


def test_a_wrong_key_gets_nothing_and_only_a_checkpoint_s_files_are_served(node, tmp_path):
    own = node("own")
    own.put(1)
    with SnapshotClient("kex") as lines, pytest.raises(ConnectionError):
        lines.request(own.address, vm.ListSnapshots())
    (tmp_path / "other").write_text("private")
    with SnapshotClient("key") as lines, pytest.raises(RequestRefused, match="not a checkpoint"):
        lines.request(own.address, vm.ReadFile(path=str(tmp_path / "other")))
    assert own.steps() == [1]
