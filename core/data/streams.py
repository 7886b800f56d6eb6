"""Decides where each micro-batch of a stream comes from, whatever the number of ranks.

An epoch's shards are divided into groups, one for each micro-batch of a step. A group's shards are
read one after another. Checkpoints store the positions, so these rules are part of their format.
"""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from regrow.core.common.model import Model
from regrow.core.data.sampling import Permutation, derive_seed

# A reader's state may be large, so ranks exchange it this seldom. The steps between are read again.
BOOKMARK_STEPS = 10


class Bookmark(Model):
    """A position in a group of shards from which a reader can resume."""

    taken: int = 0  # samples read from the group
    shard: int = 0  # its index in the group
    offset: int = 0  # in that shard
    state: str | None = None  # the shard's own `state_dict`, as JSON
    next_sample: str | None = None  # its digest, to tell whether that state is the whole truth


class ShardGroupPosition(Model):
    """How far one group of shards has been read."""

    taken: int = 0
    ended: bool = False
    bookmark: Bookmark = Bookmark()


class StreamPositions(Model):
    """How far a stream has been read in its current epoch."""

    epoch: int
    lanes: list[ShardGroupPosition]  # one for each group of shards; checkpoints store this key


class StreamRead(NamedTuple):
    """The samples that one micro-batch reads from a group of shards."""

    group: int
    start: int
    size: int


def batch_sizes(global_batch: int, micro_batch: int) -> list[int]:
    """Return the size of each micro-batch of a step."""
    return [min(micro_batch, left) for left in range(global_batch, 0, -micro_batch)]


def begin(epoch: int, shards: int, micro_batches: int) -> StreamPositions:
    """Return the positions at the start of an epoch."""
    return StreamPositions(epoch=epoch, lanes=[ShardGroupPosition()] * min(shards, micro_batches))


def shards_of(group: int, positions: StreamPositions, shards: int, seed: int | None) -> list[int]:
    """Return a group's shards. With no seed, they are not shuffled."""
    slots = range(group, shards, len(positions.lanes))
    if seed is None:
        return list(slots)
    order = Permutation(shards, derive_seed(seed, "shards", positions.epoch))
    return [order[slot] for slot in slots]


def plan_reads(positions: StreamPositions, sizes: Sequence[int]) -> list[StreamRead]:
    """Plan a step's reads. A micro-batch whose group has ended uses another, to keep steps full."""
    starts = {
        number: group.taken for number, group in enumerate(positions.lanes) if not group.ended
    }
    others = cycle(list(starts))
    found = []
    for index, size in enumerate(sizes):
        # It has several groups if micro_batch has been raised in this epoch. It stays with each
        # long enough to leave a bookmark there.
        own = [group for group in starts if group % len(sizes) == index]
        rounds = {group: starts[group] // (size * BOOKMARK_STEPS) for group in own}
        group = min(own, key=rounds.__getitem__) if own else next(others)
        found.append(StreamRead(group, starts[group], size))
        starts[group] += size
    return found


def encode_outcome(samples: int, *, more: bool) -> int:
    """Encode how many samples a read gave, and whether its group has more, as one integer."""
    return 2 * samples + more


def advance(
    positions: StreamPositions,
    reads: Sequence[StreamRead],
    outcomes: Sequence[int],
    bookmarks: Mapping[int, Bookmark],
) -> StreamPositions:
    """Return the positions after a step, from the outcome of each of its reads."""
    groups = list(positions.lanes)
    for read, outcome in zip(reads, outcomes, strict=True):
        (samples, more), before = divmod(outcome, 2), groups[read.group]
        groups[read.group] = ShardGroupPosition(
            taken=before.taken + samples,
            ended=before.ended or not more,
            bookmark=bookmarks.get(read.group, before.bookmark),
        )
    return StreamPositions(epoch=positions.epoch, lanes=groups)
