"""The real controller through seeded sequences of faults, in which it also dies."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from regrow.core.job import events as ev
from simulation.defects import DEFECTS, SilentFaultWorld
from simulation.seeds import with_seeds
from simulation.stand_ins import simulated
from simulation.world import NODE_FAULTS, World

_POINTS = (
    *("before a record", "after a record", "after a decision", "before a command"),
    *("before a request", "after a request", "while it waits"),
)
_SITUATIONS = ("launch", "recovery", "resize", "takeover", "stop")
EVERY_FAULT = {
    *NODE_FAULTS,
    *("lost command", "lost report", "repeated command", "repeated report", "replayed report"),
    *("acquire fails", "acquire loses its answer", "release fails", "release loses its answer"),
    *("no capacity", "bad machine", "scale", "stop", "growth", "shrinking"),
    *(f"crash {point}" for point in _POINTS),
    *(f"{what} in a {situation}" for what in ("crash", "fault") for situation in _SITUATIONS),
    *("torn line", "frozen controller", "superseded controller exits", "fault with no controller"),
}
_CHUNK = 500
_PACKAGE = World.__module__.rpartition(".")[0]


def run_seeds(seeds):
    fired = Counter()
    with simulated() as uses:
        for seed in seeds:
            try:
                world = World(seed).run()
            except Exception as error:
                error.add_note(f"To see it: PYTHONPATH=tests python -m {_PACKAGE} {seed}")
                raise
            resizes = [one for one in world.events if isinstance(one, ev.Resized)]
            fired += world.fired
            fired.update("growth" for one in resizes if one.nodes > one.before)
            fired.update("shrinking" for one in resizes if one.nodes < one.before)
    assert not EVERY_FAULT - fired.keys()
    assert not [name for name, count in uses.items() if not count], "a stand-in was never used"


def test_the_invariants_hold_and_the_job_finishes():
    run_seeds(range(300))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 10_000, _CHUNK))
def test_so_they_do_for_ten_thousand_seeds(first):
    run_seeds(range(first, first + _CHUNK))


@pytest.mark.parametrize("defect", DEFECTS)
@pytest.mark.parametrize(("nodes", "spares"), [(2, 0), (2, 1), (4, 1), (12, 1)])
def test_a_node_that_fails_silently_is_found(nodes, spares, defect):
    # One hang only costs a node its rank, and a slow node is better than none.
    is_spared = defect == ("hang" if spares else "straggler")
    with simulated():
        for seed in range(3):
            world = SilentFaultWorld(seed, defect, nodes, spares, other_faults=False).run()
            assert world.defective
            assert world.evicted == ([] if is_spared else [defect]), seed
            assert world.corrupted_from is None, seed
            assert bool(world.rollbacks) == (defect == "corruption"), seed


@pytest.mark.parametrize("defect", DEFECTS)
@with_seeds(12, of=60)
def test_no_healthy_node_is_evicted_whatever_else_goes_wrong(defect, seeds):
    evicted = []
    with simulated():
        for seed in seeds:
            world = SilentFaultWorld(seed, defect, 2 + seed % 3, seed % 2, other_faults=True)
            evicted += world.run().evicted
    assert defect in evicted


_PRINT_TRACES = f"""
from {simulated.__module__} import simulated
from {World.__module__} import World

with simulated():
    for seed in range(100):
        print(*World(seed).run().trace, sep="\\n")
"""


def traces(hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    command, tests = [sys.executable, "-c", _PRINT_TRACES], Path(__file__).parents[1]
    return subprocess.check_output(command, cwd=tests, env=environment).splitlines()


def test_a_seed_gives_the_same_trace_however_sets_are_ordered():
    assert traces("1") == traces("2")
