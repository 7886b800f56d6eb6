"""Reads a fault trace: InfiniteHBD's JSON, Bamboo's CSV, or a job's journal."""

import csv
import heapq
import io
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field, TypeAdapter, ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model
from regrow.core.common.units import whole_number
from regrow.core.config.parsing import json_value
from regrow.core.goodput.ledger import LedgerBuilder
from regrow.core.job.events import JobStarted
from regrow.core.planner import history
from regrow.core.planner.formula import DAY
from regrow.core.planner.history import Trace
from regrow.core.planner.simulation import SimulatedFault
from regrow.infra.state import journal
from regrow.infra.system import files

_FORMS = (
    "A trace is a JSON list of fault_start and fault_end events, lines of "
    "`milliseconds,add|remove,node`, or a job's journal.jsonl."
)
_MAX_YEARS = 30
_MAX_MIB = 64


class _Entry(Model):
    node_id: str | int
    event_time: float = Field(ge=0, allow_inf_nan=False)  # in days
    event_type: Literal["fault_start", "fault_end"]


def read(path: Path) -> Trace:
    """Read a trace file in any of the three formats."""
    text = files.read_text(path, "the trace", _MAX_MIB)
    first = text.lstrip().partition("\n")[0]
    try:
        if first.startswith("{") and '"job_started"' in first:
            trace = _from_journal(text)
        else:
            trace = (
                _from_fault_events(text)
                if first.startswith(("[", "{"))
                else _from_capacity_changes(text)
            )
    except ValueError as error:
        raise BadInput(f"--trace: {path}, {error}. {_FORMS}") from None
    if trace.seconds > _MAX_YEARS * 365 * DAY:
        raise BadInput(
            f"--trace: {path} lasts more than {_MAX_YEARS} years. Its times must count from "
            "its start: in days in JSON, and in milliseconds in CSV."
        )
    if not (trace.failures and trace.seconds):
        raise BadInput(f"--trace: {path} has no fault to learn from. Give a --failure-rate.")
    return trace


def _from_journal(text: str) -> Trace:
    events = []
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                json_value(line)
                events.append(journal.parse(line.encode()))
        except ValueError as error:
            if number < len(lines):  # the last may have been cut short by a crash
                raise ValueError(f"line {number}: {error}") from None
    if not (events and isinstance(events[0], JobStarted)):
        raise ValueError("line 1: is not the start of a job")
    try:
        return history.trace_of(LedgerBuilder(events).build())
    except (LookupError, AssertionError, ArithmeticError, AttributeError):
        raise ValueError(
            "its events do not fit together, as if lines were lost or edited"
        ) from None


def _from_fault_events(text: str) -> Trace:
    try:
        entries = TypeAdapter(list[_Entry]).validate_python(json_value(text))
    except ValidationError as error:
        detail = error.errors()[0]
        where = [f"event {part + 1}" if isinstance(part, int) else part for part in detail["loc"]]
        raise ValueError(": ".join([*where[:2], detail["msg"]])) from None
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    servers: dict[str, int] = {}
    begun: dict[int, deque[float]] = defaultdict(deque)
    faults, end = [], max((one.event_time for one in entries), default=0) * DAY
    for entry in sorted(entries, key=lambda one: (one.event_time, one.event_type == "fault_end")):
        server = servers.setdefault(_name(str(entry.node_id)), len(servers))
        time = entry.event_time * DAY
        if entry.event_type == "fault_start":
            begun[server].append(time)
        else:  # with no start, it began before the trace did
            start = begun[server].popleft() if begun[server] else 0.0
            faults.append(SimulatedFault(start, server, time - start))
    faults += [
        SimulatedFault(start, server, end - start) for server in begun for start in begun[server]
    ]
    return Trace(history.without_overlaps(faults), len(servers), end, complete=False)


def _from_capacity_changes(text: str) -> Trace:
    """Give each added node the lowest free slot. A slot is down while it has no node."""
    slots: dict[str, int] = {}
    free: list[tuple[int, float]] = []  # with the time at which each was left
    changes, faults, total, vacant = _changes(text), [], 0, 0
    begin, end = (changes[0][0], changes[-1][0]) if changes else (0, 0)
    for time, line, kind, node in changes:
        if (kind == "add") == (node in slots):
            raise ValueError(
                f"line {line}: {node!r:.40} is {'already' if kind == 'add' else 'not'} there"
            )
        if kind == "remove":
            heapq.heappush(free, (slots.pop(node), time - begin))
            continue
        slots[node], left = heapq.heappop(free) if free else (total, 0.0)
        if slots[node] < total or time > begin:
            faults.append(SimulatedFault(left, slots[node], time - begin - left))
        vacant += slots[node] == total and time > begin
        total = max(total, slots[node] + 1)
    faults += [SimulatedFault(left, slot, end - begin - left) for slot, left in free]
    return Trace(history.without_overlaps(faults), total, end - begin, vacant=vacant)


def _changes(text: str) -> list[tuple[float, int, str, str]]:
    changes: list[tuple[float, int, str, str]] = []
    separator = re.search(r"([,;\t])[ \xa0\"]*(?i:add|remove)\b", text)
    for line, row in _rows(text, separator[1] if separator else ","):
        time, kind, node, *_ = [*row, "", "", ""]
        is_change = time[:1].isdigit() or kind.lower() in ("add", "remove")
        if separator and not (changes or is_change):
            _check_heading(line, row)
        elif time or kind or node:
            if kind.lower() not in ("add", "remove") or not node:
                raise ValueError(f"line {line}: {','.join(row)!r:.60} is no change of capacity")
            if (milliseconds := whole_number(time)) is None or milliseconds < 0:
                raise ValueError(
                    f"line {line}: {time!r:.30} must be a whole number of milliseconds, with "
                    "nothing between its thousands"
                )
            changes.append((milliseconds / 1000, line, kind.lower(), _name(node)))
    return sorted(changes)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    rows, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in rows:
            if any("\n" in cell for cell in row[:3]):
                raise csv.Error("a quote is still open at its end")
            yield line, [cell.strip() for cell in row]
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}") from None


def _check_heading(line: int, row: list[str]) -> None:
    for name, times in Counter(filter(None, row)).most_common(1):
        if times > 1:
            raise ValueError(f"line {line}: has the duplicate heading {name!r:.40}. Rename one")


def _name(node: str) -> str:
    return unicodedata.normalize("NFC", node.strip())
