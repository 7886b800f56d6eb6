"""What the check is made of: parts, rows, and a row's outcome."""

from collections.abc import Callable
from typing import NamedTuple

PASSED, FAILED, MISSED, NOT_RUN, SKIPPED = "passed", "FAILED", "MISSED", "NOT RUN", "skipped"


class GoalMissed(Exception):
    """The row has measured what it was to measure. The message has the figures."""


class Row(NamedTuple):
    name: str
    run: Callable  # is pickled, so a module's function or a `partial` of one
    nccl: int = 0  # ranks in its NCCL group. With 0, all ranks share the first GPU over gloo
    spares: int = 0  # beside those ranks
    seconds: float = 120
    or_gloo: bool = False  # still worth running if NCCL refuses that many ranks
    probe: bool = False  # shows whether NCCL works with that many ranks
    gpu_only: bool = False  # a rehearsal skips it


class Part(NamedTuple):
    name: str
    rows: list[Row]
    at_once: int = 1  # rows, if the machine has the cores


class Outcome(NamedTuple):
    result: str
    detail: str
    seconds: float = 0
