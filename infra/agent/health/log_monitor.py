"""Checks the workers' output against the job's log rules."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from regrow.core.config.health_spec import LogRule
from regrow.core.health import log_rules
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg

_POLL_SECONDS = 0.1
_MAX_BACKLOG = 20_000

Line = tuple[int, str, float]


class LogMonitor:
    """Matches lines in a thread, so that a slow pattern does not stall the agent."""

    def __init__(self, rules: Sequence[LogRule], send: Callable[[msg.NodeMessage], None]) -> None:
        self._rules = list(rules)
        self._send = send
        self._generation = 0
        self._rounds = 0
        self._trackers: list[log_rules.LogRuleTracker] = []
        self._lines: deque[Line] = deque(maxlen=_MAX_BACKLOG)
        self._done: set[int] = set()

    @property
    def active(self) -> bool:
        return bool(self._trackers)

    def begin(self, generation: int) -> None:
        """Start every rule afresh for a new generation."""
        if generation > self._generation:
            self._generation, self._done = generation, set()
            self._trackers = [
                log_rules.LogRuleTracker(rule, time.monotonic()) for rule in self._rules
            ]
            self._lines.clear()

    def end(self) -> None:
        """Stop checking: a script that has been told to save or exit need print no more lines."""
        self._trackers = []

    def add_line(self, rank: int, line: str) -> None:
        """Queue a line of a worker's output."""
        self._lines.append((rank, line, time.monotonic()))

    def mark_done(self, rank: int) -> None:
        """Expect no more lines from a rank that has finished."""
        self._done.add(rank)

    async def catch_up(self) -> None:
        """Wait until every queued line has been checked, as a last line may break a rule too."""
        enough = self._rounds + 2  # one may be under way
        while self.active and self._rules and self._rounds < enough:
            await asyncio.sleep(_POLL_SECONDS)

    async def run(self) -> None:
        """Check the queued lines, and report broken rules, for as long as there are rules."""
        while self._rules:
            before = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            trackers, lines, now = self._trackers, list(self._lines), time.monotonic()
            self._lines.clear()
            # If this agent was delayed, the lines that it missed are still in their pipes.
            on_time = now - before < 3 * _POLL_SECONDS
            limit = now if on_time else before
            found = await asyncio.to_thread(self._judge, trackers, lines, limit, set(self._done))
            for message in found:
                if trackers is self._trackers or isinstance(message, ev.Notice):
                    self._send(message)
                if trackers is self._trackers and isinstance(message, ev.WorkerFailed):
                    self.end()
            self._rounds += 1

    def _judge(
        self,
        trackers: list[log_rules.LogRuleTracker],
        lines: list[Line],
        now: float,
        done: set[int],
    ) -> list[msg.NodeMessage]:
        found: list[msg.NodeMessage] = []
        for tracker in trackers:
            name = tracker.rule.name
            if len(lines) == _MAX_BACKLOG:
                tracker.restart_timers(now)
            try:
                results = ((line[0], tracker.read(*line)) for line in lines)
                fault = next(((rank, how) for rank, how in results if how), None)
            except TimeoutError:
                tracker.stop()
                self._rules = [rule for rule in self._rules if rule.name != name]
                reason = f"the log rule {name!r} is off: its pattern takes too long. Simplify it"
                found.append(ev.Notice(reason=reason))
                continue
            for rank in done:
                tracker.forget(rank)
            if fault := fault or tracker.gone_quiet(now):
                found.append(log_rules.broken(name, self._generation, *fault))
            elif tracker.is_late_to_start(now):
                found.append(msg.LogRuleTimeout(generation=self._generation, rule=name))
        return found
