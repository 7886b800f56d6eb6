"""Tracks each team's recent borrowing, which orders the queue within one priority."""

from collections import Counter

from regrow.core.scheduler.snapshot import ClusterSnapshot

HALF_LIFE_SECONDS = 6 * 3600.0


def advance(snapshot: ClusterSnapshot, seconds: float) -> dict[str, float]:
    """Return `snapshot.usage` after its tenants have held their nodes for `seconds` more.

    Usage is a decaying average of the nodes that a team holds above its quota. "" is no team.
    """
    cluster = snapshot.cluster
    held: Counter[str | None] = Counter()
    for tenant in snapshot.tenants:
        held[tenant.team if tenant.team in cluster.teams else None] += len(tenant.nodes)
    remains = 0.5 ** (max(seconds, 0.0) / HALF_LIFE_SECONDS)
    return {
        team or "": snapshot.usage.get(team or "", 0.0) * remains
        + max(0, held[team] - cluster.team(team).quota) * (1 - remains)
        for team in (*cluster.teams, None)
    }
