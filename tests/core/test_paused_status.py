"""What a paused job says of its save."""

from regrow.core import events as ev
from simulator import World


def test_a_paused_job_says_that_its_save_has_failed():
    world = World(0, 3, 0).calm_for(8)
    world.record(ev.PauseRequested(reason="it is paused"))
    step = world.calm_for(25).step
    world.record(ev.CheckpointFailed(step=step, error="the disk is full"))
    waiting = world.calm_for(1).state.waiting
    assert waiting == f"it is paused; step {step} could not be saved (the disk is full)"
