"""Which task the training flow calls next."""

from typing import Literal

from regrow.core.job.state import JobState

Stage = Literal["train", "detect_failure", "replace_node", "resume", "resize", "pause", "stop"]


def next_stage(state: JobState) -> Stage | None:
    """Return the stage that a job is in, or None once it has ended.

    It depends on the state alone, since a fault, a stop or a takeover can cut any stage short.
    """
    if state.closing:
        return None if state.ended else "stop"
    if state.phase == "detecting":
        return "detect_failure"
    if state.elasticity.resize and state.elasticity.resize.plan.pause:
        return "pause"
    if state.elasticity.resize or (state.phase == "ready" and state.is_resizing):
        return "resize"
    if not state.incidents.current:
        return "train"
    return "replace_node" if state.phase == "placing" else "resume"
