"""When a node under a preemption notice must leave, and how long a script then has to save."""

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState, Node

# So a Spot interruption, with its two minutes, is acted on at once however short the grace is.
_SHORTEST_LEAD_SECONDS = 120.0
MARGIN_SECONDS = 60.0


def stop_seconds(state: JobState, spec: JobSpec) -> float:
    """How long the workers get to stop. It is less for an own loop, which may ignore SIGTERM."""
    if spec.recovery.stop_timeout:
        return spec.recovery.stop_timeout
    if state.adapter.keeps_state:
        return max(600.0, spec.elastic.grace if spec.elastic else 0.0)
    return spec.elastic.grace if spec.elastic else 30.0


def grace_seconds(state: JobState, spec: JobSpec) -> float:
    """How long the workers get to leave a node that is being taken away."""
    return spec.elastic.grace if spec.elastic else stop_seconds(state, spec)


def lead_seconds(grace: float) -> float:
    """How long before its deadline a node leaves the job."""
    return max(grace, _SHORTEST_LEAD_SECONDS) + MARGIN_SECONDS


def must_go(state: JobState, spec: JobSpec, node: Node, now: float) -> bool:
    """Whether a warned node must leave now. Until then it waits for its replacement to be ready."""
    if not node.warning or node.warning.deadline is None:
        return False
    lead = lead_seconds(grace_seconds(state, spec))
    return node.warning.signalled or now >= node.warning.deadline - lead


def explains_exit(state: JobState, finished: ev.WorkerFinished) -> bool:
    """Whether a preemption explains a clean exit.

    A script that saves on SIGTERM exits with code 0, and so do its ranks on other nodes.
    """
    if state.adapter.keeps_state or state.closing or finished.guarded or state.is_finishing:
        return False
    if state.phase != "training" and not (state.pausing or state.generation.restored):
        return False  # no resize would follow
    return any(warning.signalled for one in state.members if (warning := state.nodes[one].warning))


def as_kill(state: JobState, finished: ev.WorkerFinished) -> ev.WorkerFailed | None:
    """Return the failure behind a clean exit after SIGTERM, if it is one.

    Lightning answers SIGTERM with exit code 0, however much training is left.
    """
    if not finished.terminated or finished.guarded or state.adapter.keeps_state or state.closing:
        return None
    return ev.WorkerFailed(
        generation=finished.generation,
        node=state.node_of(finished.rank),
        rank=finished.rank,
        how="signal",
        error="exited with code 0 after SIGTERM",
    )
