"""What a controller decides as it takes over a run.

Each decision is journaled before it is carried out, so the last ones may not have been.
"""

from regrow.core.common.units import count
from regrow.core.health import hangs
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg

SUPERSEDED = "another controller has taken the job over, and its nodes go on under that one"


def taking_over(state: JobState, leader_term: int, now: float) -> ev.TakenOver:
    """Return the event that opens a new term.

    The leader record may be ahead of a journal whose machine has crashed.
    """
    reason = f"the last controller is gone, and has left {count(len(awaited_nodes(state)), 'node')}"
    return ev.TakenOver(time=now, term=max(state.term, leader_term) + 1, reason=reason)


def awaited_nodes(state: JobState) -> list[str]:
    """The nodes that were connected, and keep their role if they reconnect."""
    return [node.id for node in state.nodes_with("joined", "admitted")]


def banned_incarnations(state: JobState) -> set[str]:
    """The incarnations of agents that may still run, and must not rejoin as their nodes."""
    return {
        node.incarnation
        for node in state.nodes.values()
        if node.status in ("retired", "released")
        or (node.status == "requested" and node.rebooted is not None)
        or (node.loss and node.loss.how in ("faulty", "isolated"))
    } - {""}


def last_report(state: JobState, hello: msg.Hello) -> int | None:
    """The number of an awaited node's last report in the journal. None for a new agent."""
    same = state.nodes[hello.node].incarnation == hello.incarnation
    return state.membership.last_report.get(hello.node, 0) if same else None


def joining(hello: msg.Hello) -> ev.NodeJoined:
    """Return the event for an agent that joins anew."""
    origin = (hello.node, hello.reports)
    return ev.NodeJoined(
        node=hello.node, host=hello.host, pid=hello.pid, life=hello.incarnation, origin=origin
    )


def gone(state: JobState, node: str) -> ev.NodeLost | None:
    """Return the loss of an awaited node that the provider no longer has."""
    if state.nodes[node].status not in ("joined", "admitted"):
        return None
    return ev.NodeLost(node=node, how="gone", reason="went while the job had no controller")


def commands_to_repeat(state: JobState) -> list[tuple[str, msg.Command]]:
    """The commands that may have been lost and that no stage sends again. Each is idempotent."""
    generation, commands = state.generation, list[tuple[str, msg.Command]]()
    if state.incidents.current and not state.running:
        ended = msg.Interrupt(generation=generation.number, kill=hangs.to_kill(state))
        commands += [(node, ended) for node in state.live_members() + state.live_donors()]
    if state.running and generation.dismissed:
        commands += [(node, msg.Dismiss()) for node in state.live_members()]
    warm = msg.Warm(nodes=len(state.members), procs_per_node=generation.procs_per_node)
    return commands + [(node.id, warm) for node in state.free_nodes() if node.warmth == "warming"]


def may_have_pending_save(state: JobState) -> bool:
    """Whether the last controller decided on a save that it may not have carried out."""
    return state.phase == "placing" and state.generation.saved
