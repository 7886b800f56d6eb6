"""The elastic policy: which size a job aims for, and when it resizes by plan.

Sizes are in nodes.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise, takewhile

from regrow.core.common.units import count, format_seconds
from regrow.core.config.elastic_spec import ElasticSpec, SizeOverrides
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job import fault_signs, grace_periods
from regrow.core.job.state import JobState, Node

# Nodes that are ready wait this much longer, at most, for others that are still on their way.
GATHER_SECONDS = 60.0
_FIRST_BACKOFF_SECONDS = 1.0
# How often machines that cost money may fail to join in a row.
PAID_JOIN_ATTEMPTS = 6
GROWTH_SUSPENSION_SECONDS = 3600.0


def sizes(spec: JobSpec) -> Sequence[int]:
    """The sizes that the job file allows, in ascending order."""
    return spec.elastic.allowed if spec.elastic else [spec.nodes]


def usable_sizes(state: JobState, spec: JobSpec) -> Sequence[int]:
    """Those of `sizes` over which a protected script can divide its batch."""
    limit = state.elasticity.known_limit
    if not (limit and limit.divides):
        return sizes(spec)
    candidates = takewhile(lambda size: size <= limit.divides, sizes(spec))
    return [size for size in candidates if not limit.divides % size] or sizes(spec)


def limited_to(state: JobState, spec: JobSpec) -> list[int]:
    """The only sizes that the script can take, or none if it sets no limit."""
    if pinned := pinned_size(state, spec):
        return [pinned]
    return list(usable_sizes(state, spec)) if state.elasticity.known_limit else []


def why_unusable(state: JobState, spec: JobSpec, size: int) -> str | None:
    """Explain why the script cannot take a size that the job file allows, if it cannot."""
    if pinned := pinned_size(state, spec):
        return None if size == pinned else why_pinned(state, spec)
    usable, limit = usable_sizes(state, spec), state.elasticity.known_limit
    if not limit or size in usable:
        return None
    return (
        f"the script keeps its batch only on a number of nodes that divides {limit.divides}, so "
        f"its sizes are {', '.join(map(str, usable))}. More gradient accumulation would allow more"
    )


def fit(state: JobState, spec: JobSpec, nodes: int) -> int:
    """The largest usable size that so many nodes can fill, or 0."""
    index = bisect_right(allowed := usable_sizes(state, spec), nodes)
    return allowed[index - 1] if index else 0


def overrides(spec: JobSpec, size: int) -> SizeOverrides:
    """The settings that `elastic.scale_config` gives for a size."""
    return spec.elastic.scale_config.get(size, SizeOverrides()) if spec.elastic else SizeOverrides()


def micro_batches(state: JobState, spec: JobSpec, size: int) -> float:
    """The micro-batches in a step. For an unprotected script, any number is possible."""
    if state.elasticity.batch is None:
        return math.inf
    global_batch, micro = state.elasticity.batch
    return math.ceil(global_batch / (overrides(spec, size).micro_batch or micro))


def useful_size(state: JobState, spec: JobSpec, nodes: int) -> int:
    """As `fit`, but no larger than it takes to have a rank for each micro-batch."""
    size = fit(state, spec, nodes)
    while (below := fit(state, spec, size - 1)) and (
        below * state.generation.procs_per_node
        >= micro_batches(state, spec, size) * state.layout.ranks_per_batch
    ):
        size = below
    return size


def pinned_size(state: JobState, spec: JobSpec) -> int:
    """The only size at which the script keeps its global batch, or 0 if any will do."""
    size = state.elasticity.pinned_size if state.members else state.elasticity.previous_pinned_size
    if limit := state.elasticity.known_limit:
        size = limit.nodes
    return size if size and size in sizes(spec) and not state.adapter.owns_data_order else 0


def why_pinned(state: JobState, spec: JobSpec) -> str | None:
    """Explain a pinned size to the user, if there is one."""
    if not (size := pinned_size(state, spec)):
        return None
    why = (
        f"the job keeps its size of {count(size, 'node')}, as any other would change the script's "
        "batch"
    )
    if state.elasticity.known_limit:
        return why
    return (
        f"{why}. To resize it, use @regrow.resilient, or divide a fixed global batch by WORLD_SIZE"
    )


def min_size(state: JobState, spec: JobSpec) -> int:
    """The smallest size at which the job may train now."""
    usable = usable_sizes(state, spec)
    smallest = next((size for size in usable if size > 1 or not state.is_tied), usable[0])
    return pinned_size(state, spec) or smallest


def max_size(state: JobState, spec: JobSpec) -> int:
    """The largest size that the job may take.

    Until its first step, it is not known how many nodes the script can use.
    """
    largest = fit(state, spec, _wanted_size(state, spec)) or usable_sizes(state, spec)[0]
    return pinned_size(state, spec) or largest


def _wanted_size(state: JobState, spec: JobSpec) -> int:
    default = sizes(spec)[-1] if state.elasticity.size else spec.nodes
    return state.elasticity.requested_size or default


def target_size(state: JobState, spec: JobSpec) -> int:
    """The size that the job aims for."""
    largest = max_size(state, spec)
    if not state.elasticity.size:
        return largest
    return max(
        useful_size(state, spec, largest), min(largest, len(state.members)), min_size(state, spec)
    )


def next_size(state: JobState, spec: JobSpec) -> int:
    """The size at which the next generation should start."""
    resize, goal = state.elasticity.resize, target_size(state, spec)
    size = resize.plan.nodes if resize else len(state.members)
    return max(min(size or goal, goal), min_size(state, spec))


def is_growth_suspended(state: JobState, spec: JobSpec, now: float) -> bool:
    """Whether so many paid machines have failed to join that no more are bought to grow the job."""
    failures = state.membership.join_failures
    many = spec.remote is not None and len(failures) >= PAID_JOIN_ATTEMPTS
    return many and now < failures[-1].time + GROWTH_SUSPENSION_SECONDS


def next_change(state: JobState, spec: JobSpec, now: float) -> ev.Event | None:
    """Return the resize that a running generation should make now, or why it does not grow."""
    generation, size = state.generation, len(state.members)
    if state.closing or state.pausing or state.is_finishing:
        return None
    goal = min(size, target_size(state, spec))
    warned = [state.nodes[node] for node in state.members if state.nodes[node].warning]
    departing = [node for node in warned if grace_periods.must_go(state, spec, node, now)]
    if departing and (state.phase == "training" or generation.restored):
        return ev.ResizePlanned(nodes=goal, reason=_warnings(departing))
    if state.phase != "training" or state.incidents.current or state.elasticity.resize:
        return None
    if goal < size:
        return ev.ResizePlanned(nodes=goal, asked=True, reason=_scale_reason(state))
    ready = [node for node in state.usable_nodes() if state.is_warm(node)]
    if warned and ready:
        return ev.ResizePlanned(nodes=size, reason=_warnings(warned[: len(ready)]))
    if ready and state.health.straggler and state.health.straggler.node in state.members:
        return ev.ResizePlanned(nodes=size, reason=f"{state.health.straggler.node} is slow")
    return _grow(state, spec, spec.elastic, ready, now) if spec.elastic else None


def _warnings(nodes: list[Node]) -> str:
    assert nodes[0].warning
    more = f", and {count(len(nodes) - 1, 'other node')} must go too" if nodes[1:] else ""
    return f"{nodes[0].id} {nodes[0].warning.reason}{more}"


def _scale_reason(state: JobState) -> str:
    return f"`regrow scale` asked for {count(state.elasticity.requested_size or 0, 'node')}"


def _grow(
    state: JobState, spec: JobSpec, policy: ElasticSpec, ready: list[Node], now: float
) -> ev.Event | None:
    size, goal = len(state.members), target_size(state, spec)
    if goal == size:
        return _hold_growth(state, why_no_more(state, spec))
    if is_growth_suspended(state, spec, now) and not ready:
        failures = state.membership.join_failures
        last = fault_signs.describe(failures[-1])
        pause = f"so no more are bought for {format_seconds(GROWTH_SUSPENSION_SECONDS)}"
        return _hold_growth(state, f"{len(failures)} nodes could not join, {pause}: {last}")
    reachable = useful_size(state, spec, min(goal, size + len(ready)))
    if reachable <= size or now < _grow_at(state, spec, policy, ready):
        return None
    if state.elasticity.urgent:
        return ev.ResizePlanned(nodes=reachable, asked=True, reason=_scale_reason(state))
    undone = failed_growths(state.elasticity.resizes, policy)
    cooldown = cooldown_seconds(policy, undone)
    if now < state.elasticity.size_since + cooldown:
        reason = (
            f"{count(undone, 'growth')} in a row did not last, so the job stays at "
            f"{count(size, 'node')} for {format_seconds(cooldown)}"
        )
        return _hold_growth(state, reason if undone else None)
    there = f"{count(reachable - size, 'more node')} became ready"
    return ev.ResizePlanned(nodes=reachable, reason=there)


def why_no_more(state: JobState, spec: JobSpec) -> str | None:
    """Explain why the job takes fewer nodes than it may, if it does."""
    size, largest = target_size(state, spec), max_size(state, spec)
    if size >= largest:
        wanted = _wanted_size(state, spec)
        why = None if pinned_size(state, spec) else why_unusable(state, spec, wanted)
        return why and f"the job takes {size} of the {wanted} nodes that it may have: {why}"
    batches = int(micro_batches(state, spec, largest))
    return (
        f"the job takes {size} of the {largest} nodes that it may have: a step has only {batches} "
        f"micro-batch{'es' * (batches != 1)} to share out. A smaller micro_batch would make more"
    )


def _hold_growth(state: JobState, reason: str | None) -> ev.GrowthHeld | None:
    is_new = reason != state.elasticity.hold_reason
    return ev.GrowthHeld(reason=reason) if reason and is_new else None


def _grow_at(state: JobState, spec: JobSpec, policy: ElasticSpec, ready: list[Node]) -> float:
    """When the ready nodes have proved stable, and no other is worth waiting for."""
    short = target_size(state, spec) - len(state.members)
    refused = sum(node.delay is not None for node in state.nodes_with("requested"))
    stable = 0.0 if state.elasticity.urgent else policy.scale_up_after
    arrivals = sorted(node.since for node in ready)
    # Spares came long before. The job grows on them alone only if no other node is on its way.
    kept = 0 if state.elasticity.urgent else spec.spares
    expected = short + spec.spares - refused
    if len(arrivals) >= short + kept:
        return arrivals[short + kept - 1] + stable
    quiet = arrivals[-1] + stable if len(arrivals) >= expected else math.inf
    newcomers = arrivals[spec.spares :]
    return min(quiet, newcomers[0] + 2 * stable + GATHER_SECONDS) if newcomers else quiet


def failed_growths(resizes: Sequence[ev.Resized], policy: ElasticSpec) -> int:
    """How many growths in a row were undone by a lost node within `max_backoff`."""
    undone = 0
    for earlier, later in pairwise(one for one in resizes if one.nodes != one.before):
        grew, lasted = earlier.nodes > earlier.before, later.time - earlier.time
        if later.asked or (grew and lasted >= policy.max_backoff):
            undone = 0
        elif grew and later.nodes < later.before:
            undone += 1
    return undone


def cooldown_seconds(policy: ElasticSpec, undone: int) -> float:
    """How long a job keeps its size before it grows."""
    stable = policy.stable_for or 0.0
    backoff = max(stable, _FIRST_BACKOFF_SECONDS) * 2.0**undone if undone else 0.0
    return max(stable, min(backoff, policy.max_backoff))
