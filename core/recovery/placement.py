"""Decides between two generations which nodes get the ranks, or why the job waits."""

from collections.abc import Sequence

from regrow.core.common.units import count, format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.health import admission, numerics
from regrow.core.job import events as ev
from regrow.core.job import fault_signs, grace_periods
from regrow.core.job.state import JobState
from regrow.core.recovery import pausing, scaling

# A worker is restarted on its own node, unless its script takes longer than this to load.
SLOW_LOAD_SECONDS = 1.0
# How often each node of a new job may fail to join before the job gives up.
JOIN_ATTEMPTS = 2


def place(state: JobState, spec: JobSpec, now: float) -> ev.Event | None:
    """Return the next placement, or what must come first: a save, a retirement or a wait."""
    if not state.members:
        return _place_first(state, spec)
    live = [state.nodes[node] for node in state.live_members()]
    departing = [node for node in live if grace_periods.must_go(state, spec, node, now)]
    staying = [node.id for node in live if node not in departing and node.id != state.quarantined]
    candidates = _candidates(state, spec, staying)
    needed = scaling.next_size(state, spec)
    min_size = scaling.min_size(state, spec)
    size = (
        scaling.fit(state, spec, min(needed, len(candidates))) if len(candidates) >= min_size else 0
    )
    if save := _save_first(state, spec, candidates, size):
        return save
    for node in departing:
        assert node.warning
        if not state.is_needed_as_donor(node.id):
            return ev.NodeRetired(node=node.id, reason=node.warning.reason)
    if paused := pausing.why_waiting(state):
        return _wait(state, paused)
    if not size:
        short = min_size - len(candidates)
        ending = numerics.evict_without_retry(state) or _stop_paying(state, spec, short)
        return ending or _wait(state, _too_few(state, spec, short))
    if size < needed and (
        reason := _why_not_shrink(state, spec, needed - len(candidates), size, now)
    ):
        return _wait(state, reason)
    members = _swap_suspects(state, _assign_ranks(state.members, candidates[:size]))
    return ev.NodesPlaced(members=members, reason=_explain(state, members))


def _place_first(state: JobState, spec: JobSpec) -> ev.Event | None:
    order = {node: at for at, node in enumerate(state.nodes)}
    free = sorted((node.id for node in state.usable_nodes()), key=order.__getitem__)
    needed = scaling.next_size(state, spec)
    min_size = scaling.min_size(state, spec)
    size = scaling.fit(state, spec, min(needed, len(free))) if len(free) >= min_size else 0
    refused = sum(node.delay is not None for node in state.nodes_with("requested"))
    if size == needed or (
        size and (len(free) + refused >= needed or state.membership.join_failures)
    ):
        members = free[:size]
        return ev.NodesPlaced(members=members, reason=f"training on {', '.join(members)}")
    short = (needed if size else min_size) - len(free)
    return _give_up(state, spec) or _wait(state, _too_few(state, spec, short, below=not size))


def _candidates(state: JobState, spec: JobSpec, staying: list[str]) -> list[str]:
    """The nodes that could hold ranks, the best first."""
    holders = state.progress.holders
    staying = sorted(staying, key=lambda node: node not in holders)
    last_choice = [node for node in staying if state.nodes[node].warning]
    if scaling.next_size(state, spec) > 1 and holders.isdisjoint(set(staying) - set(last_choice)):
        del last_choice[:1]  # it stays to transfer the state, which would else go through storage
    last_choice += filter(None, [_slow_to_restart(state)])
    suspects = _suspects(state) if len(_suspects(state)) == 1 else []
    suspects += [state.health.straggler.node] if state.health.straggler else []
    last_choice += [node for node in suspects if node in staying]
    avoided = set(last_choice)
    healthy = [node for node in staying if node not in avoided]
    warm = [node.id for node in state.usable_nodes() if state.is_warm(node)]
    cold = [node.id for node in state.usable_nodes() if not state.is_warm(node)]
    warm.sort(key=suspects.__contains__)
    ready = list(dict.fromkeys([*healthy, *warm, *last_choice]))
    # A planned resize waits for no script to load, if the job can train without that node.
    return (
        ready if state.elasticity.resize and scaling.fit(state, spec, len(ready)) else ready + cold
    )


