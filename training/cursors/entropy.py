"""Seeds the generators that a script leaves unseeded, from a source whose state can be saved.

A sampler that calls `np.random.default_rng()` in each pass then has the same order after a fault.
"""

import functools
import hashlib
import os
import random
import threading
from typing import Any

import numpy as np
import torch

_STATE_BYTES = 16


class Entropy:
    """A chain of hashes, which starts from the operating system's entropy in each process."""

    def __init__(self) -> None:
        self.reseed()

    def reseed(self) -> None:
        self.state = os.urandom(_STATE_BYTES).hex()

    def bits(self, count: int) -> int:
        """Return a number of so many random bits."""
        size = _STATE_BYTES + (count + 7) // 8
        if threading.current_thread() is not threading.main_thread():  # whose order may vary
            return int.from_bytes(os.urandom(size)) % (1 << count)
        # A rank that a resize has added begins with rank 0's state.
        digest = hashlib.shake_128(f"{self.state} {os.environ.get('RANK')}".encode()).digest(size)
        self.state = digest[:_STATE_BYTES].hex()
        return int.from_bytes(digest[_STATE_BYTES:]) % (1 << count)


@functools.cache
def source() -> Entropy:
    """Return the source from which NumPy, `random` and `torch.seed` now take their seeds."""
    entropy = Entropy()
    os.register_at_fork(after_in_child=entropy.reseed)

    def with_default(seed: Any) -> Any:
        @functools.wraps(seed)
        def seeded(self: Any, a: Any = None, version: int = 2) -> None:
            seed(self, entropy.bits(128) if a is None else a, version)

        return seeded

    vars(np.random.bit_generator)["randbits"] = entropy.bits
    random.Random.seed = with_default(random.Random.seed)  # type: ignore[method-assign]
    random.seed = random.Random.seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]
    torch.seed = lambda: torch.manual_seed(entropy.bits(63)).initial_seed()
    return entropy
