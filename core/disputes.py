"""Wrong numbers in a step: a node's if they go away or move with it, and else the job's."""

from collections import Counter
from collections.abc import Sequence
from math import comb, log
from typing import Literal, NamedTuple

from regrow.core import events as ev
from regrow.core.spec import JobSpec
from regrow.core.state import JobState

_MOST_ROUNDS = 3
_CHANCE = 0.002  # that as many deviations would all fall on so few healthy ranks
# Numbers that are right on a second try may also come from a job that is not repeatable. So no
# more nodes than this are given up in an hour on that evidence alone.
_MOST_CONVICTED = 3
_MEMORY_SECONDS = 3600.0
_REPAIRS: dict[str, ev.Repair] = {"nonfinite": "reboot", "corruption": "replace"}
_DEEDS = {"nonfinite": "made NaN or Inf", "corruption": "got other numbers than its peers"}


class Dissent(NamedTuple):
    ranks: list[int]
    steady: bool


def deviations(answers: Sequence[Sequence[str]]) -> Counter[int]:
    """How often each rank's answer was not the commonest."""
    [(usual, _)] = Counter(one for own in answers for one in own).most_common(1)
    return Counter(rank for rank, own in enumerate(answers) for one in own if one != usual)


def weigh(deviated: Counter[int], ranks: int) -> Literal["some ranks", "the job", "unclear"]:
    """A script's own random numbers would show on every rank alike, sooner or later."""
    share = len(deviated) / ranks
    if share > 1 / 2:
        return "the job"
    log_chance = log(comb(ranks, len(deviated))) + deviated.total() * log(share)
    return "some ranks" if log_chance <= log(_CHANCE) else "unclear"


def dissent(answers: Sequence[set[str]]) -> Dissent | None:
    """Of each rank, its answers to one question. None if there is no right one to be had."""
    firm = Counter(min(own) for own in answers if len(own) == 1)
    steady = firm.total() == len(answers)
    if firm and (len(firm) == 1 or 2 * max(firm.values()) > len(answers)):
        right = {max(firm, key=lambda answer: firm[answer])}
        return Dissent([rank for rank, own in enumerate(answers) if own != right], steady)
    return Dissent(list(range(len(answers))), steady) if steady and len(firm) == 2 else None


def diagnose(state: JobState, spec: JobSpec, sign: ev.WorkerFailed) -> ev.Diagnosed | ev.NodeLost:
    assert sign.how in ("nonfinite", "corruption")
    assert sign.step is not None
    nodes = list(dict.fromkeys(map(state.node_of, sign.ranks)))
    new = ev.Dispute(
        cause=sign.how,
        step=sign.step,
        since=sign.time,
        suspects=nodes,
        ranks=sign.ranks,
        steady=sign.steady,
    )
    old = state.health.dispute
    if not old or old.cause != new.cause or (old.cause == "nonfinite" and old.step != new.step):
        return _again(state, sign, new)
    common = [node for node in nodes if node in old.suspects or not old.suspects]
    if len(nodes) == 1 and nodes == old.suspects and set(sign.ranks).isdisjoint(old.ranks):
        return _convict(nodes[0], old, f"with rank {old.ranks[0]}, and again with {sign.ranks[0]}")
    stuck = common == old.suspects or (new.cause == "nonfinite" and len(nodes) > 1)
    if common and not stuck and old.rounds < _MOST_ROUNDS:
        return _again(
            state, sign, new.model_copy(update={"suspects": common, "rounds": old.rounds + 1})
        )
    return _blame_the_job(state, spec, sign)


def _again(state: JobState, sign: ev.WorkerFailed, dispute: ev.Dispute) -> ev.Diagnosed:
    [node] = dispute.suspects if len(dispute.suspects) == 1 else [None]
    plan = "it is made again, on other nodes where there are any"
    if dispute.cause == "corruption":
        plan = f"{dispute.suspects[-1]} sits out while the steps since are made again"
    return ev.Diagnosed(
        cause=dispute.cause,
        action="restart",
        node=node,
        rank=sign.ranks[0] if node else None,
        dispute=dispute,
        reason=f"{sign.error}; {plan}",
        evidence=_evidence(state, sign),
    )


def _blame_the_job(state: JobState, spec: JobSpec, sign: ev.WorkerFailed) -> ev.Diagnosed:
    assert sign.how in ("nonfinite", "corruption")
    stop = sign.how == "nonfinite" and spec.health.on_nan == "stop"
    fate = f"the job {'stops' if stop else 'skips that update'} (health.on_nan)"
    if sign.how == "corruption":
        fate = "its ranks do not compute alike, and are no longer compared"
    return ev.Diagnosed(
        cause=sign.how,
        action="fail" if stop else "restart",
        waived_step=None if stop else sign.step,
        reason=f"{sign.error}. That has come again and does not follow a node, so {fate}",
        evidence=_evidence(state, sign),
    )


def _evidence(state: JobState, sign: ev.WorkerFailed) -> str:
    places = ", ".join(f"rank {rank} is on {state.node_of(rank)}" for rank in sign.ranks[:8])
    return "\n".join(filter(None, [places, sign.traceback]))


def conclude(state: JobState, dispute: ev.Dispute, now: float) -> ev.Event:
    """The step has now come out right."""
    suspects, passed = dispute.suspects, f"step {dispute.step} came out right"
    # Of two that never wavered, the one that a third has agreed with is right.
    if dispute.steady and all(_has_served_on(state, node, dispute) for node in suspects[:-1]):
        suspects = suspects[-1:]
    recent = [
        time
        for time, cause in state.health.eviction_history
        if cause == dispute.cause and now < time + _MEMORY_SECONDS
    ]
    if len(suspects) != 1:
        why = "and nothing shows which node was wrong before"
    elif state.nodes[node := suspects[0]].status not in ("joined", "admitted"):
        why = f"without {node}, which has left"
    elif len(recent) >= _MOST_CONVICTED:
        why = f"but {node} stays: {len(recent)} nodes in an hour suggest that the job is the cause"
    elif state.members != (node,):
        return _convict(node, dispute, "which came out right on another node")
    elif state.nodes[node].warning:
        why = f"and {node} hands over when another node is ready"
    else:  # it holds the only state
        reason = f"{_DEEDS[dispute.cause]} in step {dispute.step}, and not on a second try"
        return ev.NodeWarned(node=node, repair="replace", reason=reason)
    return ev.Cleared(cause=dispute.cause, reason=f"{passed}, {why}")


def make_room(state: JobState) -> ev.NodeLost | None:
    """With no machine to be had beside the suspect, the majority's word has to do."""
    if not (state.health.dispute and state.benched and state.delay) or state.is_tied:
        return None
    if state.nodes[state.benched].status not in ("joined", "admitted"):
        return None
    return _convict(
        state.benched, state.health.dispute, "and no machine is free to make that step again"
    )


def _has_served_on(state: JobState, node: str, dispute: ev.Dispute) -> bool:
    """One that has been away since may have been the culprit, and been cured."""
    return node in state.members and state.nodes[node].since <= dispute.since


def _convict(node: str, dispute: ev.Dispute, proof: str) -> ev.NodeLost:
    return ev.NodeLost(
        node=node,
        how="faulty",
        cause=dispute.cause,
        repair=_REPAIRS[dispute.cause],
        reason=f"{_DEEDS[dispute.cause]} in step {dispute.step}, {proof}",
    )
