"""The sources that a generation's state is read from, once it is known how the model is sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from regrow.core.checkpoint import layout, snapshot_policy
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy
from regrow.core.common.errors import StateLost
from regrow.core.protocol.messages import GenerationPlan, SnapshotAddress
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.checkpoint.disk.checkpoint_reader import CheckpointReader
from regrow.training.checkpoint.memory import snapshot_reader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.distributed import control_group, transfer
from regrow.training.health import watchdog
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata, Targets


@dataclass
class RestoreSource(ABC):
    """A saved state that has been found, but whose tensors may not have been read yet."""

    metadata: SnapshotMetadata  # has the shapes and dtypes of the tensors, but not their values

    @property
    def step(self) -> int:
        return self.metadata.step

    @abstractmethod
    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        """Reads this rank's chunks into `targets`. `while_waiting` may raise, to give up."""

    def whole(self) -> Snapshot | None:
        """Returns the state of an unsharded model, if there is a quicker way than `fill`."""
        return None


class ReplicaSource(RestoreSource):
    """A full replica that every rank has, either its own or from a peer."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot.described())
        self.snapshot = snapshot

    def whole(self) -> Snapshot:
        return self.snapshot

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        for path, (chunk, tensor) in targets.items():
            saved = self.snapshot.tensors[path]
            if chunk.volume:
                tensor.copy_(saved[chunk.within(Chunk.whole(saved.shape))])


@dataclass
class MemorySource(RestoreSource):
    """A complete set of snapshots in the nodes' snapshot stores."""

    copies: Sequence[SnapshotCopy]
    plan: GenerationPlan
    rank: int

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        plan = self.plan
        node = snapshot_address_of(plan, self.rank).node
        world_size = plan.rendezvous.nodes * plan.rendezvous.procs_per_node
        with reading(plan) as client:
            sources = snapshot_policy.sources(self.copies, node, self.rank, world_size)
            snapshot_reader.pull(client, sources, targets, while_waiting)


@dataclass
class DiskSource(RestoreSource):
    """A verified checkpoint on the disk of rank `owner`."""

    folder: Path
    marker: layout.CheckpointMarker
    plan: GenerationPlan
    owner: int  # the rank that has verified it

    def whole(self) -> Snapshot:
        """Only the owner reads the files, and sends the state to the other ranks."""
        with watchdog.long_section():
            is_owner = control_group.rank() == self.owner
            loaded = checkpoint_folder.read(self.folder) if is_owner else None
        return Snapshot(self.metadata, transfer.broadcast_snapshot(loaded, [self.owner]).tensors)

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        with reading(self.plan) as client:
            owner = snapshot_address_of(self.plan, self.owner)
            CheckpointReader(self.folder, self.marker, owner, client).fill(targets, while_waiting)


def snapshot_address_of(plan: GenerationPlan, rank: int) -> SnapshotAddress:
    """Returns the address of the snapshot store on a rank's node."""
    return plan.restore.snapshot_addresses[rank // plan.rendezvous.procs_per_node]


@contextmanager
def reading(plan: GenerationPlan) -> Iterator[SnapshotClient]:
    """Yields a client for the snapshot stores, and turns a failed read into a fault."""
    with watchdog.long_section(), SnapshotClient(plan.restore.snapshot_key) as client:
        try:
            yield client
        except OSError as error:  # the next generation looks for the state anew
            raise dist.DistNetworkError(f"the state could not be read: {error}") from None
        except LookupError as error:
            raise StateLost(f"{error}. Run again with --from CHECKPOINT.") from None
