"""The options and help of `regrow report`."""

from pathlib import Path
from typing import Annotated

import typer

from regrow.cli.common.options import Name, parsed


def report(
    name: Name,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", help="By default NAME-report.html."),
    ] = None,
    node_hour_price: Annotated[
        str | None, typer.Option(metavar="DOLLARS", help="In place of the job file's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the goodput ledger.")] = False,
) -> None:
    """Write one HTML page: what broke, for how long, what it cost and what to change."""
    from regrow.cli.report.page import write_report
    from regrow.core.common.units import parse_price

    price = parsed("--node-hour-price", node_hour_price, parse_price)
    write_report(name, output, price, as_json=as_json)
