"""The options and help of serve, retrain, schedule, unschedule, send, stack and lifecycle."""

from pathlib import Path
from typing import Annotated

import typer

from regrow.cli.common.options import (
    Fresh,
    JobFile,
    Name,
    NewName,
    Nodes,
    Resume,
    Spares,
    StartFrom,
    given,
)


def serve(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default the last one used.")
    ] = None,
) -> None:
    """Keep a Prefect server, the work pool `regrow` and a worker running."""
    from regrow.cli.deploy.serve_and_schedule import serve_deployments

    serve_deployments(port)


def retrain(
    file: JobFile,
    force: Annotated[bool, typer.Option("--force", help="Although nothing has changed.")] = False,
) -> None:
    """Retrain now if the data has changed, and promote the new model if it is better."""
    from regrow.cli.deploy.serve_and_schedule import retrain_now

    retrain_now(file, force=force)


def schedule(
    file: JobFile,
    cron: Annotated[str, typer.Option(metavar="EXPR", help='Such as "0 3 * * *".')],
    timezone: Annotated[str | None, typer.Option(help="By default UTC.")] = None,
    send: Annotated[
        bool, typer.Option("--send", help="The worker is on a controller host.")
    ] = False,
) -> None:
    """Retrain on a schedule, as a Prefect deployment."""
    from regrow.cli.deploy.serve_and_schedule import schedule_retraining

    schedule_retraining(file, cron, timezone, send=send)


def unschedule(name: Name) -> None:
    """Delete a job's retraining deployment."""
    from regrow.cli.deploy.serve_and_schedule import unschedule_retraining

    unschedule_retraining(name)


def send(
    file: JobFile,
    name: NewName = None,
    nodes: Nodes = None,
    spares: Spares = None,
    resume: Resume = False,
    fresh: Fresh = False,
    start_from: StartFrom = None,
) -> None:
    """Send an AWS job with its folder to the controller host at PREFECT_API_URL, and start it."""
    from regrow.cli.deploy.serve_and_schedule import send_job
    from regrow.infra.jobs import specs

    spec = specs.from_file(file, given(name=name, nodes=nodes, spares=spares))
    send_job(spec, given(resume=resume, fresh=fresh, start_from=start_from))


def stack(
    bucket: Annotated[str, typer.Option(help="An S3 bucket that exists.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write it.")] = Path(
        "regrow-stack.yaml"
    ),
) -> None:
    """Write the CloudFormation template for a controller host, and upload this build for it."""
    from regrow.cli.deploy.stack_and_lifecycle import write_stack

    write_stack(bucket, output)


def lifecycle(file: JobFile) -> None:
    """Print the script that the nodes of an existing HyperPod cluster must run."""
    from regrow.cli.deploy.stack_and_lifecycle import print_lifecycle

    print_lifecycle(file)
