"""The options and help of status, events, logs and metrics."""

from typing import Annotated

import typer

from regrow.cli.common.options import AnyName, AsJson, Name

Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")]


def status(name: AnyName = None, as_json: AsJson = False) -> None:
    """Show one job with its nodes, or list them all."""
    from regrow.cli.status.status import print_status

    print_status(name, as_json=as_json)


def events(name: Name, as_json: AsJson = False, follow: Follow = False) -> None:
    """Print the job's journal, one event a line."""
    from regrow.cli.status.events_and_logs import print_events

    print_events(name, as_json=as_json, follow=follow)


def logs(
    name: Name,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's.")] = None,
    follow: Follow = False,
) -> None:
    """Print the workers' output."""
    from regrow.cli.status.events_and_logs import print_logs

    print_logs(name, rank, follow=follow)


def metrics(name: Name) -> None:
    """Send TensorBoard and MLflow what they have missed of a job that has ended."""
    from regrow.cli.status.metrics import resend_metrics

    raise typer.Exit(resend_metrics(name))
