"""Applies one of the job's log rules to what a node's ranks print in one generation."""

import operator
from collections import Counter

import regex

from regrow.core.common.text import one_line
from regrow.core.common.units import count, format_seconds
from regrow.core.config.health_spec import HealthSpec, LogRule
from regrow.core.job import events as ev

MATCH_SECONDS = 0.5
_LONGEST_QUOTE = 200
_OPERATORS = {
    "gt": (operator.gt, "above"),
    "gteq": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "lteq": (operator.le, "at most"),
    "eq": (operator.eq, "equal to"),
}


class LogRuleTracker:
    """The state of one rule: when each rank last matched it, and its run of bad values."""

    def __init__(self, rule: LogRule, began: float) -> None:
        self.rule = rule
        self._start_by = began + rule.start_within if rule.start_within else None
        self._stopped = False
        self._last: dict[int, float] = {}
        self._bad: Counter[int] = Counter()
        self._pattern = regex.compile(rule.pattern)
        self._stop = regex.compile(rule.stop_pattern) if rule.stop_pattern else None

    def read(self, rank: int, line: str, now: float) -> str | None:
        """Say how a line breaks the rule, if it does. Raises TimeoutError for a slow pattern."""
        if self._stopped:
            return None
        match = self._pattern.match(line, timeout=MATCH_SECONDS, concurrent=True)
        if match and self.rule.fault_on_match:
            return f"it printed {one_line(line, _LONGEST_QUOTE)!r}"
        if self._stop and self._stop.match(line, timeout=MATCH_SECONDS, concurrent=True):
            self.stop()
        elif match:
            self._start_by, self._last[rank] = None, now
            return self._measure(rank, match[1]) if self.rule.operator else None
        return None

    def stop(self) -> None:
        """Stop applying the rule."""
        self._stopped, self._start_by, self._last = True, None, {}

    def forget(self, rank: int) -> None:
        """Expect no more lines from this rank."""
        self._last.pop(rank, None)

    def restart_timers(self, now: float) -> None:
        """Start the timers again because lines were dropped, any of which may have matched."""
        self._start_by, self._last = None, dict.fromkeys(self._last, now)
        self._bad.clear()

    def is_late_to_start(self, now: float) -> bool:
        """Return True once if no line has matched in time. Another node's ranks may print them."""
        late = self._start_by is not None and now > self._start_by
        self._start_by = None if late else self._start_by
        return late

    def gone_quiet(self, now: float) -> tuple[int, str] | None:
        """Return a rank that has not matched within `repeat_within`, with the reason."""
        limit = self.rule.repeat_within
        for rank, last in sorted(self._last.items(), key=lambda item: item[1]):
            if limit and now > last + limit:
                return rank, f"it printed no matching line for {format_seconds(limit)}"
        return None

    def _measure(self, rank: int, text: str | None) -> str | None:
        rule = self.rule
        assert rule.operator
        assert rule.threshold is not None
        try:
            value = float(text or "")
        except ValueError:
            return None
        compare, relation = _OPERATORS[rule.operator]
        self._bad[rank] = self._bad[rank] + 1 if compare(value, rule.threshold) else 0
        if self._bad[rank] < rule.data_points:
            return None
        lines = count(rule.data_points, "line")
        return f"its value was {relation} {rule.threshold:g} in {lines} in a row, last {value:g}"


def broken(rule: str, generation: int, rank: int, how: str) -> ev.WorkerFailed:
    """Report a broken rule as a worker's failure."""
    error = f"broke the log rule {rule!r}: {how}"
    return ev.WorkerFailed(generation=generation, rank=rank, how="log_rule", error=error)


def never_started(spec: HealthSpec, rule: str, generation: int) -> ev.WorkerFailed:
    """Report that no rank on any node has matched the rule within its `start_within`."""
    limit = next(one.start_within for one in spec.log_rules if one.name == rule)
    how = f"no rank printed a matching line within {format_seconds(limit or 0)}"
    return broken(rule, generation, 0, how)
