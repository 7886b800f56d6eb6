"""A job's state in the words of `regrow status`."""

from typing import Literal

from regrow.core.state import JobState, Node

State = Literal["starting", "training", "recovering", "waiting", "stopped", "succeeded", "failed"]
Role = Literal["active", "spare", "starting", "out"]


def state_of(job: JobState, *, controlled: bool) -> State:
    """`controlled` says whether a controller holds the job's lock."""
    if job.ended:
        return "failed" if job.ended.outcome == "refused" else job.ended.outcome
    if not controlled:
        return "failed"
    if job.phase == "training":
        return "training"
    if job.waiting and job.members:
        return "waiting"
    return "recovering" if job.incident else "starting"


def role_of(job: JobState, node: Node) -> Role:
    if job.ended or node.status in ("lost", "released"):
        return "out"
    if node.status != "admitted":
        return "starting"
    if node.id in job.members:
        return "active"
    # Where no worker can be loaded ahead, the agent's preloaded parent is as warm as it gets.
    nothing_to_load = job.flowing_since is not None and not (job.resilient and job.can_warm)
    return "spare" if node.warmth == "loaded" or nothing_to_load else "starting"
