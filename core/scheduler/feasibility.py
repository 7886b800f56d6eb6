"""Rejects jobs and claims that the cluster could never run, however long they waited."""

import difflib
from collections.abc import Collection

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.priority import MAX_PRIORITY, parse_priority
from regrow.core.scheduler.cluster_spec import ClaimSpec, ClusterSpec

CLAIM_PRIORITY = MAX_PRIORITY + 1


def priority_of(cluster: ClusterSpec, given: int | str | None, *, claim: bool = False) -> int:
    """Resolve a priority to a number. By default a job has 0, and a claim outranks every job."""
    if given is None:
        return CLAIM_PRIORITY if claim else 0
    try:
        priority = parse_priority(given)
    except ValueError as error:
        raise BadInput(f"priority: {given!r:.80} {error}.") from None
    if isinstance(priority, int):
        return priority
    if priority not in cluster.priority_classes:
        choice = _choice(priority, cluster.priority_classes, "a whole number")
        raise BadInput(f"priority: {priority!r:.80} is not a class of {cluster.name}. {choice}")
    return cluster.priority_classes[priority]


def rejections(
    cluster: ClusterSpec,
    *,
    team: str | None,
    priority: int | str | None,
    smallest: int,
    claim: bool = False,
) -> list[str]:
    """Return every reason why this job or claim could never get its smallest size."""
    problems = []
    if team is not None and team not in cluster.teams:
        choice = _choice(team, cluster.teams, "no `team`")
        problems.append(f"team: {team!r:.80} is not a team of {cluster.name}. {choice}")
    elif why := _too_large(cluster, team, smallest, claim):
        problems.append(f"nodes: it needs {count(smallest, 'node')}, and {why}.")
    try:
        priority_of(cluster, priority)
    except BadInput as error:
        problems.append(str(error))
    return problems


def claim_rejections(cluster: ClusterSpec, claim: ClaimSpec) -> list[str]:
    """Return every reason why this claim could never be met."""
    return rejections(
        cluster, team=claim.team, priority=claim.priority, smallest=claim.nodes, claim=True
    )


def _choice(given: str, known: Collection[str], otherwise: str) -> str:
    for name in difflib.get_close_matches(given.lower(), known, n=1):
        return f"Did you mean `{name}`?"
    if not known:
        return f"Its file names none, so give {otherwise}."
    return f"Give one of {', '.join(known)}, or {otherwise}."


def _too_large(cluster: ClusterSpec, name: str | None, smallest: int, claim: bool) -> str | None:
    team = cluster.team(name)
    owns = f"{name} has a quota of {team.quota}"
    if name is None:
        owns = f"with no team it has only the {team.quota} outside all quotas"
    fix = "Ask for fewer" if name else "Ask for fewer, or name a team"
    if smallest > cluster.nodes:
        return f"{cluster.name} has {cluster.nodes}. Ask for fewer, or raise the cluster's `nodes`"
    if smallest <= team.quota:
        return None
    if claim:
        return f"{owns}. A claim is never taken back, so it cannot borrow. {fix}"
    if team.sharing != "lend_and_borrow":
        return f"{owns} and does not borrow (`sharing: {team.sharing}`). {fix}"
    if team.may_borrow is not None and smallest > team.quota + team.may_borrow:
        return f"{owns} and may borrow {team.may_borrow}. {fix}, or raise its `borrow_limit`"
    kept = {other: spec.quota for other, spec in cluster.teams.items() if not spec.lends}
    lent = cluster.nodes - team.quota - sum(kept.values())
    if smallest > team.quota + lent:
        withheld = ", ".join(f"{other} keeps {quota}" for other, quota in kept.items())
        return f"{owns}, while the others lend at most {lent} ({withheld}). {fix}"
    return None
