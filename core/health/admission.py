"""Pairs new nodes for their health checks, and decides from the results which are admitted."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from regrow.core.common.units import count, format_seconds
from regrow.core.config.check_spec import BUILT_IN_PROBES, NCCL_PROBES, CheckSpec, format_rate
from regrow.core.config.spec import JobSpec
from regrow.core.health import grading
from regrow.core.job import events as ev
from regrow.core.job.state import JobState, Node

# A failed collective may be the peer's fault, so a node gets a second try with another.
CHECK_ATTEMPTS = 2
# A driver that has just been loaded or upgraded can see no GPU for a minute.
RETRY_SECONDS = 90.0
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
# Healthy pairs differ by a factor of two, with their placement and with the peer's load.
_SLOW_FACTOR = 4
_PAIR_PROBES = ("collective", "nccl")
# Any other probe fails more often from a permission, a firewall or a library than from hardware.
_HARDWARE_PROBES = ("compute", "memory", "dcgm")
# Until these have answered, nothing shows that the node could train.
_ESSENTIAL_PROBES = ("agent", "gpus", "compute", "memory", "disk", "collective", *NCCL_PROBES)


class NodePair(NamedTuple):
    """Two nodes that test a collective together. A lone node is its own peer."""

    node: str
    peer: str


def pairs_to_check(state: JobState) -> list[NodePair]:
    """Pair the new nodes. An odd one, or one that is tried again, gets a proven peer."""
    return _pairs_among(state, state.nodes_with("joined"), busy=())


def pairs_due(state: JobState, busy: Collection[str], now: float) -> list[NodePair]:
    """Return the pairs that can start now, leaving out the `busy` nodes."""
    due = [node for node in state.nodes_with("joined") if now >= _due_at(node)]
    return _pairs_among(state, due, busy)


def _due_at(node: Node) -> float:
    if not node.checks:
        return 0.0
    pause = _FIRST_PAUSE_SECONDS * 2.0 ** min(len(node.checks) - 1, 10)
    return node.checks[-1].time + min(pause, _LONGEST_PAUSE_SECONDS)


def _pairs_among(state: JobState, due: list[Node], busy: Collection[str]) -> list[NodePair]:
    """Put no node in two pairs, which would halve the bandwidth of both."""
    if state.elasticity.resize and state.phase in ("ready", "resuming") and not state.is_steady:
        return []  # those that have just given up their ranks can wait
    new = [node.id for node in due if not node.checks and node.id not in busy]
    pairs = [NodePair(*both) for both in zip(new[::2], new[1::2], strict=False)]
    taken = {*busy, *new[: 2 * len(pairs)]}
    for node in due:
        peers = [] if node.id in taken else _best_peers(state, node)
        if peer := next((one for one in peers if one not in taken), None):
            pairs.append(NodePair(node.id, peer))
            taken |= {node.id, peer}
    return pairs


def _best_peers(state: JobState, node: Node) -> list[str]:
    """List the peers to wait for. The same peer again would not show which of the two is bad."""
    proven = [one.id for one in state.free_nodes()] + state.live_members()[::-1]
    unproven = [one.id for one in state.nodes_with("joined") if one is not node and _responds(one)]
    tried = {check.peer for check in node.checks}
    untried = [[one for one in peers if one not in tried] for peers in (proven, unproven)]
    return next(filter(None, [*untried, proven, unproven]), [node.id])


def _responds(node: Node) -> bool:
    return not node.checks or bool(node.checks[-1].platform)


def tries_nccl(state: JobState, spec: JobSpec, pair: NodePair) -> bool:
    """Whether the pair tests NCCL. A node that trains may have no GPU memory to spare."""
    trains = not set(pair).isdisjoint(state.live_members())
    return spec.own_machines and pair.node != pair.peer and not trains


def judge_checks(state: JobState, spec: JobSpec) -> ev.Event | None:
    """Admit or reject one checked node. A node that gets no verdict is checked again."""
    for node in state.nodes_with("joined"):
        if node.checks and (verdict := _judge(state, spec, node)):
            return verdict
    return None


def _judge(state: JobState, spec: JobSpec, node: Node) -> ev.Event | None:
    checks = [graded(state, spec, check) for check in node.checks]
    last = checks[-1]
    if failed := last.probes_with("failed"):
        if not any(_counts(state, probe, checks) for probe in failed):
            return None
        return _rejected(node, f"failed its check ({_listed(failed)})")
    if unanswered := _unanswered(last):
        seconds = last.time - next(check.time for check in checks if _unanswered(check))
        if seconds < RETRY_SECONDS:
            return None
        if node.admitted is None:
            tries = f"{count(len(checks), 'check')} over {format_seconds(seconds)}"
            return _rejected(node, f"gave no clear answer in {tries} ({_listed(unanswered)})")
    return _admit(state, node, last)


def _counts(state: JobState, failure: ev.Probe, checks: list[ev.NodeChecked]) -> bool:
    if not must_repeat(failure):
        return True
    times = sum(one.name == failure.name for check in checks for one in check.probes_with("failed"))
    last = checks[-1]
    peer = state.nodes.get(last.peer)
    shares_blame = peer is not None and peer.id != last.node and peer.status != "admitted"
    return times >= CHECK_ATTEMPTS + (failure.name in _PAIR_PROBES and shares_blame)


def must_repeat(failure: ev.Probe) -> bool:
    """Whether a probe must fail again before the failure counts against the node."""
    return failure.name in ("collective", *NCCL_PROBES) or failure.name not in BUILT_IN_PROBES


def _unanswered(check: ev.NodeChecked) -> list[ev.Probe]:
    return [probe for probe in check.probes_with("doubtful") if probe.name in _ESSENTIAL_PROBES]


def _admit(state: JobState, node: Node, check: ev.NodeChecked) -> ev.Event:
    found = [", ".join(probe.detail for probe in check.probes_with("passed"))]
    if doubts := check.probes_with("doubtful"):
        why = "it has passed before" if _unanswered(check) else "that does not count against it"
        found.append(f"doubtful ({_listed(doubts)}), but {why}")
    gpus, platform = node.platform_check.gpus, node.platform_check.platform
    if gpus != (usual := _usual_gpus(state, gpus)):
        return _rejected(node, f"has {count(gpus, 'GPU')} where the others have {usual}")
    if state.membership.platform not in ("", platform):
        differs = f"runs {platform} where the job has run {state.membership.platform}"
        if state.nodes_with("admitted"):  # replicas that round differently would drift apart
            return _rejected(node, differs)
        found.append(f"it {differs}, so results may differ in their last bits")
    return ev.NodeAdmitted(node=node.id, reason="; ".join(filter(None, found)))


def _rejected(node: Node, reason: str) -> ev.NodeLost:
    return ev.NodeLost(node=node.id, how="failed_check", reason=reason)


def _listed(probes: Iterable[ev.Probe]) -> str:
    return "; ".join(f"{probe.name}: {probe.detail}" for probe in probes)


def _usual_gpus(state: JobState, otherwise: int) -> int:
    """Among a job's first nodes the majority decides, so that one that lacks a GPU does not."""
    if state.nodes_with("admitted"):
        return state.membership.gpus_per_node
    seen = Counter(node.checks[-1].gpus for node in state.nodes_with("joined") if node.checks)
    return max(seen.keys() - {0}, key=lambda gpus: (seen[gpus], gpus), default=otherwise)


