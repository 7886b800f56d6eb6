"""Seeds the generators that a script leaves unseeded, from a source whose state can be saved.

A call such as `np.random.default_rng()` then gives the same numbers when a recovery repeats it.
"""

import functools
import hashlib
import json
import os
import random
import sys
import threading
from collections import Counter
from types import FrameType
from typing import Any

import numpy as np
import torch

_OWN_MODULES = ("random", "numpy", "regrow")


class Entropy:
    """Hashes a seed with the count of each module's calls.

    A library that calls only in some processes, as when it fills a cache, thus moves no other's.
    """

    def __init__(self) -> None:
        self.reseed()

    def reseed(self, seed: str = "") -> None:
        """Begin anew, from the operating system's entropy unless there is a `seed`."""
        self.state = json.dumps([seed or os.urandom(16).hex(), {}])

    def bits(self, count: int) -> int:
        """Return a number of so many random bits."""
        size = (count + 7) // 8
        if threading.current_thread() is not threading.main_thread():  # whose order may vary
            return int.from_bytes(os.urandom(size)) % (1 << count)
        (seed, saved), caller = json.loads(self.state), _calling_module()
        calls = Counter(saved) + Counter([caller])
        self.state = json.dumps([seed, calls])
        # A rank that a resize has added begins with rank 0's state.
        text = f"{seed} {os.environ.get('RANK')} {caller} {calls[caller]}"
        return int.from_bytes(hashlib.shake_128(text.encode()).digest(size)) % (1 << count)


def is_in_use() -> bool:
    """Whether `source` has been called."""
    return source.cache_info().currsize > 0


@functools.cache
def source() -> Entropy:
    """Return the source from which NumPy, `random` and `torch.seed` now take their seeds."""
    entropy, plain = Entropy(), random.Random.seed
    os.register_at_fork(after_in_child=entropy.reseed)

    @functools.wraps(plain)
    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        plain(self, entropy.bits(128) if a is None else a, version)

    vars(np.random.bit_generator)["randbits"] = entropy.bits
    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]
    torch.seed = lambda: torch.manual_seed(entropy.bits(63)).initial_seed()
    return entropy


def _calling_module() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_MODULES:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))
