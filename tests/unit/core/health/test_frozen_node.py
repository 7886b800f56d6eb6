"""How soon a frozen node is acted on, in simulated time, in which no collective times out."""

import pytest

from regrow.core.job import events as ev
from simulation.clock import TICK
from simulation.scenario import Scenario


@pytest.mark.parametrize("seed", range(5))
def test_recovery_starts_as_the_heartbeat_timeout_ends(seed):
    world = Scenario(3, 1, seed)
    node, frozen_at = world.run_for(10).state.members[seed % 3], world.now
    world.inject(node, "freeze node")
    [found] = world.run_for(20).events_of(ev.Diagnosed)
    [ended] = world.events_of(ev.GenerationEnded)
    assert (found.node, found.cause) == (node, "node_silent")
    timeout = world.spec.recovery.heartbeat_timeout + TICK  # silence is counted in ticks
    assert ended.time - frozen_at == pytest.approx(timeout, abs=0.5)
    assert world.state.phase == "training"
