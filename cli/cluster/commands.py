"""The options and help of govern, submit, queue, claim and release."""

from pathlib import Path
from typing import Annotated

import typer

from regrow.cli.common.options import (
    AsJson,
    Fresh,
    JobFile,
    NewName,
    Nodes,
    Resume,
    StartFrom,
    given,
)

Team = Annotated[str | None, typer.Option(help="Whose quota it counts against.")]
Priority = Annotated[str | None, typer.Option(help="A number, or a class of the cluster.")]
ClaimName = Annotated[str, typer.Argument(metavar="NAME", help="The claim's name.")]


def govern(file: Annotated[Path, typer.Argument(metavar="CLUSTER.yaml")]) -> None:
    """Keep a pool of checked nodes, and share it among the jobs that are submitted."""
    from regrow.cli.cluster.govern import run_governor

    run_governor(file)


def submit(
    file: JobFile,
    name: NewName = None,
    nodes: Nodes = None,
    team: Team = None,
    priority: Priority = None,
    resume: Resume = False,
    fresh: Fresh = False,
    start_from: StartFrom = None,
) -> None:
    """Add a job to the shared cluster's queue, and return."""
    from regrow.cli.cluster.submit_and_claim import submit_job

    overrides = given(name=name, nodes=nodes, team=team, priority=priority)
    submit_job(file, overrides, resume=resume, fresh=fresh, start=start_from)


def queue(as_json: AsJson = False) -> None:
    """Show use and borrowing by team, and what each waiting job lacks."""
    from regrow.cli.cluster.submit_and_claim import print_queue

    print_queue(as_json=as_json)


def claim(
    name: ClaimName,
    nodes: Annotated[int, typer.Option(min=1, help="How many.")],
    team: Team = None,
    priority: Priority = None,
    wait: Annotated[bool, typer.Option("--wait", help="Until it has the nodes.")] = False,
) -> None:
    """Take nodes of the shared cluster for another workload, and print their machines."""
    from regrow.cli.cluster.submit_and_claim import claim_nodes

    claim_nodes(name, nodes, team, priority, wait=wait)


def release(name: ClaimName) -> None:
    """Give a claim's nodes back to the shared cluster."""
    from regrow.cli.cluster.submit_and_claim import release_claim

    release_claim(name)
