"""When the ranks audit a step, which means comparing their numbers to find silent corruption."""

import time

from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.protocol.messages import ChecksPlan
from regrow.training.state.snapshot import Snapshot, SnapshotRef

_MIN_INTERVAL_SECONDS = 10.0
_ASSUMED_COST_STEPS = 2  # until an audit has been timed


class AuditSchedule:
    """Rank 0's record of when the next audit is due, and of the state that the last one verified.

    It outlives generations, or a job that is often resized would never be audited.
    """

    def __init__(self) -> None:
        self.verified: Snapshot | None = None
        self._since = time.monotonic()
        self._steps = 0
        self._cost_seconds: float | None = None

    def begin_generation(self, restored: Snapshot | None) -> None:
        """Trust the restored state, unless this worker has verified an earlier one itself."""
        if not (restored and self.verified and self.verified.step <= restored.step):
            self.verified = restored and restored.on_host(copy=True)
            self._since, self._steps = time.monotonic(), 0

    def is_due(self, budget: float, *, before_last_step: bool) -> bool:
        """Whether the next step should be audited. Ask once in each step."""
        self._steps += 1
        seconds = time.monotonic() - self._since
        rested = seconds >= _MIN_INTERVAL_SECONDS
        if self._cost_seconds is None:
            return rested and self._steps * budget >= _ASSUMED_COST_STEPS
        return before_last_step or (rested and seconds * budget >= self._cost_seconds)

    def passed(self, snapshot: Snapshot | None, began: float) -> None:
        """Keep a copy of the state that an audit has verified, and note what the audit cost."""
        if snapshot:
            self.verified = None  # first, so that there are never two copies
            self.verified = snapshot.on_host(copy=True)
        self._since = time.monotonic()
        self._cost_seconds = self._since - began


class Auditor:
    """Decides which of a generation's steps are audited, redone or skipped.

    With no `checks`, as outside `regrow run`, it audits none.
    """

    def __init__(
        self, checks: ChecksPlan | None = None, schedule: AuditSchedule | None = None
    ) -> None:
        self.enabled = False
        self.schedule = schedule or AuditSchedule()
        self._checks = checks
        self._budget = checks.audit_budget if checks else 0.0
        self._leads = False  # rank 0 alone follows the schedule
        self._total = self._agreed_step = 0
        self._began = 0.0

    def start(self, restored: Snapshot, layout: ParallelLayout, rank: int, total: int) -> None:
        """Turn audits on, if there are replicas to compare."""
        self.enabled = self._budget > 0 and layout.world_size > 1 and not layout.sharded
        self._leads, self._total = self.enabled and rank == 0, total
        self.schedule.begin_generation(restored if self._leads else None)

    def wants_next(self, step: int) -> bool:
        """Whether this rank asks for the step after `step` to be audited."""
        last = self._total == step + 1
        return self._leads and self.schedule.is_due(self._budget, before_last_step=last)

    def agree_on(self, step: int) -> None:
        """Note that the ranks have agreed to audit `step`."""
        self._agreed_step = step

    def begin(self, step: int, *, wanted: bool) -> bool:
        """Start timing the step's audit. False if it is to have none."""
        self._began = time.monotonic()
        due = wanted or step == self._agreed_step or self.is_disputed(step, "corruption")
        return self.enabled and due

    def passed(self, state_ref: SnapshotRef) -> None:
        """Note that the audit has found nothing wrong with this state."""
        if self._leads:
            self.schedule.passed(state_ref.snapshot(), self._began)

    def is_disputed(self, step: int, cause: str) -> bool:
        """Whether the step is being redone, to see if `cause` follows a node."""
        dispute = self._checks.dispute if self._checks else None
        return dispute is not None and (dispute.cause, dispute.step) == (cause, step)

    def may_skip(self, step: int) -> bool:
        """Whether the step's NaN is the job's own, or there is no other node to try it on."""
        return self._checks is None or step in self._checks.skipped_steps