def graded(state: JobState, spec: JobSpec, check: ev.NodeChecked) -> ev.NodeChecked:
    """Regrade a check against the job's settings and the results of its other nodes."""
    remote = spec.own_machines
    probes = with_floor(check.probes, spec.health.checks, over_nccl=remote and check.gpus > 0)
    if remote and check.node != check.peer:  # local nodes would only measure who got the CPU
        probes = [_against_others(state, check, probe) for probe in probes]
    usual = _usual_gpus(state, state.membership.gpus_per_node)
    if usual and not check.gpus and not any(one.name == "gpus" for one in _unanswered(check)):
        none = grading.doubtful("gpus", f"sees no GPU, where the job's nodes have {usual}")
        probes = [none, *(probe for probe in probes if probe.name != "gpus")]
    return check.model_copy(update={"probes": probes})


def with_floor(probes: list[ev.Probe], spec: CheckSpec, *, over_nccl: bool) -> list[ev.Probe]:
    """Apply `min_bandwidth` to the probe of the backend that the job trains over."""
    name, least = "nccl" if over_nccl else "collective", spec.min_bandwidth or 0.0
    why = "health.checks.min_bandwidth"
    return [grading.against(one, least, why) if one.name == name else one for one in probes]


def _against_others(state: JobState, check: ev.NodeChecked, probe: ev.Probe) -> ev.Probe:
    if probe.bandwidth is None:
        return probe
    latest = [
        node.checks[-1] if node.checks else node.admitted
        for node in state.nodes_with("joined", "admitted")
    ]
    rates = [
        one.bandwidth
        for other in filter(None, latest)
        if other.node != other.peer and check.node not in (other.node, other.peer)
        for one in other.probes
        if one.name == probe.name and one.bandwidth
    ]
    if not rates:
        return probe
    median = statistics.median(rates)
    why = f"1/{_SLOW_FACTOR} of the others' median of {format_rate(median)}"
    return grading.against(probe, median / _SLOW_FACTOR, why)


def plugin_warning(state: JobState, check: ev.NodeChecked) -> ev.Notice | None:
    """Warn of an old aws-ofi-nccl only once, as a job's nodes have the same software."""

    def doubt(one: ev.NodeChecked | None) -> str | None:
        probes = one.probes if one else []
        return next((probe.detail for probe in probes if probe.name == "aws-ofi-nccl"), None)

    known = (one for node in state.nodes.values() for one in (*node.checks, node.admitted))
    if not (found := doubt(check)) or found in map(doubt, known):
        return None
    return ev.Notice(reason=f"aws-ofi-nccl on {check.node}: {found}")


def repair_after(check: ev.NodeChecked) -> ev.Repair:
    """Choose what the provider does with a machine that has failed its check."""
    failed = {probe.name for probe in check.probes_with("failed")}
    return "replace" if failed.intersection(_HARDWARE_PROBES) else "release"
