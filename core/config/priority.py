"""The priority of a job or a claim on a shared cluster."""

import re
from typing import Annotated

from pydantic import PlainValidator

MAX_PRIORITY = 1_000_000_000
NUMBER = re.compile(r"[+-]?[0-9]{1,30}")


def parse_priority(value: object) -> int | str:
    """Parse a priority: a number, or else the name of a priority class."""
    if not isinstance(value, int | str):
        raise ValueError("must be a whole number, or the name of a priority class")
    if not NUMBER.fullmatch(text := str(value).strip()):
        return text
    if abs(int(text)) > MAX_PRIORITY:
        raise ValueError(f"must be between -{MAX_PRIORITY} and {MAX_PRIORITY}")
    return int(text)


Priority = Annotated[int | str, PlainValidator(parse_priority)]
