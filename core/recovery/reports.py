"""Decides which of the agents' reports enter the journal, and what follows from them at once."""

from regrow.core.health import blame
from regrow.core.job import events as ev
from regrow.core.job import fault_signs, grace_periods
from regrow.core.job.fold import is_stale
from regrow.core.job.state import JobState
from regrow.core.recovery import diagnosis


def worth_recording(state: JobState, node: str, report: ev.Event) -> ev.Event | None:
    """Return the report as it is to be recorded, or None if it is stale, repeated or expected."""
    if state.ended or is_stale(state, report):
        return None
    if hasattr(report, "node"):  # an agent may report only on its own node
        report = report.model_copy(update={"node": node})
    if isinstance(report, ev.Reported) and report.origin:
        sender, number = report.origin
        if sender != node or number <= state.membership.last_report.get(node, 0):
            return None
    if isinstance(report, ev.WorkerFailed):
        # Unprotected scripts are ended node by node, and the first cuts off the others.
        expected = state.pausing and not state.adapter.reentrant and fault_signs.is_victim(report)
        expected |= report.how == "log_rule" and (state.pausing or state.closing)
        if expected or not diagnosis.is_worth_recording(state.generation.signs, report):
            return None
    if isinstance(report, ev.WorkersStarted) and state.adapter.reentrant:
        # Recording the survivors' would add a line for each node to each incident.
        return None if tuple(report.pids) == state.nodes[node].worker_pids else report
    if isinstance(report, ev.WorkerFinished):
        if grace_periods.explains_exit(state, report):
            return None
        return grace_periods.as_kill(state, report) or report
    return None if _is_repeated(state, report) else report


def _is_repeated(state: JobState, report: ev.Event) -> bool:
    if isinstance(report, ev.SizePinned):
        # Each new rank 0 says it again. The first size stands, until the script proves elastic.
        pinned, declared = state.elasticity.pinned_size, state.elasticity.declared
        if report.declared and declared:
            return (report.nodes, report.divides) == (declared.nodes, declared.divides)
        if report.declared or declared:
            return not report.declared
        return pinned == 0 or bool(pinned and report.nodes)
    return isinstance(report, ev.StopRequested) and state.stop is not None


def consequence(state: JobState, report: ev.Event) -> ev.Event | None:
    """Return what follows at once from `report`, which is the last event recorded."""
    if isinstance(report, ev.SignalSeen) and state.health.signals:
        return blame.judge(state, state.health.signals[-1])
    if isinstance(report, ev.WorkerFailed) and not fault_signs.is_victim(report):
        return blame.after_crash(state, report.node)
    return None
