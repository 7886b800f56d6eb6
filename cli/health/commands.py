"""The options and help of fault, diagnose and check."""

from pathlib import Path
from typing import Annotated

import typer

from regrow.cli.common.options import AsJson, Name


def fault(
    name: Name,
    kind: Annotated[
        str,
        typer.Argument(
            help="kill-worker, kill-node, freeze-worker, freeze-node, cut-node, gpu-error, "
            "hang, slow-node, nan or flip-bits."
        ),
    ],
    node: Annotated[
        str | None, typer.Option(metavar="ID", help="By default the last active one.")
    ] = None,
) -> None:
    """A fire drill: break a running job for real, and tell its controller nothing."""
    from regrow.infra.jobs import drills
    from regrow.infra.state.home import JobFolder

    print(drills.inject(JobFolder.existing(name), kind, node))


def diagnose(
    file: Annotated[str, typer.Argument(metavar="FILE|-", help="A kernel's or a worker's log.")],
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Apply this job's health.signals.")
    ] = None,
    each: Annotated[bool, typer.Option("--each", help="Every signal, as it comes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a log calls for: ignore, restart, reboot, replace or fail."""
    from regrow.cli.health.diagnose import diagnose_log

    diagnose_log(file, job, each=each, as_json=as_json)


def check(
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Apply this job's health.checks.")
    ] = None,
    seconds: Annotated[
        str | None, typer.Option(metavar="N", help="Of stress. By default 5 on GPUs, else 0.1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put this machine through the checks that a node must pass.

    Exit code: 0 passed or doubtful, 1 failed, 2 bad input.
    """
    from regrow.cli.health.check import check_this_machine

    raise typer.Exit(check_this_machine(job, seconds, as_json=as_json))
