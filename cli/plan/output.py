"""Runs the study that `regrow plan` was asked for, and prints the results."""

import json
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence

from regrow.cli.common.terminal_text import format_table
from regrow.cli.plan.request import PlanRequest
from regrow.core.common.text import printable
from regrow.core.common.units import count, format_money, format_seconds
from regrow.core.goodput.summary import format_node_hours
from regrow.core.planner.formula import DAY, Estimate
from regrow.core.planner.option_values import format_rate
from regrow.core.planner.study import ScenarioOutcome, Study, StudyInput, StudyResult

_MAX_PROCESSES = 8
_MIN_SAVING_SHOWN = 0.01


def print_plan(request: PlanRequest, *, as_json: bool) -> None:
    """Print a request's estimates and simulation, and write its plot."""
    question = request.question
    found = _study(question) if question else None
    if as_json:
        print(json.dumps(_as_json(request, found), indent=2))
    else:
        many = len(request.estimates) > 1
        lines = [*request.notes, *(_tables(request) if many else _estimate(request))]
        lines += _simulation(request, question, found) if question and found else []
        print(printable("\n".join(lines)), flush=True)
    if found and request.plot:
        from regrow.cli.plan.plot import plot

        plot(found, request.plot)


def _study(question: StudyInput) -> StudyResult:
    processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    quiet = [signal.SIGINT, signal.SIG_IGN]
    with multiprocessing.get_context("fork").Pool(processes, signal.signal, quiet) as pool:
        return Study(question, pool.imap).answer()


def _as_json(request: PlanRequest, found: StudyResult | None) -> object:
    estimates = [one.model_dump(mode="json") for one in request.estimates]
    if not found:
        return estimates if estimates[1:] else estimates[0]
    assumptions = {name: one._asdict() for name, one in request.assumptions.items()}
    simulation = {"assumptions": assumptions, **found.model_dump(mode="json")}
    return estimates[0] | {"notes": request.notes, "simulation": simulation}


def _days(days: float) -> str:
    return f"{days:,.0f} days" if abs(days) >= 10 else format_seconds(abs(days) * DAY)


def _money(amount: float) -> str:
    """Format dollars more finely than elsewhere, as scenarios may differ by under a percent."""
    return f"${amount / 1e6:,.2f}M" if amount >= 1e6 else format_money(amount)


def _estimate(request: PlanRequest) -> Iterator[str]:
    [one], downtime, versus = request.estimates, request.downtime, request.versus
    fail = f"{count(one.nodes, 'node')} at {format_rate(one.failure_rate)} for each node-hour"
    yield f"{fail}: a fault every {format_seconds(one.mtbf_hours * 3600)} (MTBF)."
    for down, days, lost in [
        (downtime, one.days, one.days_lost),
        (versus, one.versus_days, one.versus_days_lost),
    ]:
        if down is not None and days is not None and lost is not None:
            takes = f"the job takes {_days(days)}, of which it loses {_days(lost)}"
            yield f"At {_duration(down)} a fault, {takes}."
    if (percent := one.time_saved_percent) is not None:
        gains = [f"{abs(percent):.1f}% of the time"]
        gains += [_days(abs(one.days_saved))] if one.days_saved else []
        gains += [format_money(abs(one.cost_saved))] if one.cost_saved else []
        yield f"The first {'saves' if percent >= 0 else 'costs'} {', or '.join(gains)}."
    if one.days is None and not request.question:
        yield "For its days and cost, give --downtime and --gpu-hours, or --simulate."


def _duration(seconds: float) -> str:
    if 60 <= seconds < DAY and seconds % 30 == 0 and seconds != 90:
        return f"{seconds / 60:g} min"
    return f"{seconds:g} s" if seconds < 120 and seconds % 1 == 0 else format_seconds(seconds)


def _tables(request: PlanRequest) -> Iterator[str]:
    def hours(mtbf: float) -> str:
        return f"{math.ceil(round(mtbf, 6)):,}" if mtbf >= 2 else f"{mtbf:.2g}"

    down = _duration(request.downtime or 0)
    both = f"{down} against {_duration(request.versus or 0)} a fault"
    yield from _table(request.estimates, "mtbf_hours", "MTBF in hours, rounded up", hours)
    yield from _table(request.estimates, "days", f"Days, at {down} a fault", "{:,.1f}".format)
    yield from _table(
        request.estimates, "time_saved_percent", f"Time saved, {both}", "{:.0f}%".format
    )
    yield from _table(request.estimates, "cost_saved", f"Cost saved, {both}", format_money)


