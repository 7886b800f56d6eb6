"""The `health.checks` section of a job file: the checks that a node must pass."""

import math
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regrow.core.common.fields import Section, Text, split_command
from regrow.core.common.units import Seconds, Whole

NCCL_PROBES = ("nccl", "nccl-local", "nccl-network")
# `agent` stands for a whole check that the node could not run.
BUILT_IN_PROBES = (
    *("agent", "gpus", "compute", "memory", "disk", "collective", "dcgm", "s3", "aws-ofi-nccl"),
    *NCCL_PROBES,
)
_QUICK_STRESS_SECONDS = 0.1
_GPU_STRESS_SECONDS = 5.0  # short, as a recovery with no spare waits for it
_RATE = re.compile(r"(\d++\.?\d*+(?:e[+-]?\d+)?)\s*(?:(?:([kKMGT])(i?))?(B/s|bit/s|bps))?")


def _parse_rate(value: object) -> float:
    if match := _RATE.fullmatch(str(value).strip()):
        number, prefix, binary, unit = match.groups()
        scale: int = (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper())
        rate = float(number) * scale / (8 if unit in ("bit/s", "bps") else 1)
        if 0 < rate < math.inf:
            return rate
    raise ValueError("must be a positive rate, in bytes a second or with a unit: 500MB/s, 10Gbit/s")


def format_rate(rate: float) -> str:
    """Format a bandwidth in bytes per second."""
    return f"{rate / 1e9:,.1f} GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g} MB/s"


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,63}", name):
        raise ValueError("must be 1 to 63 letters, digits, '_', '.' or '-'")
    if name in BUILT_IN_PROBES:
        raise ValueError("is the name of one of Regrow's own probes. Choose another")
    return name


class UserProbe(Section):
    """A command of your own that a node must run successfully."""

    name: Annotated[str, AfterValidator(_check_name)]
    command: Annotated[list[Text], BeforeValidator(split_command), Field(min_length=1)]
    timeout: Seconds = 60.0


class CheckSpec(Section):
    """The checks that a node must pass before it trains."""

    stress: Seconds | None = None
    gpus: Whole | None = Field(default=None, ge=0)
    dcgm_level: Whole | None = Field(default=None, ge=0, le=4)
    min_bandwidth: Annotated[float, BeforeValidator(_parse_rate)] | None = None
    nccl_network: bool = True
    probes: list[UserProbe] = []

    def stress_seconds(self, *, dedicated: bool, gpus: int) -> float:
        """Return how long to stress a node. It is `dedicated` if no other node uses its GPUs."""
        return self.stress or (_GPU_STRESS_SECONDS if dedicated and gpus else _QUICK_STRESS_SECONDS)

    def diag_level(self, *, dedicated: bool, installed: bool) -> int:
        """Return the DCGM diagnostic level to run, or 0 for none."""
        return int(dedicated and installed) if self.dcgm_level is None else self.dcgm_level

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [probe.name for probe in self.probes]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"has two probes named {twice[0]!r}. Rename one")
        return self
