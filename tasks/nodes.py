"""The stages that get nodes, check them and give them back."""

from typing import Any

from prefect.states import State

from regrow.core import fault_signs, pool
from regrow.infra import nodes
from regrow.infra.controller import Controller
from regrow.tasks.stage import log, red, stage, title

_LINGER_SECONDS = 1.0


@stage
def provision(job: Controller) -> State[Any] | None:
    """Start the nodes that the job is short of, and wait until their agents have dialled in."""
    wanted = nodes.wanted(job)
    title(", ".join(wanted))
    nodes.acquire(job)
    return _losses(job, wanted)


@stage
def health_check(job: Controller) -> State[Any] | None:
    """Put each node that has joined through its probes, some of them with a peer."""
    new = [node.id for node in job.state.having("joined")]
    title(", ".join(new))
    new = list(dict.fromkeys([*new, *nodes.check(job)]))
    title(", ".join(new))
    passed = {node.id for node in job.state.having("admitted")}
    if admitted := [node for node in new if node in passed]:
        log(f"{', '.join(admitted)} passed, running {job.state.membership.platform}")
    return _losses(job, new)


@stage
def release(job: Controller) -> None:
    """Give back the nodes that are lost, or all of them once the job has ended."""
    if job.state.ended:
        title("every node")
        job.close()
    else:
        released: list[str] = []
        while due := pool.to_release(job.state):
            title(", ".join(released := released + due))
            nodes.release(job)
            # A rack's nodes are lost one by one, and should share one task.
            job.wait_for(lambda state: state.closing or pool.to_release(state), _LINGER_SECONDS)
            if job.state.closing:
                return


def _losses(job: Controller, among: list[str]) -> State[Any] | None:
    lost = [node.loss for node in job.state.nodes.values() if node.loss and node.id in among]
    if not lost:
        return None
    reason = "; ".join(map(fault_signs.describe, lost))
    title(reason)
    return red(reason)