def _table(
    estimates: Sequence[Estimate], key: str, title: str, show: Callable[[float], str]
) -> Iterator[str]:
    if getattr(estimates[0], key) is None:
        return
    cells = {(one.failure_rate, one.nodes): getattr(one, key) for one in estimates}
    rates, sizes = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    rows = [[format_rate(rate), *(show(cells[rate, size]) for size in sizes)] for rate in rates]
    yield from [title, format_table(["RATE / NODES", *map(str, sizes)], rows), ""]


def _simulation(request: PlanRequest, question: StudyInput, found: StudyResult) -> Iterator[str]:
    inputs = [
        [
            f"--{name.replace('_', '-')}",
            f"{value:.1%}" if name == "from_storage" else _duration(value),
            source,
        ]
        for name, (value, source) in request.assumptions.items()
    ]
    yield f"\n{format_table(['INPUT', 'VALUE', 'FROM'], inputs)}"
    faults = f"{found.faults_per_run:,.{0 if found.faults_per_run >= 10 else 1}f} faults"
    work = format_seconds(question.work_seconds)
    runs, faults = count(found.runs, "run"), faults + " on average" * (found.runs > 1)
    yield f"\nSimulated: {runs} of {work}, with {faults}, the same for every row."
    priced = question.node_hour_price is not None
    header = ["WAY", "SPARES", "ELASTIC", "SAVE EVERY", "GOODPUT", "DOWN", "REDONE", "SAVING"]
    header += ["TAKES", "COST" if priced else "NODE-HOURS"]
    yield format_table(header, [_row(one) for one in found.cases])
    yield "Nodes also fail while the job is down, which the formula leaves out."
    best = found.recommended
    if best.days is None or best.node_hours is None:
        yield "\nFaults come faster than they are healed, so the job would never end."
        return
    elastic = f", elastic down to {count(best.min_nodes, 'node')}" if best.min_nodes else ""
    every = _duration(best.checkpoint_seconds)
    lead = "As stated" if question.spares is not None and question.every else "Recommended"
    yield f"\n{lead}: {count(best.spares, 'spare')}{elastic}, and a checkpoint every {every}."
    if question.spares is None and best.spares == question.nodes:
        yield "That is one spare for each node, the most that is tried. More may be better still."
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        "goodput": ("Goodput", "{:.1%}".format),
        "days": ("Takes", lambda days: format_seconds(days * DAY)),
        "cost" if priced else "node_hours": (
            ("Cost", _money) if priced else ("Node-hours", format_node_hours)
        ),
    }
    for key, (label, show) in shown.items():
        spread = " to ".join(map(show, found.range[key] or ())) or "some runs would never end"
        yield f"  {label:<11}{show(getattr(best, key))} ({spread})"
    yield f"From {found.range_runs} runs. 8 in 10 fall within the ranges, if the inputs are right."
    cheapest = min(found.cases, key=lambda one: one.node_hours or math.inf)
    fixed_size = min(one.node_hours or math.inf for one in found.by_spares)
    saved = 1 - (cheapest.node_hours or fixed_size) / fixed_size
    if cheapest.min_nodes and not best.min_nodes and saved >= _MIN_SAVING_SHOWN:
        yield f"An elastic job would cost {saved:.0%} less: add --min-nodes {cheapest.min_nodes}."


def _row(one: ScenarioOutcome) -> list[object]:
    shares = [f"{share:.1%}" for share in (one.goodput, one.down, one.redone, one.saving)]
    bill = one.node_hours and format_node_hours(one.node_hours)
    return [
        one.way,
        one.spares,
        f"from {one.min_nodes}" if one.min_nodes else "no",
        _duration(one.checkpoint_seconds),
        *shares,
        format_seconds(one.days * DAY) if one.days else "for ever",
        _money(one.cost) if one.cost is not None else bill or "",
    ]
