"""The global random number generators of torch, NumPy and `random`."""

import random

import numpy as np
import torch


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and `random`, and that of `device`."""
    # `torch.manual_seed` visits every kind of device, which is too slow to do for each sample.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    # NumPy and `random` share an algorithm, so they get different bits.
    np.random.seed(seed >> 32)
    random.seed(seed)


class RngState:
    """A copy of the global generators' states, from the moment when it was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        self._numpy = np.random.get_state()
        self._random = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)
        np.random.set_state(self._numpy)
        random.setstate(self._random)
