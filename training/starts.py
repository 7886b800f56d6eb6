"""The sources that a generation's state is read from, once it is known how the model is sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from regrow.core import checkpoint as layout
from regrow.core import memory
from regrow.core.boxes import Box
from regrow.core.errors import StateLost
from regrow.core.memory import Copy
from regrow.core.messages import GenerationPlan, Vault
from regrow.training import pulling, pulse, store, transfer
from regrow.training.snapshot import Head, Snapshot, Targets
from regrow.training.stored import Stored
from regrow.training.vaults import Lines


@dataclass
class Start(ABC):
    """A saved state that has been found, but whose tensors may not have been read yet."""

    metadata: Head  # with its tensors described

    @property
    def step(self) -> int:
        return self.metadata.step

    @abstractmethod
    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        """Reads this rank's chunks into `targets`. `while_waiting` may raise, to give up."""

    def whole(self) -> Snapshot | None:
        """Returns the state of an unsharded model, if there is a quicker way than `fill`."""
        return None


class Held(Start):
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
                tensor.copy_(saved[chunk.within(Box.whole(saved.shape))])


@dataclass
class InMemory(Start):
    """A complete set of snapshots in the nodes' snapshot stores."""

    copies: Sequence[Copy]
    plan: GenerationPlan
    rank: int

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        plan = self.plan
        node = vault_of(plan, self.rank).node
        world_size = plan.rendezvous.nodes * plan.rendezvous.procs_per_node
        with reading(plan) as client:
            sources = memory.sources(self.copies, node, self.rank, world_size)
            pulling.pull(client, sources, targets, while_waiting)


@dataclass
class OnDisk(Start):
    """A verified checkpoint on the disk of rank `owner`."""

    folder: Path
    marker: layout.Marker
    plan: GenerationPlan
    owner: int  # the rank that has verified it

    def whole(self) -> Snapshot:
        """Only the owner reads the files, and sends the state to the other ranks."""
        with pulse.long_section():
            loaded = store.read(self.folder) if dist.get_rank() == self.owner else None
        return Snapshot(self.metadata, transfer.spread(loaded, [self.owner]).tensors)

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        with reading(self.plan) as client:
            owner = vault_of(self.plan, self.owner)
            Stored(self.folder, self.marker, owner, client).fill(targets, while_waiting)


def vault_of(plan: GenerationPlan, rank: int) -> Vault:
    """Returns the address of the snapshot store on a rank's node."""
    return plan.restore.snapshot_addresses[rank // plan.rendezvous.procs_per_node]


@contextmanager
def reading(plan: GenerationPlan) -> Iterator[Lines]:
    """Yields a client for the snapshot stores, and turns a failed read into a fault."""
    with pulse.long_section(), Lines(plan.restore.snapshot_key) as client:
        try:
            yield client
        except OSError as error:  # the next generation looks for the state anew
            raise dist.DistNetworkError(f"the state could not be read: {error}") from None
        except LookupError as error:
            raise StateLost(f"{error}. Run again with --from CHECKPOINT.") from None
