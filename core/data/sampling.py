"""Which samples and seeds each step has, as a pure function of the step's number.

Checkpoints store only that number, so these functions are part of the stored format: a change
to them changes what a resumed job trains on.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from regrow.core.common.errors import BadInput

_MASK = 2**64 - 1
_ROUNDS = 6
_WORTH_AN_ARRAY = 16


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into a 64-bit seed."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def step_seed(seed: int, step: int, part: int | str) -> int:
    """Return the seed for a micro-batch's index, or for a named part of the code around them."""
    return derive_seed(seed, "step", step, part)


class Permutation:
    """A shuffle of `range(length)` that takes no memory: a Feistel network with cycle walking."""

    def __init__(self, length: int, seed: int) -> None:
        self._length = length
        self._half_bits = max(((length - 1).bit_length() + 1) // 2, 2)
        self._keys = [derive_seed(seed, round_) for round_ in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        position = self._scramble(position)
        while position >= self._length:
            position = self._scramble(position)
        return int(position)

    def many(self, positions: range) -> list[int]:
        """Look up many positions at once, which is quicker than one by one."""
        found = np.arange(positions.start, positions.stop, dtype=np.uint64)
        walking = np.arange(len(found))
        while len(walking) >= _WORTH_AN_ARRAY:
            found[walking] = self._scramble(found[walking])
            walking = walking[found[walking] >= self._length]
        indices: list[int] = found.tolist()
        for at in walking.tolist():
            indices[at] = self[indices[at]]
        return indices

    def _scramble(self, value: Any) -> Any:
        """Apply the network to a number, or to an array of them."""
        bits = self._half_bits
        left, right = value >> bits, value & ((1 << bits) - 1)
        for key in self._keys:
            mixed = ((right ^ key) * 0xBF58476D1CE4E5B9) & _MASK
            mixed = ((mixed ^ (mixed >> 29)) * 0x94D049BB133111EB) & _MASK
            left, right = right, left ^ (mixed >> (64 - bits))
        return (left << bits) | right


@dataclass(frozen=True)
class SampleSchedule:
    """Maps each step of a map-style dataset to its micro-batches and samples."""

    length: int
    global_batch: int
    micro_batch: int
    seed: int
    shuffle: bool
    drop_last: bool

    def __post_init__(self) -> None:
        if self.length == 0:
            raise BadInput("run.data: the dataset is empty. It needs at least one sample.")
        if self.steps_per_epoch == 0:
            raise BadInput(
                f"run.data: with drop_last, {self.length} samples make no batch of "
                f"{self.global_batch}. Lower global_batch, or leave drop_last out."
            )

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.length, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def epoch(self, step: int) -> int:
        """Return a step's epoch. Steps count from 1, and epochs from 0."""
        return (step - 1) // self.steps_per_epoch

    def count(self, step: int) -> int:
        """Return the number of micro-batches in the step."""
        return -(-len(self._positions(step)) // self.micro_batch)

    def micro_batch_at(self, step: int, index: int) -> range:
        """Return a micro-batch's positions in the epoch's order."""
        return self._positions(step)[index * self.micro_batch : (index + 1) * self.micro_batch]

    def _positions(self, step: int) -> range:
        start = (step - 1) % self.steps_per_epoch * self.global_batch
        return range(start, min(start + self.global_batch, self.length))

    def indices(self, step: int, positions: range) -> list[int]:
        """Return the dataset indices of the samples at these positions."""
        if not self.shuffle:
            return list(positions)
        seed = derive_seed(self.seed, "order", self.epoch(step))
        return Permutation(self.length, seed).many(positions)

    def samples(self, step: int, positions: range) -> Iterator[tuple[int, int]]:
        """Yield each sample's index in the dataset, with the seed for loading it."""
        epoch = self.epoch(step)
        for index in self.indices(step, positions):
            yield index, derive_seed(self.seed, "sample", epoch, index)
