"""`regrow checkpoints`: lists a job's checkpoints and verifies their checksums."""

import contextlib
import json
import sys

from regrow.cli.common.terminal_text import format_time
from regrow.core.common.text import printable
from regrow.core.common.units import format_bytes
from regrow.infra.storage.factory import locate
from regrow.infra.storage.inventory import CheckpointStatus, take_inventory

_ROW = "{:>8}  {:<19}  {:>8}  {:<10}  {}"


def list_checkpoints(wanted: str, *, verify: bool, as_json: bool) -> int:
    """Print the checkpoints of a job, folder or S3 URL, and return the exit code."""
    source = locate(wanted)
    with source.explaining_errors():
        found = take_inventory(source, verify=verify)
    if as_json:
        print(json.dumps([one.model_dump(mode="json") for one in found], indent=2))
    elif found:
        print(_ROW.format("STEP", "TIME", "SIZE", "STATE", "PLACE"))
        print(printable("\n".join(map(_row, found))))
    else:
        print(printable(f"There is no checkpoint in {source.location}."), file=sys.stderr)
    return int(any(one.damage for one in found))


def _row(one: CheckpointStatus) -> str:
    size = "" if one.bytes is None else format_bytes(one.bytes)
    row = _ROW.format(one.step, _when(one.time), size, one.state, one.place)
    return f"{row}\n{'':10}{one.damage}" if one.damage else row


def _when(time: float | None) -> str:
    with contextlib.suppress(OverflowError, OSError, ValueError):  # no checksum covers the marker
        if time is not None:
            return format_time(time, date=True).partition(".")[0]
    return ""
