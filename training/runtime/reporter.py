"""A session's metrics, progress and notices, on their way to the user."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.core.protocol.messages import StepProgress
from regrow.training.state.snapshot import SnapshotMetadata
from regrow.training.util.agent_link import AgentLink

# Snapshots carry so many steps' metrics, in case rank 0's agent dies before it has sent them on.
_STEPS_REMEMBERED = 20


class SessionReporter:
    """Collects the script's metrics, and prints notices. Used as it is outside `regrow run`."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}  # the latest value of each
        self.logged: dict[str, float] = {}  # since they were last reported
        self.history: Mapping[int, dict[str, float]] = {}  # of the last few steps

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record metrics, each of which must be one number."""
        for name, value in metrics.items():
            try:
                number = float(value.detach() if hasattr(value, "detach") else value)
            except (TypeError, ValueError, RuntimeError):
                raise BadInput(f"log: {name} is {value!r:.60}. It must be one number.") from None
            self.metrics[name] = self.logged[name] = number

    def logged_up_to(self, step: int) -> dict[int, dict[str, float]]:
        """Return the metrics of the last few steps, by step, for a snapshot of `step`."""
        recent = {at: one for at, one in self.history.items() if at > step - _STEPS_REMEMBERED}
        return recent | {step: recent.get(step, {}) | self.logged}

    def notice(self, text: str) -> None:
        """Show `text` to the user, if this is rank 0."""
        if os.environ.get("RANK", "0") == "0":
            print(f"regrow: {text}", file=sys.stderr)


class AgentReporter(SessionReporter):
    """Sends rank 0's progress, metrics and notices to its agent. Other ranks send nothing."""

    def __init__(self, link: AgentLink, rank: int) -> None:
        super().__init__()
        self.progress: StepProgress | None = None  # on rank 0, once the state is restored
        self._link = link
        self._rank = rank

    def notice(self, text: str) -> None:
        if self._rank == 0:
            self._link.send(ev.Notice(reason=text))

    def begin(self, restored: SnapshotMetadata, progress: StepProgress) -> None:
        """Start reporting from the restored step, and resend the metrics that came with it."""
        self.logged = {}
        if self._rank != 0:
            return

        for step in sorted(restored.logged)[:-1]:  # of no generation, so only for the loss curve
            self._link.send(StepProgress(generation=0, step=step, logged=restored.logged[step]))
        self.logged, self.progress = dict(restored.logged[restored.step]), progress
        self.report()

    def report(self, stall_seconds: float | None = None, **changes: Any) -> None:
        """Send the progress with these fields changed, and what was logged since the last time."""
        logged, self.logged = self.logged, {}
        self._send(logged, stall_seconds, changes)

    def report_latest(self) -> None:
        """Send the latest values, but keep what was logged until its step is reported."""
        self._send({}, None, {})

    def _send(
        self, logged: dict[str, float], stall_seconds: float | None, changes: dict[str, Any]
    ) -> None:
        if self.progress is not None:
            self.progress = self.progress.model_copy(update={**changes, "metrics": self.metrics})
            once = {"logged": logged, "stall_seconds": stall_seconds}
            self._link.send(self.progress.model_copy(update=once))
