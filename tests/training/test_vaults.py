"""A node's vault, through its socket."""

import resource

import pytest
import torch

from harness import assert_same
from regrow.core import vault_messages as vm
from regrow.core.boxes import Box
from regrow.core.healing import HeldValues
from regrow.core.memory import Label, SetKey
from regrow.core.vault_messages import Refused
from regrow.infra.agent.vault import Slots
from regrow.infra.agent.vault_server import VaultServer
from regrow.training import pulling
from regrow.training.depositor import Depositor
from regrow.training.manifest import Manifest, lay_out, pieces_of
from regrow.training.snapshot import Head, Snapshot
from regrow.training.vaults import Lines

SIZE = 6 * 8 * 4


class Node:
    def __init__(self, name, limit=None):
        self.warnings = []
        self.slots = Slots(limit, self.warnings.append)
        self.server = VaultServer(name, "127.0.0.1", "key", self.slots, lambda _: vm.Answer())
        self.vault = self.server.address
        self.depositor = Depositor(self.vault, "key", torch.device("cpu"))

    def put(self, step, keep=None, buddy=None, commit=True):
        head = Head(step=step, schedule={}, parts={}, values=HeldValues())
        snapshot = Snapshot(head, {"model.w": weights(step)})
        label = Label(key=SetKey(1, step), rank=0, part=0, parts=1, sharded=True)
        keep, size = keep and [SetKey(1, one) for one in keep], lay_out(snapshot.tensors)[1]
        asked = vm.Reserve(label=label, size=size, keep=keep, optional=True)
        room = self.depositor.reserve(asked, snapshot.tensors).result()
        self.depositor.fill(room, snapshot.tensors, overlap=False)
        manifest = Manifest(
            metadata=snapshot.described(), entries=pieces_of(snapshot, snapshot.tensors)
        )
        if commit:
            self.depositor.commit(room, manifest.model_dump_json, buddy and buddy.vault).result()

    def steps(self):
        return sorted(label.key.step for _, label in self.slots.listing())

    def read(self, step, box):
        with Lines("key") as lines:
            copies = [c for c in lines.copies_at([self.vault], []) if c.label.key.step == step]
            targets = {"model.w": (box, torch.zeros(box.sizes))}
            pulling.pull(lines, [copies], targets, lambda: None)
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
        one.depositor.close()
        one.server.close()


def test_two_buffers_take_turns_and_one_that_is_being_written_does_not_count(node):
    ward, buddy = node("ward"), node("buddy")
    inodes = set()
    for step in range(1, 6):
        ward.put(step, [step - 1], buddy)
        inodes.update(ward.slots.inodes())
    assert len(inodes) == 2
    ward.put(6, [5], commit=False)
    assert (ward.steps(), buddy.steps()) == ([5], [4, 5])
    assert_same(buddy.read(5, Box((1, 2), (3, 4))), weights(5)[1:4, 2:6])


def test_a_set_that_is_held_outlasts_newer_ones_until_its_holder_is_gone(node):
    own = node("own")
    with own.slots.pinned(SetKey(1, 1)):
        for step in range(1, 5):
            own.put(step, [step - 1])
        assert_same(own.read(1, Box.whole((6, 8))), weights(1))
    own.put(5, [4])
    assert own.steps() == [4, 5]
    assert len(own.slots.inodes()) == 2


def test_a_full_buddy_warns_once_and_keeps_what_it_has(node):
    ward, buddy = node("ward"), node("buddy", SIZE)
    ward.put(1, None, buddy)
    for step in (2, 3):
        with pytest.raises(Refused, match="buddy: has no room"):
            ward.put(step, [1], buddy)
    assert len(buddy.warnings) == 1
    assert (ward.steps(), buddy.steps()) == ([1, 3], [1])


def test_memory_that_the_kernel_refuses_is_a_warning_too(node):
    own, limits = node("own"), resource.getrlimit(resource.RLIMIT_FSIZE)
    own.put(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE - 1, limits[1]))
    try:
        with pytest.raises(Refused, match="no room"):
            own.put(2, [1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (own.steps(), len(own.warnings)) == ([1], 1)


def test_a_wrong_key_gets_nothing_and_only_a_checkpoint_s_files_are_served(node, tmp_path):
    own = node("own")
    own.put(1)
    with Lines("kex") as lines, pytest.raises(ConnectionError):
        lines.request(own.vault, vm.Listing())
    (tmp_path / "other").write_text("private")
    with Lines("key") as lines, pytest.raises(Refused, match="not a checkpoint"):
        lines.request(own.vault, vm.ReadFile(path=str(tmp_path / "other")))
    assert own.steps() == [1]
