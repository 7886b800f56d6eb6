"""A job's state and its nodes' roles, as `regrow status` shows them."""

from typing import Literal

from regrow.core.job.state import JobState, Node

State = Literal[
    "queued", "starting", "training", "recovering", "waiting", "stopped", "succeeded", "failed"
]
Role = Literal["active", "spare", "starting", "out"]


def state_of(job: JobState, *, controlled: bool) -> State:
    """Return the job's state. `controlled` says whether a controller holds the job's lock."""
    if job.ended:
        return "failed" if job.ended.outcome == "refused" else job.ended.outcome
    if not controlled:
        return "failed"
    if job.awaited_save:
        return "waiting"
    if job.phase == "training":
        return "training"
    if (job.waiting and job.members) or (not job.members and job.delay):
        return "waiting"
    return "recovering" if job.incidents.current or job.elasticity.resize else "starting"


def role_of(job: JobState, node: Node) -> Role:
    """Return what a node does for the job."""
    if job.ended or node.status in ("lost", "retired", "released"):
        return "out"
    if node.status != "admitted":
        return "starting"
    if node.id in job.members:
        return "active"
    return "spare" if job.is_warm(node) else "starting"
