"""Keeps a framework's global batch at another world size, by accumulating more or fewer batches."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Accumulation(NamedTuple):
    """The batches that each rank accumulates into a step, at the size at which the job began."""

    world_size: int
    batches: int

    def at(self, world_size: int) -> int:
        """The batches to accumulate at `world_size`."""
        return self.scaled(self.batches, world_size)

    def scaled(self, count: int, world_size: int) -> int:
        """How many batches of one rank at `world_size` hold the samples of `count` first ones."""
        return -(-count * self.world_size // world_size)

    def max_world_size(self, counts: Iterable[int]) -> int:
        """The size whose divisors keep the step, and each of these counts of batches, whole."""
        return self.world_size * math.gcd(self.batches, *counts)