def _assign_ranks(before: Sequence[str], chosen: list[str]) -> list[str]:
    """Order the nodes so that few change rank: newcomers fill the gaps, and then the last do."""
    kept, had, has = before[: len(chosen)], set(before), set(chosen)
    others = iter(
        [node for node in chosen if node not in had]
        + [node for node in before[len(chosen) :] if node in has]
    )
    return [node if node in has else next(others) for node in kept] + list(others)


def _suspects(state: JobState) -> list[str]:
    """The nodes whose ranks should move, to see whether the fault moves with them."""
    found, dispute = state.generation.diagnosis, state.health.dispute
    if found and found.cause == "hang" and found.node:
        return [found.node]
    if not dispute or dispute.cause != "nonfinite":
        return []
    if len(dispute.suspects) == 1:  # also if another fault has cut the second try short
        return list(dispute.suspects)
    return list(dispute.suspects or state.members) if found and found.dispute else []


def _node_rank_at_fault(state: JobState, node: str) -> int | None:
    dispute = state.health.dispute
    if dispute and dispute.suspects == [node]:
        return dispute.ranks[0] // state.generation.procs_per_node
    return state.members.index(node) if node in state.members else None


def _swap_suspects(state: JobState, members: list[str]) -> list[str]:
    """Swap a suspect's ranks with its neighbour's, if no spare has replaced it."""
    node_ranks = [members.index(node) for node in _suspects(state) if node in members]
    node_ranks = [at for at in node_ranks if at == _node_rank_at_fault(state, members[at])]
    if len(node_ranks) == 1:
        node_ranks.append((node_ranks[0] + 1) % len(members) or max(node_ranks[0] - 1, 0))
    moves = dict(zip(node_ranks, node_ranks[1:] + node_ranks[:1], strict=True))
    return [members[moves.get(at, at)] for at in range(len(members))]


def _save_first(
    state: JobState, spec: JobSpec, candidates: list[str], size: int
) -> ev.SaveRequested | None:
    holders = state.progress.holders.intersection(state.live_members()) or _unseen_holders(state)
    has_state, resize = state.progress.has_state, state.elasticity.resize
    if not (holders and (has_state or state.adapter.keeps_state)) or state.generation.saved:
        return None
    if state.pause and (resize or not size):
        return ev.SaveRequested(reason=state.pause.reason)
    if holders.isdisjoint(candidates[:size] if size else candidates):
        return ev.SaveRequested(reason="every node that holds the state is going")
    if not size and has_state and (spec.elastic or spec.own_machines or resize):
        return ev.SaveRequested(reason="the job has to wait, and may lose more nodes meanwhile")
    return None


def _unseen_holders(state: JobState) -> frozenset[str]:
    """The nodes that may have the state although no step or report has shown it yet."""
    generation = state.generation
    has_trained = (state.progress.training_since or 0.0) >= generation.began
    if has_trained or state.layout.sharded or state.progress.trusted_from > generation.number:
        return frozenset()
    failed = {sign.node for sign in generation.signs if not fault_signs.is_victim(sign)}
    return frozenset(state.live_members()) - failed


def _why_not_shrink(
    state: JobState, spec: JobSpec, short: int, size: int, now: float
) -> str | None:
    """Why the job does not yet continue at a smaller size."""
    assert spec.elastic
    # No generation has ended if nodes were lost between the first placement and its start.
    ended, wait_seconds = state.generation.ended, spec.elastic.shrink_after
    if not state.elasticity.resize and ended is not None and now < ended + wait_seconds:
        return (
            f"short of {count(short, 'node')}, with no spare ready; after "
            f"{format_seconds(wait_seconds)} (elastic.shrink_after) the job goes on with {size}"
        )
    if state.waiting and len(state.live_members()) < size and state.nodes_with("joined"):
        return state.waiting  # nodes that come back together start together
    return None


