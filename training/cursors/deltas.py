"""Writes a random generator's state as its distance from an earlier one, in about 100 bytes.

torch, NumPy and `random` use the Mersenne Twister, whose state is mostly a block of 624 words. Each
block follows from the one before, so a later block is known by the number of blocks in between.
"""

import base64
import functools
from typing import Any

import numpy as np

from regrow.training.cursors.generators import State

_WORDS = 624
_TORCH_WORDS = slice(24, 24 + 8 * _WORDS)  # in the bytes of a CPU generator's state
_MAX_BLOCKS = 2**13  # a generator that is further on has probably been seeded again


def delta(earlier: State, state: State) -> list[Any] | None:
    """Return JSON data from which `advanced` rebuilds `state`, or None if there is none."""
    before, now = _split(earlier), _split(state)
    if not (before and now) or (blocks := _distance(before[0], now[0])) is None:
        return None
    found = [blocks, *now[1]]
    return found if advanced(earlier, found) == state else None


def advanced(earlier: State, found: list[Any]) -> State:
    """Return the state that `delta` has described."""
    before = _split(earlier)
    assert earlier
    assert before
    kind, (blocks, *rest), twister = earlier[0], found, _twister(before[0])
    twister.random_raw(blocks * _WORDS + 1, output=False)
    words = twister.state["state"]["key"]
    if kind == "random":
        return kind, (earlier[1][0], (*words.tolist(), rest[0]), rest[1])
    if kind == "twister":
        return kind, (words.tobytes(), *rest)
    raw, cut = base64.b64decode(rest[0]), _TORCH_WORDS.start
    return kind, raw[:cut] + words.astype(np.uint64).tobytes() + raw[cut:]


def _split(state: State) -> tuple[np.ndarray, list[Any]] | None:
    """Return a state's block of words, and the rest of it as JSON data."""
    if state is None:
        return None
    kind, body = state
    if kind == "random":
        return np.array(body[1][:_WORDS], np.uint32), [body[1][_WORDS], body[2]]
    if kind == "twister":
        return np.frombuffer(body[0], np.uint32), list(body[1:])
    if kind != "torch" or len(body) < _TORCH_WORDS.stop:  # such as a GPU's
        return None
    rest = body[: _TORCH_WORDS.start] + body[_TORCH_WORDS.stop :]
    words = np.frombuffer(body[_TORCH_WORDS], np.uint64).astype(np.uint32)
    return words, [base64.b64encode(rest).decode()]


def _distance(earlier: np.ndarray, later: np.ndarray) -> int | None:
    wanted, twister, passed = _twister(later).random_raw(2), _twister(earlier), 0
    while passed < _MAX_BLOCKS:
        count = min(passed + 1, 256)
        heads = twister.random_raw((count, _WORDS))[:, :2]
        if len(found := np.flatnonzero((heads == wanted).all(1))):
            return passed + int(found[0])
        passed += count
    return None


def _twister(words: np.ndarray) -> Any:
    """Return the one generator that this module computes with, at the start of a block."""
    twister = _shared_twister()
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 0}}
    return twister


@functools.cache
def _shared_twister() -> Any:
    return np.random.MT19937(0)
