"""`PYTHONPATH=tests python -m simulation SEED` prints the faults and the journal of one seed."""

import sys

from regrow.core.job import events as ev
from simulation.stand_ins import simulated
from simulation.world import World


def _line(entry):
    if not isinstance(entry, ev.Event):
        return f"** {entry}"
    facts = entry.model_dump(exclude_defaults=True, exclude={"time"})
    return " ".join([entry.kind, *(f"{name}={value!r}" for name, value in facts.items())])


world = World(int(sys.argv[1]))
began = world.clock.now
try:
    with simulated():
        world.run()
finally:
    for time, entry in world.trace:
        print(f"{time - began:7.2f}  {_line(entry)}")
