"""AWS's closed-form model: each fault costs one downtime, and none comes while the job is down."""

from regrow.core.common.model import Model

DAY = 86400.0


class Estimate(Model):
    """The formula's results. A figure is None if an input that it needs was not given."""

    nodes: int
    failure_rate: float  # for each node-hour
    mtbf_hours: float
    days: float | None = None
    days_lost: float | None = None
    versus_days: float | None = None
    versus_days_lost: float | None = None
    days_saved: float | None = None
    time_saved_percent: float | None = None
    cost_saved: float | None = None


def rate_from_history(restarts: int, nodes: int, hours: float) -> float:
    """Return the failure rate per node-hour of an earlier run."""
    return restarts / (nodes * hours)


def estimate(
    nodes: int,
    rate: float,
    *,
    work_seconds: float | None,
    downtime: float | None,
    versus: float | None,
    node_hour_price: float | None,
) -> Estimate:
    """Estimate the time and cost of faults. `work_seconds` is the job's length with none."""
    found: dict[str, float] = {}
    per_second, days = nodes * rate / 3600, (work_seconds or 0) / DAY
    if downtime is not None and days:
        lost = days * per_second * downtime
        found |= {"days": days + lost, "days_lost": lost}
    if downtime is not None and versus is not None:
        saved = per_second * (versus - downtime)
        found["time_saved_percent"] = 100 * saved / (1 + per_second * versus)
        if days:
            lost = days * per_second * versus
            found |= {"versus_days": days + lost, "versus_days_lost": lost}
            found["days_saved"] = days * saved
        if days and node_hour_price is not None:
            found["cost_saved"] = days * saved * 24 * nodes * node_hour_price
    return Estimate(nodes=nodes, failure_rate=rate, mtbf_hours=1 / (nodes * rate), **found)
