"""Chunks, the rectangular parts of a tensor, and how saved ones make up one that is wanted."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Chunk(NamedTuple):
    """A rectangular part of a tensor: its offset and size along each axis."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Chunk":
        """Returns the chunk that covers a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Chunk") -> "Chunk | None":
        """Returns the intersection of two chunks, or None if it is empty."""
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends, other._ends)
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Chunk(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Chunk") -> tuple[slice, ...]:
        """Returns the index of this chunk in a tensor that holds `outer`."""
        edges = zip(self.offsets, self._ends, outer.offsets, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in edges)

    def rows_of(self, outer: "Chunk") -> "Chunk":
        """Returns the smallest contiguous part of `outer` that holds this chunk."""
        return Chunk(self.offsets[:1] + outer.offsets[1:], self.sizes[:1] + outer.sizes[1:])

    def start_in(self, outer: "Chunk") -> int:
        """Returns how many of `outer`'s elements come before this chunk's first row."""
        rows = self.offsets[0] - outer.offsets[0] if self.offsets else 0
        return rows * math.prod(outer.sizes[1:])

    @property
    def _ends(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.offsets, self.sizes, strict=True)))


class ChunkCoverage:
    """Tracks how much of each wanted chunk is still missing as saved chunks are found.

    Two saved chunks of one tensor must be equal or disjoint.
    """

    def __init__(self, wanted: Mapping[str, Chunk]) -> None:
        self._wanted = wanted
        self._taken: set[tuple[str, Chunk]] = set()
        self.missing = {path: chunk.volume for path, chunk in wanted.items() if chunk.volume}

    def take(self, path: str, saved: Chunk) -> Chunk | None:
        """Counts a saved chunk in, and returns the part of it that was missing, if any."""
        if path not in self.missing or (path, saved) in self._taken:
            return None
        if (overlap := self._wanted[path].overlap(saved)) is None:
            return None
        self._taken.add((path, saved))
        self.missing[path] -= overlap.volume
        if not self.missing[path]:
            del self.missing[path]
        return overlap


def balance(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Divides the names into groups of about equal size, in the same way for every caller."""
    groups: list[list[str]] = [[] for _ in range(count)]
    loads = [0] * count
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += sizes[name]
    return groups
