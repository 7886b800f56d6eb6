"""Finds a node that the network has cut off. When all ranks wait, nodes try to reach each other."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from regrow.core.common.units import format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.vitals import RankVitals

_ALL_PAIRS_UP_TO = 9
_NAMED = 4


def probe_seconds(spec: JobSpec) -> float:
    """Return how long nodes try to reach each other.

    The ranks first wait as long, so a node that is cut off gets as much time as a silent one.
    """
    return spec.recovery.heartbeat_timeout / 2


def is_stuck(
    state: JobState, spec: JobSpec, ranks: Sequence[RankVitals], step_seconds: float
) -> bool:
    """Whether the ranks have waited long enough to suspect a partition."""
    if len(state.members) < 2 or state.closing:
        return False
    if state.phase == "detecting":  # for more than a moment only if all signs are victims'
        return True
    timeout = max(probe_seconds(spec), 2 * step_seconds)
    stuck = ranks and all(one.waiting and one.stalled > timeout for one in ranks)
    return bool(state.running and stuck)


def peers_to_probe(nodes: Sequence[str]) -> dict[str, list[str]]:
    """Choose each node's peers: all, or in a large job a few that keep healthy nodes connected."""
    size = len(nodes)
    doubling = [2**power for power in range((size - 1).bit_length())]
    offsets = range(1, size) if size <= _ALL_PAIRS_UP_TO else doubling
    return {node: [nodes[(at + by) % size] for by in offsets] for at, node in enumerate(nodes)}


def judge(
    state: JobState,
    spec: JobSpec,
    attempted: Mapping[str, Collection[str]],
    reached: Mapping[str, Collection[str]],
) -> list[ev.Event]:
    """Return the nodes that are cut off. `reached` has only the nodes that have replied."""
    if not set(state.members) <= reached.keys() & set(state.live_members()):
        return []
    tried = {frozenset((a, b)) for a in reached for b in attempted[a] if b in reached}
    working = {frozenset((a, b)) for a in reached for b in reached[a] if b in reached}
    broken = [pair for pair in tried - working if pair <= set(state.members)]
    if not broken:
        return []
    largest, *others = sorted(_groups(reached, working), key=len, reverse=True)
    if others and len(others[0]) == len(largest):
        reason = (
            "the nodes cannot reach each other, and one more is asked for to tell whose fault it is"
        )
        return [] if state.generation.needs_tiebreaker else [ev.WitnessWanted(reason=reason)]
    # With all connected by way of others, either end of a broken path would do.
    ends = Counter(node for pair in broken for node in pair)
    out = [node for node in state.members if node not in largest]
    out = out or [max(reversed(state.members), key=lambda node: ends[node])]
    return [_isolated(spec, node, [pair for pair in broken if node in pair]) for node in out]


def _groups(nodes: Collection[str], links: Collection[frozenset[str]]) -> list[set[str]]:
    group = {node: {node} for node in nodes}
    for a, b in links:
        if group[a] is not group[b]:
            small, large = sorted([group[a], group[b]], key=len)
            large |= small
            group.update(dict.fromkeys(small, large))
    return list({id(one): one for one in group.values()}.values())


def _isolated(spec: JobSpec, node: str, broken: list[frozenset[str]]) -> ev.NodeLost:
    peers = sorted({one for pair in broken for one in pair} - {node})
    whom = ", ".join(peers[:_NAMED]) + " and others" * (len(peers) > _NAMED) or "most nodes"
    seconds = probe_seconds(spec)
    return ev.NodeLost(
        node=node,
        how="isolated",
        cause="partition",
        repair="reboot",
        silent_seconds=2 * seconds,
        reason=f"reaches the controller, but could not reach {whom} in {format_seconds(seconds)}, "
        "while the ranks waited and other nodes reached each other",
    )
