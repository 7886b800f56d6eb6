"""Faults that have happened, and the recovery times that a job has shown."""

from collections.abc import Iterable, Sequence
from itertools import count
from statistics import median
from typing import NamedTuple

from regrow.core import events as ev
from regrow.core.goodput.ledger import Account
from regrow.core.planning.cluster import Fault


class Trace(NamedTuple):
    faults: Sequence[Fault]  # with a server's number for a seat
    servers: int
    seconds: float
    complete: bool = True  # or servers that never failed are missing from `servers`
    knows_falls: bool = False  # its faults say whether the state was lost
    vacant: int = 0  # of its faults, those that are only seats not yet filled at the start

    @property
    def failures(self) -> int:
        return len(self.faults) - self.vacant

    @property
    def rate(self) -> float:
        """For each node-hour."""
        return self.failures / (self.servers * self.seconds / 3600)

    def refilled(self) -> "Trace":
        """The same faults, in a cluster that gets a new node for each."""
        faults = [one._replace(away=0.0) for one in sorted(self.faults)[self.vacant :]]
        return self._replace(faults=faults, vacant=0)


def without_overlaps(faults: Iterable[Fault]) -> list[Fault]:
    """A fault on a server that is already down only keeps it down for longer."""
    merged: list[Fault] = []
    for fault in sorted(faults, key=lambda one: (one.seat, one.time)):
        last = merged[-1] if merged and merged[-1].seat == fault.seat else None
        if last and (fault.time < last.time + last.away or fault.time == last.time):
            merged[-1] = last._replace(away=max(last.away, fault.time + fault.away - last.time))
        else:
            merged.append(fault)
    return sorted(merged)


def trace_of(account: Account) -> Trace:
    """Time in which the job was stopped is left out."""
    ledger, seats = account.ledger, count()
    kept = ledger.seconds["kept"]
    servers = max(round(ledger.node_hours["kept"] * 3600 / kept) if kept else 0, 1)
    faults, elapsed, spans = [], 0.0, [*reversed(account.spans)]
    for story in ledger.incidents:
        while spans and spans[-1].end <= story.began + 1e-6:
            elapsed += spans[-1].end - spans.pop().start
        time = elapsed + (max(story.began - spans[-1].start, 0) if spans else 0)
        of_node = story.action in ("replace", "reboot")
        fell = story.rung == "storage" and not story.own_loop
        faults += [
            Fault(time, next(seats) % servers, 0.0, of_node, fell)
            for _ in range(max(len(story.culprits) * of_node, 1))
        ]
    # A script with its own loop loses its state in every fault.
    knows_falls = ledger.knows_steps and not account.state.progress.own_steps
    return Trace(faults, servers, max(ledger.wall_seconds, 1e-3), knows_falls=knows_falls)


def measured(account: Account, events: Iterable[ev.Event]) -> dict[str, float]:
    """The medians of those timings that the job has shown, by the name of the planner's option."""
    seen: dict[str, list[float]] = {key: [] for key in ("detect", "replace", "resume", "restart")}
    for story in account.ledger.incidents:
        if story.phases:
            seen["detect"].append(story.phases["detect"])
        if story.phases and story.rung in ("in-process", "memory"):
            seen["resume"].append(story.phases["resume"])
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
