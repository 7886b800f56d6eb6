"""The state that a generation starts from, before it is known how the model will be sharded."""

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
    head: Head  # with its tensors described

    @property
    def step(self) -> int:
        return self.head.step

    @abstractmethod
    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None: ...

    def whole(self) -> Snapshot | None:
        """For a model that is not sharded, if there is a quicker way than `fill`."""
        return None


class Held(Start):
    """Every rank has all of it."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot.described())
        self.snapshot = snapshot

    def whole(self) -> Snapshot:
        return self.snapshot

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        for path, (box, tensor) in targets.items():
            saved = self.snapshot.tensors[path]
            if box.volume:
                tensor.copy_(saved[box.within(Box.whole(saved.shape))])


@dataclass
class InMemory(Start):
    copies: Sequence[Copy]
    plan: GenerationPlan
    rank: int

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        plan = self.plan
        node, world_size = (
            vault_of(plan, self.rank).node,
            plan.rendezvous.nodes * plan.rendezvous.procs_per_node,
        )
        with reading(plan) as lines:
            sources = memory.sources(self.copies, node, self.rank, world_size)
            pulling.pull(lines, sources, targets, while_waiting)


@dataclass
class OnDisk(Start):
    folder: Path
    marker: layout.Marker
    plan: GenerationPlan
    owner: int  # the rank that has verified it

    def whole(self) -> Snapshot:
        """One rank reads it, and not each."""
        with pulse.long_section():
            loaded = store.read(self.folder) if dist.get_rank() == self.owner else None
        return Snapshot(self.head, transfer.spread(loaded, [self.owner]).tensors)

    def fill(self, targets: Targets, while_waiting: Callable[[], None]) -> None:
        with reading(self.plan) as lines:
            owner = vault_of(self.plan, self.owner)
            Stored(self.folder, self.marker, owner, lines).fill(targets, while_waiting)


def vault_of(plan: GenerationPlan, rank: int) -> Vault:
    return plan.restore.vaults[rank // plan.rendezvous.procs_per_node]


@contextmanager
def reading(plan: GenerationPlan) -> Iterator[Lines]:
    with pulse.long_section(), Lines(plan.restore.vault_key) as lines:
        try:
            yield lines
        except OSError as error:  # the next generation looks for the state anew
            raise dist.DistNetworkError(f"the state could not be read: {error}") from None
        except LookupError as error:
            raise StateLost(f"{error}. Run again with --from CHECKPOINT.") from None
