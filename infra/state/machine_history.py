"""Remembers each machine's faults across the jobs of one home, in a file of JSON lines for each."""

import contextlib
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.core.job.state import JobState
from regrow.infra.state.home import home, make_folder

MEMORY_SECONDS = 7 * 86400.0
What = Literal["lost", "hang", "pause", "reboot"]


class MachineEvent(Model):
    """One line of a machine's history."""

    format: Literal[1] = 1
    time: float
    job: str
    what: What
    reason: str
    place: str = ""  # in the script, of a hang or of a pause that has turned out to be the job's


def _file(machine: str) -> Path:
    return home() / "machines" / f"{quote(machine, safe='')}.jsonl"


def note(state: JobState, event: ev.Event) -> None:
    """Add an event to its machine's history, if it is a fault. `state` already includes it."""
    match event:
        case ev.NodeLost(node=node):
            _append(state, event, node, "lost")
        case ev.NodeRebooted(node=node):
            _append(state, event, node, "reboot")
        case ev.Diagnosed(cause="hang", action="restart", node=str(node)):
            _append(state, event, node, "hang", state.health.hangs[-1].place)
        case ev.TimeoutLengthened(place=place):
            for node in {one.node for one in state.health.hangs if one.place == place}:
                _append(state, event, node, "pause", place)


def _append(state: JobState, event: ev.Event, node: str, what: What, place: str = "") -> None:
    if state.started and (machine := state.nodes[node].machine):
        job, reason = state.started.name, narrate(event)
        entry = MachineEvent(time=event.time, job=job, what=what, reason=reason, place=place)
        with contextlib.suppress(OSError, BadInput):  # the job does not need it
            make_folder(_file(machine).parent, "REGROW_HOME")
            with _file(machine).open("a", encoding="utf-8") as file:
                file.write(entry.model_dump_json() + "\n")


def recall(launched: ev.NodeLaunched, now: float) -> ev.NodeRecalled | None:
    """Return an event with the recent reboots and hangs of a new node's machine, if it has any."""
    entries = []
    with contextlib.suppress(OSError):
        for line in _file(launched.machine).read_bytes().splitlines():
            with contextlib.suppress(ValidationError):  # cut short, or of a later release
                entries.append(MachineEvent.model_validate_json(line))
    recent = [one for one in entries if now < one.time + MEMORY_SECONDS]
    pauses = {one.place for one in recent if one.what == "pause"} - {""}
    recent = [one for one in recent if one.place not in pauses]
    kinds = [one.what for one in recent]
    if not {"reboot", "hang"} & set(kinds):
        return None
    last = next((one for one in reversed(recent) if one.what != "reboot"), recent[-1])
    return ev.NodeRecalled(
        node=launched.node,
        reboots=kinds.count("reboot"),
        hangs=[one.place for one in recent if one.what == "hang"],
        last=f"in the job {last.job}: {last.reason}",
    )
