"""The tasks that acquire nodes, check them and release them."""

from regrow.core.job import events as ev
from regrow.core.job import fault_signs
from regrow.core.recovery import node_pool
from regrow.infra.controller import nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.providers.base import LaunchRefused
from regrow.tasks.stage import Fault, log, stage, title

_LINGER_SECONDS = 1.0


def provision(job: Controller) -> Fault | None:
    """Start the nodes that the job lacks, and wait until their agents have connected.

    Nodes that the provider will not start, even after the task's retries, count as lost, so that
    the job backs off or ends.
    """
    try:
        fault, refused = _provision(job), False
    except Exception as error:  # noqa: BLE001 - it becomes the reason for the loss
        fault, refused = Fault(str(error)), isinstance(error, LaunchRefused)
    if fault and not job.state.closing:
        if refused and not (job.state.members or job.state.nodes_with("admitted")):
            job.record(ev.JobEnded(outcome="refused", reason=f"provider: a node {fault.reason}"))
        for node in job.state.nodes_with("requested"):
            if not node.machine:
                nodes.give_up(job, node.id, fault.reason)
    return fault


@stage
def _provision(job: Controller) -> Fault | None:
    wanted = nodes.wanted(job)
    title(", ".join(wanted))
    nodes.acquire(job)
    return _losses(job, wanted)


@stage
def health_check(job: Controller) -> Fault | None:
    """Run the probes on each node that has joined, some of them with a peer."""
    new = [node.id for node in job.state.nodes_with("joined")]
    title(", ".join(new))
    new = list(dict.fromkeys([*new, *nodes.check(job)]))
    title(", ".join(new))
    passed = {node.id for node in job.state.nodes_with("admitted")}
    if admitted := [node for node in new if node in passed]:
        log(f"{', '.join(admitted)} passed, running {job.state.membership.platform}")
    return _losses(job, new)


@stage
def release(job: Controller) -> None:
    """Return the lost nodes to the provider, or all nodes once the job has ended."""
    if job.state.ended:
        title("every node")
        job.close()
    else:
        released: list[str] = []
        while due := node_pool.to_release(job.state):
            title(", ".join(released := released + due))
            nodes.release(job)
            # A rack's nodes are lost one by one, and should share one task.
            job.wait_for(
                lambda state: state.closing or node_pool.to_release(state), _LINGER_SECONDS
            )
            if job.state.closing:
                return


def _losses(job: Controller, among: list[str]) -> Fault | None:
    lost = [node.loss for node in job.state.nodes.values() if node.loss and node.id in among]
    if not lost:
        return None
    reason = "; ".join(map(fault_signs.describe, lost))
    title(reason)
    return Fault(reason)
