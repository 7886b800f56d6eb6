"""Carries out the decisions about nodes: acquires, checks and releases them."""

import logging
import time
from functools import partial

from regrow.core.job import events as ev
from regrow.core.job import grace_periods
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import node_pool
from regrow.infra.controller.controller import Controller
from regrow.infra.controller.node_checks import NodeChecker

_FIRST_RETRY_SECONDS = 1.0
_RETRY_POLLS = 6  # the longest wait before a provider with no machine is asked again

_LOG = logging.getLogger(__name__)


def wanted(job: Controller) -> list[str]:
    """Return the nodes that `acquire` would work on now."""
    state = job.state
    new = [request.node for request in node_pool.requests(state, job.spec, time.time())]
    return [node.id for node in state.nodes_with("requested")] + new


def acquire(job: Controller) -> None:
    """Ask the provider for the missing nodes, and wait until each has connected or is lost.

    A node's name is journaled before the provider is given it, and the provider starts one node for
    a name, so a retry never launches a second.
    """

    def next_request(state: JobState) -> ev.Event | None:
        return next(iter(node_pool.requests(state, job.spec, time.time())), None)

    def has_changed(state: JobState) -> object:
        changed = next_request(state) or node_pool.to_withdraw(state, job.spec)
        return state.closing or not state.nodes_with("requested") or changed

    ask_at, pause = 0.0, min(_FIRST_RETRY_SECONDS, job.provider.poll_seconds)
    while not job.state.closing:
        while job.decide(next_request):
            ask_at = 0.0
        # Here, so that no launch of that node can be under way.
        while job.decide(lambda state: node_pool.to_withdraw(state, job.spec)):
            pass
        if not job.state.nodes_with("requested") or node_pool.can_start_without_the_rest(
            job.state, job.spec
        ):
            return
        if time.monotonic() >= ask_at:
            _launch(job)
            if job.state.delay:
                ask_at = time.monotonic() + pause
                pause = min(2 * pause, _RETRY_POLLS * job.provider.poll_seconds)
        _give_up_exited(job)
        job.wait_for(has_changed, job.provider.poll_seconds)


def _give_up_exited(job: Controller) -> None:
    if started := {node.id for node in job.state.nodes_with("requested") if not node.delay}:
        for node in sorted(started - job.provider.running()):
            give_up(job, node, f"exited before it joined: {job.provider.why_gone(node)}")


def _launch(job: Controller) -> None:
    unplaced = [node.id for node in job.state.nodes_with("requested") if not node.machine]
    _LOG.debug("asking the provider for %s", unplaced)
    for event in job.provider.acquire(unplaced, job.endpoint):
        if isinstance(event, ev.NodeLaunched) or job.state.nodes[event.node].delay != event.reason:
            job.record(event)


def give_up(job: Controller, node: str, reason: str) -> None:
    """Record a node as lost, unless it has joined by now."""
    lost = ev.NodeLost(node=node, how="never_joined", reason=reason)
    job.decide(lambda state: lost if state.nodes[node].status == "requested" else None)


def check(job: Controller) -> list[str]:
    """Check the nodes that have joined until each is admitted or lost, and return their names.

    A job that has yet to start does not wait long for nodes that it can start without.
    """
    # A pod that had to wait may start at any time, and so may a node of a shared cluster.
    if job.spec.provider.traits.joins_before_launch or job.spec.pooled:
        unplaced = [node.id for node in job.state.nodes_with("joined") if not node.machine]
        for event in job.provider.acquire(unplaced, job.endpoint):
            if isinstance(event, ev.NodeLaunched):
                job.record(event)
    (checker := NodeChecker(job)).run()
    return list(checker.seen)


def release(job: Controller) -> None:
    """Have the provider reboot, replace or take back the machine of each lost node."""
    lost = {
        node: node_pool.repair_for(job.spec, job.state.nodes[node])
        for node in node_pool.to_release(job.state)
    }
    _LOG.debug("asking the provider to repair or release %s", lost)
    incarnations = {node: job.state.nodes[node].incarnation for node in lost}
    _retire(job, [node for node in lost if job.state.nodes[node].status == "retired"])
    for node in [node for node, repair in lost.items() if repair == "reboot"]:
        job.agents.ban(node)
        if job.provider.reboot(node):
            job.decide(partial(node_pool.rebooted, node=node, incarnation=incarnations[node]))
            del lost[node]
    job.provider.replace([node for node, repair in lost.items() if repair != "release"])
    job.provider.release([node for node, repair in lost.items() if repair == "release"])
    for node in lost:
        job.decide(partial(node_pool.released, node=node))


def _retire(job: Controller, retired: list[str]) -> None:
    """Tell retired nodes to exit, and give them their grace period."""
    for node in retired:
        job.agents.ban(node)
    replies = [job.call(node, msg.Retire()) for node in retired]
    job.wait_for(
        lambda state: state.closing or all(reply.done() for reply in replies),
        grace_periods.grace_seconds(job.state, job.spec),
    )