def _slow_to_restart(state: JobState) -> str | None:
    """The node of a killed worker, if it has no other worker and a loaded spare is quicker."""
    found, free = state.generation.diagnosis, state.usable_nodes()
    if not found or found.cause != "worker_killed" or state.generation.procs_per_node > 1:
        return None
    quicker = (
        free and free[0].warmth == "loaded" and state.membership.load_seconds > SLOW_LOAD_SECONDS
    )
    healthy = found.node in state.live_members() and not state.nodes[str(found.node)].warning
    return found.node if quicker and healthy else None


def _explain(state: JobState, members: list[str]) -> str:
    had, has = set(state.members), set(members)
    gone = [node for node in state.members if node not in has]
    new = [node for node in members if node not in had]
    parts = [f"{old} replaced by {node}" for old, node in zip(gone, new, strict=False)]
    if parts and _slow_to_restart(state) in gone:
        parts.append(
            f"whose worker is spared {format_seconds(state.membership.load_seconds)} of loading"
        )
    if len(new) > len(gone):
        parts.append(f"growing to {len(members)} nodes with {', '.join(new[len(gone) :])}")
    elif len(new) < len(gone):
        without = ", ".join(gone[len(new) :])
        parts.append(f"shrinking to {count(len(members), 'node')} without {without}")
    if not parts and tuple(members) != state.members:
        return "the nodes change ranks, to see whether the fault follows a node or a rank"
    return ", ".join(parts) or _why_no_swap(state)


def _why_no_swap(state: JobState) -> str:
    found = state.generation.diagnosis
    if found and found.cause == "worker_killed":
        return f"{found.node} is healthy, so rank {found.rank} restarts there"
    if found and found.node:
        return f"no other node can take over from {found.node}, so all stay"
    return "no node is to blame, so all stay" if found else "all nodes stay"


def _too_few(state: JobState, spec: JobSpec, short: int, *, below: bool = True) -> str:
    reason = f"short of {count(short, 'node')}, with no spare ready"
    if state.is_tied and state.health.dispute:
        reason = (
            f"another node must tell which of {', '.join(state.health.dispute.suspects)} is wrong"
        )
    elif pin := scaling.why_pinned(state, spec):
        reason += f"; {pin}"
    elif spec.elastic and below:
        min_size = scaling.usable_sizes(state, spec)[0]
        reason = f"it has {min_size - short} of the minimum of {count(min_size, 'node')}"
        why = scaling.why_unusable(state, spec, scaling.sizes(spec)[0])
        reason += f"; {why}" if why else " (elastic.min_nodes)"
    if kept := [node.id for node in state.nodes_with("lost") if node.kept]:
        reason += f"; {kept[0]} may only have stalled, and is waited for"
    elif state.delay:
        reason += f"; {state.delay}"
    elif state.membership.join_failures:
        reason += f"; {fault_signs.describe(state.membership.join_failures[-1])}"
    return reason


def _wait(state: JobState, reason: str) -> ev.Waiting | None:
    return None if reason == state.waiting else ev.Waiting(reason=reason)


def _give_up(state: JobState, spec: JobSpec) -> ev.JobEnded | None:
    """Fail a new job whose nodes cannot join. It has no state that is worth waiting for."""
    failures = state.membership.join_failures
    if len(failures) < JOIN_ATTEMPTS * spec.nodes + admission.CHECK_ATTEMPTS - 1:
        return None
    return ev.JobEnded(outcome="failed", reason=_none_could_join(state))


def _stop_paying(state: JobState, spec: JobSpec, short: int) -> ev.StopRequested | None:
    """Stop the job, or it would buy machines that cannot join for ever, while the rest idle."""
    asked_for = max(short, scaling.target_size(state, spec) - len(state.live_members()))
    failures = len(state.membership.join_failures)
    if not spec.remote or failures < scaling.PAID_JOIN_ATTEMPTS * asked_for:
        return None
    return ev.StopRequested(reason=_none_could_join(state))


def _none_could_join(state: JobState) -> str:
    failures = state.membership.join_failures
    return f"{len(failures)} nodes in a row could not join: {fault_signs.describe(failures[-1])}"
