"""Fault traces, and the recovery times measured in a real job."""

from collections.abc import Iterable, Sequence
from itertools import count
from statistics import median
from typing import NamedTuple

from regrow.core.goodput.ledger import GoodputReport
from regrow.core.job import events as ev
from regrow.core.planner.simulation import SimulatedFault


class Trace(NamedTuple):
    """The faults that a cluster's servers had over some time."""

    faults: Sequence[SimulatedFault]  # each slot is a server's number
    servers: int
    seconds: float
    complete: bool = True  # or servers that never failed are missing from `servers`
    knows_state_loss: bool = False  # its faults say whether the state was lost
    vacant: int = 0  # faults that only mark slots not yet filled at the start

    @property
    def failures(self) -> int:
        return len(self.faults) - self.vacant

    @property
    def rate(self) -> float:
        """Failures per node-hour."""
        return self.failures / (self.servers * self.seconds / 3600)

    def refilled(self) -> "Trace":
        """Return the same faults for a cluster that replaces each failed server."""
        faults = [one._replace(away=0.0) for one in sorted(self.faults)[self.vacant :]]
        return self._replace(faults=faults, vacant=0)


def without_overlaps(faults: Iterable[SimulatedFault]) -> list[SimulatedFault]:
    """Merge each fault on a server that is already down into the earlier one."""
    merged: list[SimulatedFault] = []
    for fault in sorted(faults, key=lambda one: (one.slot, one.time)):
        last = merged[-1] if merged and merged[-1].slot == fault.slot else None
        if last and (fault.time < last.time + last.away or fault.time == last.time):
            merged[-1] = last._replace(away=max(last.away, fault.time + fault.away - last.time))
        else:
            merged.append(fault)
    return sorted(merged)


def trace_of(account: GoodputReport) -> Trace:
    """Return a real job's faults as a trace, without the time in which it was stopped."""
    ledger, slots = account.ledger, count()
    kept = ledger.seconds["kept"]
    servers = max(round(ledger.node_hours["kept"] * 3600 / kept) if kept else 0, 1)
    faults, elapsed, spans = [], 0.0, [*reversed(account.spans)]
    for incident in ledger.incidents:
        while spans and spans[-1].end <= incident.began + 1e-6:
            elapsed += spans[-1].end - spans.pop().start
        time = elapsed + (max(incident.began - spans[-1].start, 0) if spans else 0)
        kills_node = incident.action in ("replace", "reboot")
        lost_state = incident.rung == "storage" and not incident.own_loop
        faults += [
            SimulatedFault(time, next(slots) % servers, 0.0, kills_node, lost_state)
            for _ in range(max(len(incident.culprits) * kills_node, 1))
        ]
    # An unprotected script loses its state in every fault.
    knows_state_loss = ledger.knows_steps and not account.state.progress.own_steps
    return Trace(faults, servers, max(ledger.wall_seconds, 1e-3), knows_state_loss=knows_state_loss)


def measured(account: GoodputReport, events: Iterable[ev.Event]) -> dict[str, float]:
    """Return the median of each timing that the job has shown, by the planner's option name."""
    seen: dict[str, list[float]] = {key: [] for key in ("detect", "replace", "resume", "restart")}
    for incident in account.ledger.incidents:
        if incident.phases:
            seen["detect"].append(incident.phases["detect"])
        if incident.phases and incident.rung in ("in-process", "memory"):
            seen["resume"].append(incident.phases["resume"])
    requested, placed = dict[str, float](), 0.0
    for event in events:
        if isinstance(event, ev.NodeRequested):
            requested[event.node] = event.time
        elif isinstance(event, ev.NodeAdmitted) and event.node in requested:
            seen["replace"].append(event.time - requested.pop(event.node))
        elif isinstance(event, ev.NodesPlaced):
            placed = event.time
        elif isinstance(event, ev.StateRestored) and event.rung == "storage":
            seen["restart"].append(event.time - placed)
        elif isinstance(event, ev.CheckpointSaved) and event.stall_seconds is not None:
            seen.setdefault("save", []).append(event.stall_seconds)
    return {key: max(median(values), 0.0) for key, values in seen.items() if values}
