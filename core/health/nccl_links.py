"""Finds the faulty node after NCCL has hung or failed on every rank, from probes between nodes.

The nodes form a ring. Each all-reduces with both neighbours, and among its own GPUs.
"""

from collections.abc import Mapping, Sequence

from regrow.core.health.blame import MAX_EVICTED
from regrow.core.job import events as ev
from regrow.core.job.state import JobState

# The name of the probe among a node's own GPUs. Any other is named after the peer.
OWN_GPUS = "its own GPUs"
# For NCCL to start and all-reduce, once every process of a probe has its GPU.
PROBE_SECONDS = 12.0
_SMALLEST_RING = 3
_WINDOW_SECONDS = 3600.0

Results = Mapping[str, Mapping[str, ev.Probe]]  # by node, and by the probe's name


def ring_of(state: JobState) -> list[str]:
    """List the nodes to probe. Two cannot tell which of them is cut off, so a spare joins them."""
    members = list(state.members)
    return members + [node.id for node in state.free_nodes()[: len(members) == 2]]


def neighbours(ring: Sequence[str]) -> dict[str, list[str]]:
    """Map each node to its neighbours in the ring."""
    return {
        node: sorted({ring[at - 1], ring[(at + 1) % len(ring)]} - {node})
        for at, node in enumerate(ring)
    }


def awaits_tiebreaker(state: JobState) -> bool:
    """Whether the third node that was requested, to break a tie, is on its way."""
    coming = any(not node.delay for node in state.nodes_with("requested", "joined"))
    return (
        state.generation.needs_tiebreaker
        and coming
        and not (state.free_nodes() or state.membership.join_failures)
    )


def judge(state: JobState, results: Results, earlier: Results | None) -> list[ev.Event]:
    """Blame nodes from the results of the whole ring, in order.

    With no event, the probes repeat.
    """
    links = {
        node: {peer: _link(results, node, peer) for peer in of_node}
        for node, of_node in neighbours(list(results)).items()
    }
    proven = {node for node, of_node in links.items() if "passed" in of_node.values()}
    failing = [
        (node, peer)
        for node in state.members
        for peer, result in links[node].items()
        if result == "failed" and peer in proven
    ]
    culprits = _failing_inside(state, results)
    culprits = culprits or list(dict.fromkeys(node for node, _ in failing if node not in proven))
    if not culprits and (paths := [path for path in failing if path[1] in state.members]):
        if earlier is None:  # among hundreds of pairs, one may merely have been slow to start
            return []
        # Either end of a broken path would do.
        culprits = [path[0] for path in paths if _link(earlier, *path) == "failed"][-1:]
    if culprits and _evicted_count(state) >= MAX_EVICTED:
        return [_probed(state, f"{MAX_EVICTED} nodes have just been given up for the same")]
    if culprits:
        return [_lost(node, results[node]) for node in culprits]
    seen = {result for of_node in links.values() for result in of_node.values()}
    if "failed" in seen and len(results) < _SMALLEST_RING:
        if not state.generation.needs_tiebreaker:
            why = "NCCL fails between the two nodes, and one more is asked for to tell whose fault"
            return [ev.WitnessWanted(reason=f"{why} it is")]
        if awaits_tiebreaker(state) or state.free_nodes():
            return []
    probes = [probe for of_node in results.values() for probe in of_node.values()]
    if problem := next((one for one in probes if one.result != "passed"), None):
        return [_probed(state, f"the probes point to no one node ({problem.detail})")]
    return [_probed(state, "every probe passed" if probes else "there was nothing to probe")]


def _link(results: Results, node: str, peer: str) -> ev.ProbeResult:
    """Combine both ends' results.

    One that could not try, say for lack of memory, fails the other.
    """
    ends = [results.get(a, {}).get(b) for a, b in ((node, peer), (peer, node))]
    seen = {end.result if end else "doubtful" for end in ends}
    return "doubtful" if "doubtful" in seen else "failed" if "failed" in seen else "passed"


def _failing_inside(state: JobState, results: Results) -> list[str]:
    own = {node: found[OWN_GPUS].result for node, found in results.items() if OWN_GPUS in found}
    conclusive = "passed" in own.values() or len(results) == 1
    return [node for node in state.members if conclusive and own.get(node) == "failed"]


def _evicted_count(state: JobState) -> int:
    """Count evictions since the last new step or, where none is reported, lately."""
    if state.adapter.reports_steps:
        return sum(one.cause == "partition" for one in state.health.evicted)
    since = (state.generation.ended or 0) - _WINDOW_SECONDS
    return sum(
        cause == "partition" and time > since for time, cause in state.health.eviction_history
    )


def _lost(node: str, found: Mapping[str, ev.Probe]) -> ev.NodeLost:
    failed = [probe for probe in found.values() if probe.result == "failed"]
    whom = " and ".join(probe.name for probe in failed) or "a neighbour"
    detail = f" ({failed[0].detail})" if failed else ""
    return ev.NodeLost(
        node=node,
        how="isolated",
        cause="partition",
        repair="reboot",
        reason=f"could not all-reduce over NCCL with {whom}{detail}",
    )


def _probed(state: JobState, outcome: str) -> ev.LinksProbed:
    reason = f"NCCL was probed on every node, and none is blamed: {outcome}"
    return ev.LinksProbed(generation=state.generation.number, reason=reason)
