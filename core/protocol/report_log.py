"""The reports that an agent keeps, to replay them to a controller that takes the job over."""

from collections import deque

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg

# Of these only the last matters, however many come while there is no controller.
_LATEST_ONLY = (ev.CheckpointSaved, ev.CheckpointFailed)
_MAX_REPORTS = 256


class ReportLog:
    """Numbers an agent's reports and remembers the latest."""

    def __init__(self, node: str) -> None:
        self.count = 0
        self._node = node
        self._reports: deque[tuple[int, float, ev.AgentReport]] = deque(maxlen=_MAX_REPORTS)
        self._rule_timeouts: dict[str, msg.LogRuleTimeout] = {}
        self._progress: tuple[float, msg.StepProgress] | None = None

    def add(self, message: msg.NodeMessage, now: float) -> msg.NodeMessage:
        """Remember the message, and return it as it is to be sent: a report gets its number."""
        if isinstance(message, ev.Event):
            self.count += 1
            message = message.model_copy(update={"origin": (self._node, self.count)})
            if isinstance(message, _LATEST_ONLY):
                for earlier in [one for one in self._reports if one[2].kind == message.kind]:
                    self._reports.remove(earlier)
            self._reports.append((self.count, now, message))
        elif isinstance(message, msg.StepProgress) and message.generation:
            self._progress = now, message
        elif isinstance(message, msg.LogRuleTimeout):
            self._rule_timeouts[message.rule] = message
        return message

    def since(self, last_report: int, now: float) -> list[msg.NodeMessage]:
        """Return what a controller lacks if its journal has the reports up to `last_report`."""
        missed: list[msg.NodeMessage] = [
            _aged(report, now - made)
            for number, made, report in self._reports
            if number > last_report
        ]
        if self._progress:
            made, progress = self._progress
            missed.append(msg.LatestProgress(progress=progress, age_seconds=now - made))
        return [*missed, *self._rule_timeouts.values()]


def _aged(report: ev.AgentReport, seconds: float) -> ev.AgentReport:
    """Add the delay to a failure, since an incident begins with its fault and not its report."""
    if isinstance(report, ev.WorkerFailed):
        return report.model_copy(update={"silent_seconds": report.silent_seconds + seconds})
    return report
