"""`run.state`: small values that are saved with the model. Rank 0's are the ones that count."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.common.errors import BadInput
from regrow.core.protocol.messages import EncodedValues
from regrow.training.distributed import transfer
from regrow.training.state.encoding import decode, describe, encode

_MAX_CHARACTERS = 2**20


def _update(live: dict[Any, Any], saved: dict[Any, Any], filled: set[int]) -> None:
    for key, value in saved.items():
        old = live.get(key)
        # Set-up may have put one object under two keys, whose values have parted since.
        if type(old) is type(value) and id(old) not in filled and fill(old, value, filled):
            filled.add(id(old))
        else:
            live[key] = value


def fill(old: Any, value: Any, filled: set[int]) -> bool:
    """Give a container or an array the contents of `value`. False for any other object."""
    if isinstance(old, dict):
        for gone in old.keys() - value.keys():
            del old[gone]
        _update(old, value, filled)
    elif isinstance(old, set):
        old.clear()
        old.update(value)
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(value)
    elif isinstance(old, torch.Tensor) and describe(old) == describe(value):
        old.detach().copy_(value)
    elif isinstance(old, np.ndarray) and (old.dtype, old.shape) == (value.dtype, value.shape):
        old[...] = value
    else:
        return False
    return True


class RunState:
    """The dict behind `run.state`, with the means to save, restore and compare it."""

    def __init__(self, rank: int) -> None:
        self.live: dict[str, Any] = {}
        self._rank = rank
        self._shared: tuple[int, EncodedValues] | None = None  # rank 0's last, with its digest

    def replace(self, values: Mapping[str, Any]) -> None:
        """Replace the contents, and keep the dict."""
        values = dict(values)
        self.live.clear()
        self.live.update(values)

    def load(self, encoded: EncodedValues) -> None:
        """Restore saved values, in place if possible: the script may hold a list from set-up."""
        _update(self.live, {key: decode(value, {}) for key, value in encoded.items()}, set())

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo whatever the block changes in the values."""
        before = self._encode()
        yield
        if self._encode() != before:
            for added in self.live.keys() - before.keys():
                del self.live[added]
            self.load(before)

    def share(self, barrier: transfer.StepBarrier) -> EncodedValues:
        """Wait for every rank, and return rank 0's values. They are sent only if they differ."""
        own = self._encode()
        digest = int.from_bytes(hashlib.blake2b(repr(own).encode(), digest_size=5).digest())
        of_rank_zero, total = barrier.sum(0 if self._rank else digest, digest)
        if total == of_rank_zero * dist.get_world_size():
            self._shared = digest, own
        elif not self._shared or self._shared[0] != of_rank_zero:
            self._shared = of_rank_zero, transfer.from_rank_zero(own)
        return self._shared[1]

    def capture(self) -> SavedValues:
        """Return this rank's own values, encoded."""
        return SavedValues(now=self._encode())

    def _encode(self) -> EncodedValues:
        if any(not isinstance(key, str) for key in self.live):
            raise BadInput("run.state has a key that is not text. Use names as its keys.")
        encoded = {key: encode(value, f"run.state.{key}", None) for key, value in self.live.items()}
        if len(repr(encoded)) > _MAX_CHARACTERS:
            raise BadInput(
                "run.state holds more than 1 MB. It is for small values. Pass large ones to "
                "run.steps(state=...), in an object with state_dict and load_state_dict."
            )
        return encoded
