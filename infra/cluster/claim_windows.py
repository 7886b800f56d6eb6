"""Evaluates the time windows of scheduled claims."""

import math
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from regrow.core.scheduler.cluster_spec import DAYS, ClaimSpec

_CRON_FIELDS = 5


def problems(claim: ClaimSpec) -> list[str]:
    """Return what is wrong with a claim's time zone and cron expression."""
    found = []
    try:
        ZoneInfo(claim.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        found.append(
            f"timezone: {claim.timezone!r:.80} is not a time zone. Give one such as UTC or "
            "America/New_York."
        )
    if claim.cron and not _is_cron(claim.cron):
        found.append(
            f"cron: {claim.cron!r:.80} is not a cron expression that ever comes true. Give "
            "minute, hour, day, month and weekday, such as '0 8 * * mon-fri'."
        )
    return found


def _is_cron(text: str) -> bool:
    try:
        first = next(CronSim(text, datetime(2000, 1, 1)), None)
    except CronSimError:
        return False
    return first is not None and len(text.split()) == _CRON_FIELDS


def is_open(claim: ClaimSpec, now: float) -> bool:
    """Return whether a claim wants its nodes at this Unix time.

    One with no schedule always does.
    """
    local = datetime.fromtimestamp(now, ZoneInfo(claim.timezone))
    if claim.cron and claim.duration:
        since = datetime.fromtimestamp(max(0, now - claim.duration), local.tzinfo)
        starts = (start.timestamp() for start in CronSim(claim.cron, since))
        # In an hour that the clocks repeat, the search can find a start that came before `since`.
        return next((start for start in starts if start > since.timestamp()), math.inf) <= now
    start, end, time = claim.start or "00:00", claim.end or "24:00", f"{local:%H:%M}"
    if start < end:
        return start <= time < end and _opens_on(claim, local)
    if time < end:  # the window runs past midnight, and belongs to the day on which it opened
        return _opens_on(claim, local - timedelta(days=1))
    return time >= start and _opens_on(claim, local)


def _opens_on(claim: ClaimSpec, day: datetime) -> bool:
    return claim.days is None or DAYS[day.weekday()] in claim.days
