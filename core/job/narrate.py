"""Turns each event into a sentence, for the terminal and for Prefect's log."""

from collections.abc import Callable
from typing import Any

from regrow.core.common.units import count, format_seconds
from regrow.core.job import events as ev
from regrow.core.job import fault_signs


def format_recovery_times(event: ev.Recovered) -> str:
    """Format how long a recovery took, in all and in each phase."""
    stages = {
        "detect": event.detect_seconds,
        "replace": event.replace_seconds,
        "resume": event.resume_seconds,
    }
    each = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in stages.items())
    return f"{format_seconds(sum(stages.values()))} ({each})"


def _recovered(event: ev.Recovered) -> str:
    if event.steps_redone is None:  # whether that has healed it, only the script knows
        return f"incident {event.incident}: {event.reason} after {format_recovery_times(event)}"
    redone = count(event.steps_redone, "step")
    times = format_recovery_times(event)
    return f"incident {event.incident} healed in {times}: {event.reason}; {redone} redone"


def size_change(before: int, nodes: int) -> str:
    """Describe a resize, as in "from 2 to 3 nodes"."""
    return f"from {before} to {count(nodes, 'node')}" if before != nodes else "to other nodes"


def _resized(event: ev.Resized) -> str:
    verb = "grew" if event.nodes > event.before else "shrank"
    text = f"{'moved' if event.nodes == event.before else verb} "
    text += size_change(event.before, event.nodes)
    text += "" if event.step is None else f" after step {event.step}"
    text += "" if event.seconds is None else f" in {format_seconds(event.seconds)}"
    redone = "" if event.steps_redone is None else f"; {count(event.steps_redone, 'step')} redone"
    return f"{text}: {event.reason}{redone}"


def _warned(event: ev.NodeWarned) -> str:
    sooner = "" if event.deadline is None else ", or before its time is up"
    when = "as soon as it can go" if event.signalled else f"once another node is ready{sooner}"
    repair = f"it is {_REPAIRS[event.repair]} {when}"
    return f"{event.node} {event.reason}; {repair}"


def _checked(event: ev.NodeChecked) -> str:
    faults = [f"{p.name} {p.result} ({p.detail})" for p in event.probes if p.result != "passed"]
    return f"{event.node} checked with {event.peer}: {', '.join(faults) or 'no probe failed'}"


def _saved(event: ev.CheckpointSaved) -> str:
    text = f"step {event.step} saved in {format_seconds(event.seconds)} to {event.path}"
    return text + (f"; every {format_seconds(event.auto_seconds)}" if event.auto_seconds else "")


_REPAIRS = {"reboot": "rebooted", "replace": "replaced", "release": "given back"}
_SENTENCES: dict[type[ev.Event], Callable[[Any], str]] = {
    ev.JobStarted: lambda e: f"job {e.name} on {count(e.nodes, 'node')}: {e.reason}",
    ev.TakenOver: lambda e: f"job taken over: {e.reason}",
    ev.FlowLinked: lambda e: f"Prefect run: {e.url}",
    ev.NodeRequested: lambda e: f"{e.node} requested: {e.reason}",
    ev.NodeDelayed: lambda e: f"{e.node} is waited for: {e.reason}",
    ev.NodeLaunched: lambda e: f"{e.node} is {e.machine or 'started'} ({e.detail})",
    ev.NodeRecalled: lambda e: (
        f"{e.node}'s machine has lately had {count(e.reboots, 'reboot')} "
        f"and {count(len(e.hangs), 'hang')}. Last, {e.last}"
    ),
    ev.NodeJoined: lambda e: f"{e.node} connected from {e.host}, pid {e.pid}",
    ev.NodeChecked: _checked,
    ev.NodeAdmitted: lambda e: f"{e.node} passed its check: {e.reason}",
    ev.SpareWarming: lambda e: f"{e.node} is a spare: {e.reason}",
    ev.ScriptLoaded: lambda e: f"{e.node} loaded the script in {format_seconds(e.seconds)}",
    ev.WarmingFailed: lambda e: f"{e.node} could not load the script ahead of time: {e.error}",
    ev.NodeWarned: _warned,
    ev.SignalSeen: lambda e: f"{e.node} reports {e.cause}: {e.evidence}",
    ev.NodeRetired: lambda e: f"{e.node} leaves the job: it {e.reason}",
    ev.NodeRebooted: lambda e: f"{e.node} is being rebooted",
    ev.NodeLost: fault_signs.describe,
    ev.NodeReleased: lambda e: f"{e.node} released",
    ev.Waiting: lambda e: f"waiting: {e.reason}",
    ev.ResizePlanned: lambda e: (
        f"{'pausing' if e.pause else 'resizing'} at the end of a step: {e.reason}"
    ),
    ev.RanksPaused: lambda e: (
        "the workers have exited" if e.step is None else f"all ranks paused after step {e.step}"
    ),
    ev.SaveRequested: lambda e: f"saving: {e.reason}",
    ev.Resized: _resized,
    ev.GenerationStarted: lambda e: f"generation {e.generation} starts {e.reason}",
    ev.WorkersStarted: lambda e: f"{e.node} runs workers {', '.join(map(str, e.pids))}",
    ev.StateRestored: lambda e: e.reason if e.rung == "new" else f"step {e.step}: {e.reason}",
    ev.StepsFlowing: lambda e: f"step {e.step} is done" if e.step else "the workers are running",
    ev.WorkerFailed: fault_signs.describe,
    ev.WorkerReturned: lambda e: f"rank {e.rank} returned from its function",
    ev.WorkerFinished: lambda e: f"rank {e.rank} finished",
    ev.GenerationEnded: lambda e: f"generation {e.generation} ended: {e.reason}",
    ev.Diagnosed: lambda e: f"fault: {e.reason}",
    ev.Recovered: _recovered,
    ev.CheckpointSaved: _saved,
    ev.CheckpointFailed: lambda e: (
        f"step {e.step} could not be saved: {e.error}"
        + (". It is held, and the save is tried again" if e.stage == "retrying" else "")
        + (f". It is in {e.kept_in} instead" if e.kept_in else "")
    ),
    ev.StopRequested: lambda e: f"{'stopping at once' if e.force else 'stopping'}: {e.reason}",
    ev.JobEnded: lambda e: f"{e.outcome}{f' at step {e.step}' if e.step else ''}: {e.reason}",
}


def narrate(event: ev.Event) -> str:
    """Return the sentence for an event."""
    if sentence := _SENTENCES.get(type(event)):
        return sentence(event)
    assert isinstance(event, ev.Decision)
    return event.reason
