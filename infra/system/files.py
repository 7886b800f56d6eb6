"""Finds and reads the text files that users write."""

import glob
import os
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.common.text import decode


def read_text(path: Path, what: str, most_mib: int = 1) -> str:
    """Read a file of bounded size. `what` names it in errors, such as `the job file`."""
    try:
        with path.open("rb") as file:
            data = file.read(most_mib * 2**20 + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {what} {path}: {error.strerror}.") from None
    if len(data) > most_mib * 2**20:
        raise BadInput(
            f"Cannot read {what} {path}: it is larger than {most_mib} MiB. Check that it is the "
            "right file."
        )
    return decode(data, str(path))


def matches(workdir: Path, pattern: str) -> list[str]:
    """Return the files that a path or glob pattern names, as seen from `workdir`."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    if os.path.exists(workdir / pattern):  # noqa: PTH110
        return [pattern]
    return glob.glob(pattern, root_dir=workdir, recursive=True)  # noqa: PTH207
