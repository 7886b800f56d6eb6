"""The options of `regrow plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _option(group: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=group, **more)


_JOB, _FAULTS, _FORMULA, _SIMULATION = "The job", "Its faults", "The formula", "The simulation"
Text = str | None


def plan(
    context: typer.Context,
    nodes: Annotated[Text, _option(_JOB, "N[,N...]", "Several make a table.")] = None,
    gpu_hours: Annotated[Text, _option(_JOB, "H", "The work, with no fault.")] = None,
    days: Annotated[Text, _option(_JOB, "D", "The same, in days at this size.")] = None,
    gpus_per_node: Annotated[
        int | None, _option(_JOB, "N", "By default 8.", min=1, max=1024)
    ] = None,
    gpu_hour_price: Annotated[Text, _option(_JOB, "DOLLARS", "By default 5.")] = None,
    failure_rate: Annotated[
        Text, _option(_FAULTS, "RATE[,RATE...]", "For each node-hour: 0.05% or 0.0005.")
    ] = None,
    restarts: Annotated[
        int | None,
        _option(_FAULTS, "N", "Estimate the rate from an earlier run's.", min=1, max=10**9),
    ] = None,
    hours: Annotated[Text, _option(_FAULTS, "H", "How long that run lasted.")] = None,
    trace: Annotated[Path | None, _option(_FAULTS, "FILE", "Simulate this history.")] = None,
    trace_nodes: Annotated[
        int | None,
        _option(_FAULTS, "N", "The size of the traced or earlier cluster.", min=1, max=100_000),
    ] = None,
    refill: Annotated[
        bool,
        typer.Option(
            "--refill", help="A trace's servers are replaced, not awaited.", rich_help_panel=_FAULTS
        ),
    ] = False,
    job: Annotated[Text, _option(_FAULTS, "NAME", "Simulate its faults and its times.")] = None,
    downtime: Annotated[Text, _option(_FORMULA, "TIME", "For each fault, such as 40m.")] = None,
    versus: Annotated[Text, _option(_FORMULA, "TIME", "Another downtime, such as 280m.")] = None,
    simulate: Annotated[
        bool,
        typer.Option(
            "--simulate", help="Recommend spares and an interval.", rich_help_panel=_SIMULATION
        ),
    ] = False,
    detect: Annotated[Text, _option(_SIMULATION, "TIME", "Until a fault is found.")] = None,
    replace: Annotated[Text, _option(_SIMULATION, "TIME", "Until a new node is ready.")] = None,
    resume: Annotated[Text, _option(_SIMULATION, "TIME", "From a live peer.")] = None,
    restart: Annotated[Text, _option(_SIMULATION, "TIME", "From a checkpoint.")] = None,
    save: Annotated[Text, _option(_SIMULATION, "TIME", "The stall for a checkpoint.")] = None,
    from_storage: Annotated[
        Text, _option(_SIMULATION, "PERCENT", "Of faults, those that no peer can heal.")
    ] = None,
    spares: Annotated[
        int | None, _option(_SIMULATION, "N", "In place of the best.", min=0, max=10_000)
    ] = None,
    checkpoint_every: Annotated[Text, _option(_SIMULATION, "TIME", "In place of the best.")] = None,
    min_nodes: Annotated[
        int | None, _option(_SIMULATION, "N", "The job is elastic, down to this size.", min=1)
    ] = None,
    seed: Annotated[int | None, _option(_SIMULATION, "N", "By default 0.")] = None,
    plot: Annotated[Path | None, _option(_SIMULATION, "FILE", "A .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate what faults will cost a job, and recommend its spares and checkpoint interval.

    regrow plan --nodes 256 --failure-rate 0.05% --gpu-hours 10M --downtime 40m --versus 280m

    regrow plan --nodes 256 --failure-rate 0.05% --days 30 --simulate
    """
    from regrow.cli.plan.output import print_plan
    from regrow.cli.plan.request import read_request

    print_plan(read_request(context.params), as_json=as_json)
