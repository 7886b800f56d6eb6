"""The memory tier's rules: when a snapshot is taken, which are kept, and which are restored.

The ranks' snapshots of one step form a *set*. A set has numbered *parts*, and is complete when a
copy of each part exists.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from regrow.core.checkpoint import peer_transfer
from regrow.core.common.model import Model
from regrow.core.common.units import Interval
from regrow.core.protocol.messages import SnapshotAddress

# The share of training time that snapshots may take.
BUDGET = 0.05
# Any survivor holds a replica, so its snapshots are needed only when no rank has a complete step.
REPLICA_BUDGET = 0.01
# After so many seconds, a snapshot for which there was no room is tried again.
RETRY_SECONDS = 10.0


class SnapshotSetKey(NamedTuple):
    """Identifies a set: the ranks' snapshots of one step. A step that is redone is another set."""

    generation: int
    step: int
    broke: bool = False  # the loop was left early, so it counts only after a `break`
    undone: bool = False  # from before an update that did not count; its parts differ
    whole: bool = False  # in one part, though a node's ranks divide the generation's other sets


class SnapshotLabel(Model):
    """Says which set a snapshot belongs to, and which part of it this is."""

    key: SnapshotSetKey
    rank: int
    part: int  # ranks with the same shards have the same part
    parts: int
    sharded: bool  # so that no one node has all the parts
    live: bool = False  # a worker still had this state when it left its function


class SnapshotCopy(Model):
    """One rank's snapshot in a snapshot store, on its own node or on its buddy."""

    address: SnapshotAddress
    id: int
    label: SnapshotLabel


def buddy_of(node_rank: int, nodes: int) -> int | None:
    """Returns the rank of the node that keeps a second copy of this node's shards."""
    return (node_rank + 1) % nodes if nodes > 1 else None


def second_copy_node(nodes: int) -> int:
    """Returns the node for a second copy of a checkpoint that is on the first node's own disk.

    If possible it is no neighbour of the first node, as the checkpoint is needed just when a node
    and its buddy are lost together.
    """
    return min(2, nodes - 1)


def is_complete(copies: Sequence[SnapshotCopy]) -> bool:
    """Whether the copies of one set include every part."""
    return bool(copies) and len({one.label.part for one in copies}) == copies[0].label.parts


def is_live(copies: Sequence[SnapshotCopy]) -> bool:
    """Whether every part of a set came from a worker that still held that state."""
    return is_complete([one for one in copies if one.label.live])


def newest_set(copies: Iterable[SnapshotCopy], trusted_from: int) -> list[SnapshotCopy]:
    """Returns the copies of the newest complete set.

    A later generation comes first, as it may have undone an earlier one's steps.
    """
    sets: dict[SnapshotSetKey, list[SnapshotCopy]] = {}
    for copy in copies:
        key = copy.label.key
        if key.generation >= trusted_from and not key.broke:
            sets.setdefault(key, []).append(copy)
    return next((sets[key] for key in sorted(sets, reverse=True) if is_complete(sets[key])), [])


def sources(
    copies: Sequence[SnapshotCopy], node: str, rank: int, world_size: int
) -> list[list[SnapshotCopy]]:
    """Returns, for each part, the copies that a rank should read it from.

    The parts that it is likeliest to need come first.
    """
    by_part: dict[int, list[SnapshotCopy]] = {}
    for copy in copies:
        by_part.setdefault(copy.label.part, []).append(copy)
    own = rank * len(by_part) // world_size
    own = next((one.label.part for one in copies if one.label.rank == rank), own)
    chosen = []
    for part in sorted(by_part, key=lambda part: abs(part - own)):
        near = [one for one in by_part[part] if one.address.node == node]
        turn = rank * peer_transfer.MAX_SENDERS % len(by_part[part])
        chosen.append(
            near[:1] or (by_part[part][turn:] + by_part[part][:turn])[: peer_transfer.MAX_SENDERS]
        )
    return chosen


def outdated(
    held: Iterable[SnapshotSetKey], new: SnapshotSetKey, keep: Sequence[SnapshotSetKey] | None
) -> set[SnapshotSetKey]:
    """Returns the sets that may make room for `new`. With no `keep`, the latest older set stays."""
    older = {key for key in held if key < new}
    return older - set(sorted(older)[-1:] if keep is None else keep)


@dataclass(frozen=True)
class SnapshotProgress:
    """Which sets are complete. All ranks agree on it through the flags in each step's reduction."""

    replicated: SnapshotSetKey | None = None  # complete, and copied to the buddies
    pending: tuple[SnapshotSetKey, ...] = ()

    def after_reduction(self, *, busy: bool, failed: bool) -> "SnapshotProgress":
        """Applies a step's flags.

        A rank ends one snapshot before it takes the next, so only the last can be under way.
        """
        ended, pending = (self.pending[:-1], self.pending[-1:]) if busy else (self.pending, ())
        return SnapshotProgress(ended[-1] if ended and not failed else self.replicated, pending)

    def after_snapshot(self, key: SnapshotSetKey) -> "SnapshotProgress":
        """Notes that a set has been started."""
        return replace(self, pending=(*self.pending, key))

    def is_behind(self, generation: int) -> bool:
        """Whether this generation has no set yet, complete or under way."""
        return not self.pending and (
            self.replicated is None or self.replicated.generation < generation
        )

    @property
    def keep(self) -> list[SnapshotSetKey] | None:
        """The sets that must not be overwritten, or None if none is known."""
        return [*filter(None, [self.replicated]), *self.pending] or None


def cooldown_seconds(every: Interval | None, cost_seconds: float, budget: float = BUDGET) -> float:
    """Returns the time from the end of one snapshot to the start of the next."""
    if every is None:
        return cost_seconds * (1 - budget) / budget
    return every.seconds or 0.0
