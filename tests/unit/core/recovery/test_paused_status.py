"""What a paused job says of its save."""

from regrow.core.job import events as ev
from simulation.scenario import Scenario


def test_a_paused_job_says_that_its_save_has_failed():
    world = Scenario(3, 0).run_for(8)
    world.record(ev.PauseRequested(reason="it is paused"))
    step = world.run_for(25).reached
    world.record(ev.CheckpointFailed(step=step + 1, error="the disk is full"))
    waiting = world.run_for(1).state.waiting
    failed = f"step {step + 1} could not be saved (the disk is full)"
    assert waiting == f"it is paused; {failed}; the newest checkpoint is at step {step}"
