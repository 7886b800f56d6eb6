"""A pause, wherever it comes among other faults."""

import pytest

from regrow.core.job import events as ev
from simulation.scenario import Scenario


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["kill worker", "kill node", "freeze node", "notice"])
@pytest.mark.parametrize("after", [0, 0.2, 5])
def test_a_paused_job_has_saved_and_makes_no_step_until_it_is_resumed(seed, fault, after):
    world = Scenario(3, seed % 2, seed).run_for(8)
    world.record(ev.PauseRequested(reason="it is paused"))
    world.inject(world.run_for(after).state.members[0], fault)
    step = world.run_for(25).reached
    assert world.state.waiting == f"it is paused; the newest checkpoint is at step {step}"
    assert 0 < step == world.committed == world.run_for(10).reached
    world.record(ev.PauseEnded(reason="it is resumed"))
    assert world.finish().state.ended.outcome == "succeeded"
    assert world.events_of(ev.StateRestored)[-1].step == step
