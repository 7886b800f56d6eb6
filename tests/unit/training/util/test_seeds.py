"""The global generators' states as JSON values."""

import json
import random

import numpy as np
import torch

from regrow.training.util.seeds import RngState, restore_encoded, seed_all

CPU = torch.device("cpu")


def draw() -> list[float]:
    # Each generator makes normals in pairs, and keeps the spare one.
    return [torch.randn(()).item(), np.random.normal(), random.gauss()]


def test_encoded_states_repeat_the_draws() -> None:
    seed_all(1)
    draw()
    text = json.dumps(RngState(CPU).encoded())
    expected = draw() + draw()
    seed_all(2 << 32)
    restore_encoded(json.loads(text), CPU)
    assert draw() + draw() == expected


def test_only_a_generator_that_moved_gives_a_new_object() -> None:
    before = RngState(CPU).encoded()
    torch.rand(1)
    after = RngState(CPU).encoded()
    assert [name for name in after if after[name] is not before[name]] == ["torch"]
