"""The real controller through seeded storms, in which it also dies. See `tests/storms/`."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from storms.stand_ins import simulated
from storms.world import NODE_FAULTS, World

_POINTS = (
    *("before a record", "after a record", "after a decision", "before an order"),
    *("before a request", "after a request", "while it waits"),
)
_SITUATIONS = ("launch", "recovery", "resize", "takeover", "stop")
EVERY_FAULT = {
    *NODE_FAULTS,
    *("lost order", "lost report", "repeated order", "repeated report", "replayed report"),
    *("acquire fails", "acquire loses its answer", "release fails", "release loses its answer"),
    *("no capacity", "bad machine", "scale", "stop"),
    *(f"crash {point}" for point in _POINTS),
    *(f"{what} in a {situation}" for what in ("crash", "fault") for situation in _SITUATIONS),
    *("torn line", "frozen controller", "deposed controller exits", "fault with no controller"),
}
_CHUNK = 500


def run_seeds(seeds):
    fired = Counter()
    with simulated() as uses:
        for seed in seeds:
            try:
                fired += World(seed).run().fired
            except Exception as error:
                error.add_note(f"To see it: PYTHONPATH=tests python -m storms {seed}")
                raise
    assert not EVERY_FAULT - fired.keys()
    assert not [name for name, count in uses.items() if not count], "a stand-in was never used"


def test_the_invariants_hold_and_the_job_finishes():
    run_seeds(range(300))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 10_000, _CHUNK))
def test_so_they_do_for_ten_thousand_seeds(first):
    run_seeds(range(first, first + _CHUNK))


_TELL = """
from storms.stand_ins import simulated
from storms.world import World

with simulated():
    for seed in range(100):
        print(*World(seed).run().story, sep="\\n")
"""


def stories(hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    command, tests = [sys.executable, "-c", _TELL], Path(__file__).parents[1]
    return subprocess.check_output(command, cwd=tests, env=environment).splitlines()


def test_a_seed_gives_the_same_story_however_sets_are_ordered():
    assert stories("1") == stories("2")
