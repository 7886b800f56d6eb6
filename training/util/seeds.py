"""The global random number generators of torch, NumPy and `random`."""

import base64
import functools
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from regrow.training.util import entropy

# A Mersenne Twister's 624 words and its position, then whether it holds a spare normal, and that.
_TWISTER = struct.Struct("<625I?d")
_TWISTER_END = struct.Struct("<I?d")


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and `random`, and that of `device`."""
    # `torch.manual_seed` visits every kind of device, which is too slow to do for each sample.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    # NumPy and `random` share an algorithm, so they get different bits.
    np.random.seed(seed >> 32)
    random.seed(seed)


def seed_set_up(run: str) -> None:
    """Seed a rank at random, but alike each time that it starts in this run."""
    entropy.source().reseed(run)
    seed_all(entropy.source().bits(63))


class RngState:
    """A copy of the global generators' states, from the moment when it was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        self._numpy: Any = np.random.get_state()
        self._random = random.getstate()
        self._entropy = entropy.source().state if entropy.is_in_use() else None

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)
        np.random.set_state(self._numpy)
        random.setstate(self._random)
        if self._entropy:
            entropy.source().state = self._entropy

    def encoded(self) -> dict[str, str]:
        """Return the states as text. A generator that has not moved gives the same object again."""
        _, words, *end = self._numpy
        values = {
            "torch": _text(self._torch.numpy().tobytes()),
            "numpy": _text(words.tobytes() + _TWISTER_END.pack(*end)),
            "random": _random_text(self._random),
        }
        if self._cuda is not None:
            values["cuda"] = _text(self._cuda.numpy().tobytes())
        return values | ({"entropy": self._entropy} if self._entropy else {})


def restore_encoded(values: Mapping[str, str], device: torch.device) -> None:
    """Set the generators that `values` names, which is all or part of `RngState.encoded()`."""
    if "entropy" in values:
        entropy.source().state = values["entropy"]
    if "torch" in values:
        torch.set_rng_state(_tensor(values["torch"]))
    if "cuda" in values and device.type == "cuda":
        torch.cuda.set_rng_state(_tensor(values["cuda"]), device)
    if "numpy" in values:
        *words, position, has_normal, normal = _TWISTER.unpack(base64.b64decode(values["numpy"]))
        np.random.set_state(("MT19937", np.array(words, np.uint32), position, has_normal, normal))
    if "random" in values:
        *words, has_normal, normal = _TWISTER.unpack(base64.b64decode(values["random"]))
        random.setstate((random.Random.VERSION, tuple(words), normal if has_normal else None))


@functools.lru_cache(maxsize=32)
def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


@functools.lru_cache(maxsize=8)
def _random_text(state: tuple[Any, ...]) -> str:
    _, words, normal = state
    return base64.b64encode(_TWISTER.pack(*words, normal is not None, normal or 0.0)).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
