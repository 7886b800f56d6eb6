"""Puts the ledger into sentences: what broke, for how long, at what cost, and what to change."""

from collections.abc import Iterator
from typing import NamedTuple

from regrow.core.common.text import one_line
from regrow.core.common.units import count, format_money, format_seconds
from regrow.core.goodput.incidents import IncidentRecord
from regrow.core.goodput.ledger import PARTS, GoodputLedger
from regrow.core.goodput.spans import Part


class PartStyle(NamedTuple):
    """The label and colour of one part of the ledger."""

    label: str
    colour: str


PART_STYLES: dict[Part, PartStyle] = {
    "kept": PartStyle("Kept steps", "#3f9e73"),
    "start_up": PartStyle("Start-up and wind-down", "#aab3be"),
    "detect": PartStyle("Detect", "#d43d3d"),
    "replace": PartStyle("Replace", "#f08a24"),
    "resume": PartStyle("Resume", "#f2cb45"),
    "redone": PartStyle("Redone work", "#a349a4"),
    "checkpoint": PartStyle("Checkpoint stall", "#8a6a4f"),
    "resize": PartStyle("Resize", "#2f66c8"),
    "waiting": PartStyle("Waiting", "#39414d"),
    "idle_spares": PartStyle("Idle spares", "#8fd0ee"),
}
TIER_LABELS = {
    "in-process": "in-process, from a live peer",
    "memory": "memory, from a snapshot",
    "storage": "storage, from a checkpoint",
    "new": "none, so from step 0",
}
_CAUSES = {"nonfinite": "NaN or Inf", "node_silent": "node fell silent"}
_OWN_CAUSES = ("script_error", "out_of_memory", "log_rule", "bad_input")
_WORTH_FIXING = 0.01
_SNAPSHOT_BUDGET = 0.06
# In a shorter job, a spare that was never needed says nothing.
_LONG_ENOUGH_SECONDS = 6 * 3600


def cause_in_words(cause: str | None) -> str:
    """Return a cause's name for the user."""
    return _CAUSES.get(cause or "", (cause or "not yet known").replace("_", " "))


def culprit_of(incident: IncidentRecord) -> str:
    """Name the nodes at fault in an incident, or say that there are none."""
    more = f" and {len(incident.culprits) - 3} more" if len(incident.culprits) > 3 else ""
    nobody = "the job itself" if incident.cause in _OWN_CAUSES else "no node"
    return ", ".join(incident.culprits[:3]) + more or nobody


def format_node_hours(hours: float) -> str:
    """Format node-hours with as many decimals as their size needs."""
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2f}" if hours >= 1 else f"{hours:.4f}"


def summary(ledger: GoodputLedger) -> list[str]:
    """Return the sentences that open a job's report."""
    return [_outcome(ledger), *_failures(ledger), _goodput(ledger), _cost(ledger)]


def _outcome(ledger: GoodputLedger) -> str:
    step = f" at step {ledger.step:,}" if ledger.step else ""
    over = ledger.state in ("succeeded", "failed", "stopped")
    text = f"{ledger.name} {'has' if over else 'is'} {ledger.state}{step}, "
    text += f"after {format_seconds(ledger.wall_seconds)}"
    if ledger.stopped_seconds >= 1:
        text += f" (not counting {format_seconds(ledger.stopped_seconds)} between runs)"
    reason = ledger.reason or ("its controller is gone" if over else "")
    if reason and reason != "every worker finished":
        text += f": {one_line(reason, 400).rstrip('.')}"
    return f"{text}."


def _failures(ledger: GoodputLedger) -> Iterator[str]:
    if ledger.overdue_seconds:
        yield f"No step has ended for {format_seconds(ledger.overdue_seconds)}."
    if ledger.unattended_seconds:
        idle = format_seconds(ledger.unattended_seconds)
        yield f"After a run had failed or lost its controller, it stood for {idle} until the next."
    if not (incidents := ledger.incidents):
        had_trouble = (
            ledger.unattended_seconds or ledger.overdue_seconds or ledger.state == "failed"
        )
        yield "No node or worker has been found at fault." if had_trouble else "Nothing broke."
        return
    causes = [f"{cause_in_words(one)}: {n}" for one, n in ledger.failures_by_cause.items()]
    down = f"{count(len(incidents), 'incident')} ({', '.join(causes)})"
    least = "" if ledger.knows_steps else "at least "
    yield f"It was down for {least}{format_seconds(ledger.down_seconds)} in {down}."
    if lost := [one.steps_redone for one in incidents if one.own_loop and one.steps_redone]:
        yield f"Its restarts went back by {count(sum(lost), 'step')} in all."
    worst = max(incidents, key=lambda one: (one.ended or ledger.ended) - one.began)
    lasted = format_seconds(max((worst.ended or ledger.ended) - worst.began, 0))
    which = f"The longest, number {worst.number}," if incidents[1:] else "That"
    took = "has so far taken" if worst.outcome == "open" else "took"
    yield f"{which} {took} {lasted}: {one_line(worst.reason, 300).rstrip('.')}."


