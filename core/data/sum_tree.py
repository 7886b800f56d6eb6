"""The fixed binary tree in which a step's micro-batches are summed.

Floating-point addition is not associative. The tree's shape depends only on the number of
micro-batches, so any number of ranks adds the same numbers in the same order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def share(count: int, rank: int, world_size: int) -> range:
    """Return a rank's micro-batches. Rank 0 always has the first; a late rank may have none."""
    size, extra = divmod(count, world_size)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def halves(span: range) -> tuple[range, range]:
    """Split a subtree at the largest power of two below its size."""
    middle = 1 << ((len(span) - 1).bit_length() - 1)
    return span[:middle], span[middle:]


def subtrees(span: range, owned: range) -> list[range]:
    """Return the largest subtrees under `span` that lie wholly in `owned`, from left to right."""
    if not owned or span.stop <= owned.start or owned.stop <= span.start:
        return []
    if owned.start <= span.start and span.stop <= owned.stop:
        return [span]
    left, right = halves(span)
    return subtrees(left, owned) + subtrees(right, owned)


def additions_after(leaf: int, span: range) -> int:
    """Count the sums under `span` that a leaf completes, as leaves arrive from left to right."""
    if len(span) == 1:
        return 0
    left, right = halves(span)
    return additions_after(leaf, left if leaf in left else right) + (leaf == span[-1])


def finish(span: range, sums: Mapping[range, T], add: Callable[[T, T], T]) -> T:
    """Return the sum of `span`, from the sums of subtrees that cover it."""
    if span in sums:
        return sums[span]
    left, right = halves(span)
    return add(finish(left, sums, add), finish(right, sums, add))


def levels(span: range, subtrees: Sequence[range]) -> list[tuple[list[int], list[int]]]:
    """Group the additions of `finish` into rounds of independent ones.

    A round has positions in `subtrees`, left and right. Each sum replaces its left term, so the
    total ends at position 0.
    """
    rounds: list[tuple[list[int], list[int]]] = []

    def add(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
        if (height := max(left[1], right[1])) == len(rounds):
            rounds.append(([], []))
        rounds[height][0].append(left[0])
        rounds[height][1].append(right[0])
        return left[0], height + 1

    finish(span, {subtree: (position, 0) for position, subtree in enumerate(subtrees)}, add)
    return rounds
