"""Decides whether NaNs or mismatched numbers in a step come from a node or from the job.

The step is run again. If the error goes away or moves with a node, that node is evicted.
"""

from collections import Counter
from collections.abc import Sequence
from math import comb, log
from typing import Literal, NamedTuple

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState

_MAX_ROUNDS = 3
_CHANCE = 0.002  # that as many deviations would all fall on so few healthy ranks
# A job that is not repeatable may also be right on a second try. So at most this many nodes are
# evicted in an hour on that evidence alone.
_MAX_EVICTED = 3
_WINDOW_SECONDS = 3600.0
_REPAIRS: dict[str, ev.Repair] = {"nonfinite": "reboot", "corruption": "replace"}
_SYMPTOMS = {"nonfinite": "made NaN or Inf", "corruption": "got other numbers than its peers"}


class Disagreement(NamedTuple):
    """The ranks whose results differ, and whether every rank repeated its own result."""

    ranks: list[int]
    steady: bool


def deviations(answers: Sequence[Sequence[str]]) -> Counter[int]:
    """Count how often each rank's result differed from the most common one."""
    [(usual, _)] = Counter(one for own in answers for one in own).most_common(1)
    return Counter(rank for rank, own in enumerate(answers) for one in own if one != usual)


def weigh(deviated: Counter[int], ranks: int) -> Literal["some ranks", "the job", "unclear"]:
    """Say whom the deviations point to.

    A script's own randomness would show on every rank alike.
    """
    share = len(deviated) / ranks
    if share > 1 / 2:
        return "the job"
    log_chance = log(comb(ranks, len(deviated))) + deviated.total() * log(share)
    return "some ranks" if log_chance <= log(_CHANCE) else "unclear"


def find_disagreement(answers: Sequence[set[str]]) -> Disagreement | None:
    """Find the ranks that disagree, from each one's results. None if no result can be trusted."""
    firm = Counter(min(own) for own in answers if len(own) == 1)
    steady = firm.total() == len(answers)
    if firm and (len(firm) == 1 or 2 * max(firm.values()) > len(answers)):
        right = {max(firm, key=lambda answer: firm[answer])}
        return Disagreement([rank for rank, own in enumerate(answers) if own != right], steady)
    return Disagreement(list(range(len(answers))), steady) if steady and len(firm) == 2 else None


def diagnose(
    state: JobState, spec: JobSpec, failure: ev.WorkerFailed
) -> ev.Diagnosed | ev.NodeLost:
    """Decide on wrong numbers: run the step again, evict a node, or blame the job."""
    assert failure.how in ("nonfinite", "corruption")
    assert failure.step is not None
    nodes = list(dict.fromkeys(map(state.node_of, failure.ranks)))
    new = ev.Dispute(
        cause=failure.how,
        step=failure.step,
        since=failure.time,
        suspects=nodes,
        ranks=failure.ranks,
        steady=failure.steady,
    )
    old = state.health.dispute
    if not old or old.cause != new.cause or (old.cause == "nonfinite" and old.step != new.step):
        return _retry_step(state, failure, new)
    common = [node for node in nodes if node in old.suspects or not old.suspects]
    if len(nodes) == 1 and nodes == old.suspects and set(failure.ranks).isdisjoint(old.ranks):
        return _evict(nodes[0], old, f"with rank {old.ranks[0]}, and again with {failure.ranks[0]}")
    stuck = common == old.suspects or (new.cause == "nonfinite" and len(nodes) > 1)
    if common and not stuck and old.rounds < _MAX_ROUNDS:
        return _retry_step(
            state, failure, new.model_copy(update={"suspects": common, "rounds": old.rounds + 1})
        )
    return _blame_the_job(state, spec, failure)