def _goodput(ledger: GoodputLedger) -> str:
    if not ledger.knows_steps and ledger.goodput:
        caveat = "the script reports no steps, so all the time in which it ran counts as kept"
        return f"Goodput is at most {ledger.goodput:.1%}: {caveat}."
    most = max(PARTS[1:], key=lambda part: ledger.seconds[part])
    loss = f"{PART_STYLES[most].label.lower()}, with {format_seconds(ledger.seconds[most])}"
    return f"Goodput is {ledger.goodput:.1%}. The largest loss is {loss}."


def _cost(ledger: GoodputLedger) -> str:
    total = sum(ledger.node_hours.values())
    lost = total - ledger.node_hours["kept"]
    hours = f"{format_node_hours(total)} node-hours"
    if (price := ledger.node_hour_price) is None:
        return f"It has used {hours}, of which {format_node_hours(lost)} made no kept step."
    bill, wasted = format_money(total * price), format_money(lost * price)
    return f"It has cost {bill} for {hours}, of which {wasted} made no kept step."


def advice(ledger: GoodputLedger, spares: int) -> list[str]:
    """Return what to change: the job's own faults first, and then what would save most time."""
    least = _WORTH_FIXING * ledger.wall_seconds
    found = [one for one in _about_time(ledger, spares) if one[0] > least]
    found += _about_faults(ledger, spares)
    return [text for _, text in sorted(found, reverse=True)]


def _about_time(ledger: GoodputLedger, spares: int) -> Iterator[tuple[float, str]]:
    seconds, incidents = ledger.seconds, ledger.incidents
    durations = {part: format_seconds(seconds[part]) for part in PARTS}
    unplaced = sum(
        one.phases.get("replace", (one.ended or ledger.ended) - one.began) for one in incidents
    )
    waited = min(seconds["waiting"] - ledger.unattended_seconds - ledger.overdue_seconds, unplaced)
    more = f"Raise `spares` from {spares}" if spares else "Add `spares: 1`"
    short = f"The job waited {format_seconds(waited)} for nodes after faults."
    yield waited, f"{short} {more}, or let it go on with fewer nodes through `elastic`."
    idle = f"The job stood for {format_seconds(ledger.unattended_seconds)} until it was run again."
    yield ledger.unattended_seconds, f"{idle} Alert on `regrow_state`, or on its Prefect run."
    for tier, key in [("storage", "every"), ("memory", "snapshot_every")]:
        redoing = [one for one in incidents if one.rung == tier and not one.own_loop]
        redoing = [one for one in redoing if one.steps_redone]
        if steps := sum(one.steps_redone or 0 for one in redoing):
            share = steps / sum(one.steps_redone or 0 for one in incidents)
            fell = f"{count(len(redoing), 'incident')} fell to {tier} and redid {steps:,} steps."
            yield share * seconds["redone"], f"{fell} Shorten `checkpoints.{key}`."
    if seconds["checkpoint"] > _SNAPSHOT_BUDGET * ledger.wall_seconds:
        fix = "Lengthen `checkpoints.every` or `checkpoints.snapshot_every`."
        yield (
            seconds["checkpoint"],
            f"Saving held the steps up for {durations['checkpoint']}. {fix}",
        )
    for cause, key in [
        ("hang", "`health.hang_timeout`, or `recovery.heartbeat_timeout` for a stopped worker"),
        ("node_silent", "`recovery.heartbeat_timeout`"),
    ]:
        slow = sum(one.phases.get("detect", 0) for one in incidents if one.cause == cause)
        fix = f"If no healthy pause is that long, shorten {key}."
        yield slow, f"Silent faults took {format_seconds(slow)} to detect. {fix}"
    fix = "Load data at module level, and skip initialisation if `run.resuming`."
    if ledger.protected:
        fix = "Cache what the script's set-up computes, and load no weights if `regrow.resuming()`."
    if ledger.knows_steps and not any(one.own_loop for one in incidents):
        yield seconds["resume"], f"Resuming took {durations['resume']}. {fix}"
    fix = "Ask for fewer sizes, or raise `elastic.scale_up_after` if the job grows by itself."
    yield seconds["resize"], f"Resizing took {durations['resize']}. {fix}"


def _about_faults(ledger: GoodputLedger, spares: int) -> Iterator[tuple[float, str]]:
    incidents = ledger.incidents
    if own := [one for one in incidents if one.cause in _OWN_CAUSES]:
        blame = f"The job itself caused {count(len(own), 'incident')}, which no spare cures."
        yield ledger.wall_seconds, f"{blame} Start with the evidence of number {own[-1].number}."
    if failing := [node for node, times in ledger.failures_by_node.items() if times > 2]:
        yield 0.0, f"Each of these failed three times or more: {', '.join(failing[:8])}."
    if anew := [one for one in incidents if one.own_loop and one.rung == "new"]:
        again = f"The script started again from step 0 in {count(len(anew), 'incident')}."
        yield ledger.seconds["redone"], f"{again} Have it save checkpoints, and resume from them."
    if any(one.own_loop or not ledger.knows_steps for one in incidents):
        yield 0.0, "With `regrow.protect`, a fault costs one step, not all since a checkpoint."
    unused = not any(one.action in ("replace", "reboot") for one in incidents)
    if spares and unused and ledger.wall_seconds > _LONG_ENOUGH_SECONDS:
        idle = f"{format_node_hours(ledger.node_hours['idle_spares'])} node-hours"
        yield 0.0, f"Spares stood idle for {idle}, and none was needed. See `regrow plan`."
