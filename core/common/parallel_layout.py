"""How a model, its state and its micro-batches are divided among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ParallelLayout:
    """A job's parallel axes and the division of its state, as one rank sees them.

    The controller has rank 0's view, without the parts, which the journal does not record.
    """

    data_size: int = 1  # the data axis: how many micro-batches are worked on at once
    data_rank: int = 0
    ranks_per_batch: int = 1  # the tensor axis: how many ranks work on each micro-batch
    sharded: bool = False  # no rank holds the whole state
    # A complete snapshot has `parts` parts, and this rank copies number `part`.
    part: int = 0
    parts: int = 1

    @property
    def world_size(self) -> int:
        return self.data_size * self.ranks_per_batch

    def with_shards(self, shard_ids: Sequence[str], rank: int) -> "ParallelLayout":
        """Make each distinct shard a part. `shard_ids` names what each rank holds."""
        distinct = list(dict.fromkeys(shard_ids))
        part = distinct.index(shard_ids[rank])
        return replace(self, sharded=True, part=part, parts=len(distinct))

    def with_replica_split(self, parts: int, rank: int) -> "ParallelLayout":
        """Divide the copying of a replicated state among every `parts` consecutive ranks."""
        return replace(self, sharded=False, part=rank % parts, parts=parts)

    def for_undo(self, rank: int) -> "ParallelLayout | None":
        """Return how the ranks divide the copy that they take before each update.

        Two ranks, half of the job apart, copy each part of a replica. None where a lost rank's
        state is on no other rank, so that a snapshot is needed anyway.
        """
        if self.sharded:
            return self if self.parts < self.world_size else None
        parts = self.world_size // 2
        return self.with_replica_split(parts, rank) if parts else None
