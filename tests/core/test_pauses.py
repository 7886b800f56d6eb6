"""A pause, wherever it comes among other faults."""

import pytest

from regrow.core import events as ev
from simulator import World


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["kill worker", "kill node", "freeze node", "notice"])
@pytest.mark.parametrize("after", [0, 0.2, 5])
def test_a_paused_job_has_saved_and_makes_no_step_until_it_is_resumed(seed, fault, after):
    world = World(seed, 3, seed % 2).calm_for(8)
    world.record(ev.PauseRequested(reason="it is paused"))
    hit = world.warn if fault == "notice" else world.strike
    hit(world.calm_for(after).state.members[0], fault)
    step = world.calm_for(25).step
    assert world.state.waiting == "it is paused"
    assert 0 < step == world.checkpoint == world.calm_for(10).step < world.total
    world.record(ev.PauseEnded(reason="it is resumed"))
    assert world.run(0, 0).state.ended.outcome == "succeeded"
    assert world.events(ev.StateRestored)[-1].step == step
