"""Command-line options that several commands share, and helpers that read their values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from regrow.core.common.errors import BadInput

T = TypeVar("T")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]
AnyName = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A job's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Do not wait for a checkpoint.")]
JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml")]
NewName = Annotated[
    str | None, typer.Option(help="By default the file's stem. Chooses among a manifest's jobs.")
]
Nodes = Annotated[int | None, typer.Option(help="Nodes that train. By default 1.")]
Spares = Annotated[int | None, typer.Option(help="Warm nodes that stand by.")]
Resume = Annotated[bool, typer.Option("--resume", help="Accept a changed command.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set the earlier run aside.")]
StartFrom = Annotated[
    str | None, typer.Option("--from", metavar="CHECKPOINT", help="Its step, folder or S3 URL.")
]


def parsed(flag: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    """Parse an option's text, if it is given.

    A `ValueError` becomes an error that names the flag.
    """
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {text!r:.60} {error}.") from None


def given(**options: object) -> dict[str, object]:
    """Return the options that were given."""
    return {key: value for key, value in options.items() if value is not None}


def is_job_file(word: str) -> bool:
    """Return whether an argument names a job file or a manifest, such as `job.yaml-template`."""
    return bool(re.search(r"(?i)\.(ya?ml|json)([.-](template|tmpl|tpl))?$|\.template$", word))
