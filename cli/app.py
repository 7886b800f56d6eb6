"""The Typer application, with every command in the order of `regrow --help`.

A command imports its implementation only when it runs, so that the command line starts without
torch or Prefect. A command's docstring is its help text.
"""

from collections.abc import Callable
from typing import Annotated

import typer

from regrow.cli.checkpoint.commands import checkpoints, export
from regrow.cli.cluster.commands import claim, govern, queue, release, submit
from regrow.cli.deploy.commands import lifecycle, retrain, schedule, send, serve, stack, unschedule
from regrow.cli.health.commands import check, diagnose, fault
from regrow.cli.jobs.commands import (
    RunCommand,
    demo,
    down,
    launch,
    run,
    scale,
    stop,
    ui,
    validate,
    verify,
)
from regrow.cli.plan.command import plan
from regrow.cli.report.command import report
from regrow.cli.status.commands import events, logs, metrics, status

app = typer.Typer(
    help="Self-healing PyTorch training. Start with `regrow demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"regrow {version('regrow')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _add(*commands: Callable[..., None]) -> None:
    for command in commands:
        app.command()(command)


_add(demo)
app.command(cls=RunCommand)(run)
_add(launch, validate, verify, status, events, logs, report, plan, metrics)
_add(checkpoints, export, stop)
app.command(context_settings={"ignore_unknown_options": True})(scale)  # so that -1 is a number
_add(fault, diagnose, check, ui, down)
_add(govern, submit, queue, claim, release)
_add(serve, retrain, schedule, unschedule, send, stack, lifecycle)