def _retry_step(state: JobState, failure: ev.WorkerFailed, dispute: ev.Dispute) -> ev.Diagnosed:
    [node] = dispute.suspects if len(dispute.suspects) == 1 else [None]
    plan = "it is made again, on other nodes where there are any"
    if dispute.cause == "corruption":
        plan = f"{dispute.suspects[-1]} sits out while the steps since are made again"
    return ev.Diagnosed(
        cause=dispute.cause,
        action="restart",
        node=node,
        rank=failure.ranks[0] if node else None,
        dispute=dispute,
        reason=f"{failure.error}; {plan}",
        evidence=_evidence(state, failure),
    )


def _blame_the_job(state: JobState, spec: JobSpec, failure: ev.WorkerFailed) -> ev.Diagnosed:
    assert failure.how in ("nonfinite", "corruption")
    stop = failure.how == "nonfinite" and spec.health.on_nan == "stop"
    outcome = f"the job {'stops' if stop else 'skips that update'} (health.on_nan)"
    if failure.how == "corruption":
        outcome = "its ranks do not compute alike, and are no longer compared"
    return ev.Diagnosed(
        cause=failure.how,
        action="fail" if stop else "restart",
        waived_step=None if stop else failure.step,
        reason=f"{failure.error}. That has come again and does not follow a node, so {outcome}",
        evidence=_evidence(state, failure),
    )


def _evidence(state: JobState, failure: ev.WorkerFailed) -> str:
    locations = ", ".join(f"rank {rank} is on {state.node_of(rank)}" for rank in failure.ranks[:8])
    return "\n".join(filter(None, [locations, failure.traceback]))


def conclude(state: JobState, dispute: ev.Dispute, now: float) -> ev.Event:
    """Close a dispute whose step has now come out right, evicting the node that was wrong."""
    suspects, passed = dispute.suspects, f"step {dispute.step} came out right"
    # Of two nodes that each repeated their result, the one that a third agrees with is right.
    if dispute.steady and all(_has_stayed(state, node, dispute) for node in suspects[:-1]):
        suspects = suspects[-1:]
    recent = [
        time
        for time, cause in state.health.eviction_history
        if cause == dispute.cause and now < time + _WINDOW_SECONDS
    ]
    if len(suspects) != 1:
        why = "and nothing shows which node was wrong before"
    elif state.nodes[node := suspects[0]].status not in ("joined", "admitted"):
        why = f"without {node}, which has left"
    elif len(recent) >= _MAX_EVICTED:
        why = f"but {node} stays: {len(recent)} nodes in an hour suggest that the job is the cause"
    elif state.members != (node,):
        return _evict(node, dispute, "which came out right on another node")
    elif state.nodes[node].warning:
        why = f"and {node} hands over when another node is ready"
    else:  # it holds the only state
        reason = f"{_SYMPTOMS[dispute.cause]} in step {dispute.step}, and not on a second try"
        return ev.NodeWarned(node=node, repair="replace", reason=reason)
    return ev.Cleared(cause=dispute.cause, reason=f"{passed}, {why}")


def evict_without_retry(state: JobState) -> ev.NodeLost | None:
    """Evict the suspect on the majority's evidence, if no other machine can redo the step."""
    if not (state.health.dispute and state.quarantined and state.delay) or state.is_tied:
        return None
    if state.nodes[state.quarantined].status not in ("joined", "admitted"):
        return None
    return _evict(
        state.quarantined, state.health.dispute, "and no machine is free to make that step again"
    )


def _has_stayed(state: JobState, node: str, dispute: ev.Dispute) -> bool:
    """A node that has been away since may have been at fault, and been repaired."""
    return node in state.members and state.nodes[node].since <= dispute.since


def _evict(node: str, dispute: ev.Dispute, proof: str) -> ev.NodeLost:
    return ev.NodeLost(
        node=node,
        how="faulty",
        cause=dispute.cause,
        repair=_REPAIRS[dispute.cause],
        reason=f"{_SYMPTOMS[dispute.cause]} in step {dispute.step}, {proof}",
    )
