"""The `provider` section of a job that gets its nodes from Slurm."""

import contextlib
import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from regrow.core.common.fields import Text, split_command
from regrow.core.common.units import parse_seconds
from regrow.core.config.providers.base import ProviderTraits, RemoteSpec, like

_OWN_KEYS = {"partition": "partition", "account": "account", "gres": "gres", "time": "time_limit"}
_LIMIT = r"(N)-(N)(?::(N))?(?::(N))?|()(N):(N):(N)".replace("N", r"\d{1,9}")
_SET_BY_REGROW = (
    *("job-name", "comment", "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "array"),
    *("output", "error", "chdir", "wrap", "wait", "test-only", "clusters", "export", "requeue"),
)


def limit_minutes(text: str) -> int:
    """Parse a time limit into minutes.

    A bare number is refused, as it means minutes to Slurm and seconds in a job file.
    """
    if match := re.fullmatch(_LIMIT, text):
        parts = match.groups()[:4] if match[1] else match.groups()[4:]
        days, hours, minutes, seconds = (int(part or 0) for part in parts)
        if total := (days * 24 + hours) * 60 + minutes + math.ceil(seconds / 60):
            return total
    elif text[-1:].isalpha():
        with contextlib.suppress(ValueError):
            return math.ceil(parse_seconds(text) / 60)
    raise ValueError("must be a duration with a unit, or Slurm's form: 4h, 04:00:00, 2-00:00:00")


def _check_limit(value: object) -> str:
    limit_minutes(str(value))
    return str(value)


def _check_flag(flag: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", flag)):
        raise ValueError("must be a long flag with its value in one word, such as --qos=high")
    if match[1] in _OWN_KEYS:
        raise ValueError(f"has a key of its own. Use provider.{_OWN_KEYS[match[1]]}")
    if match[1] in _SET_BY_REGROW:
        raise ValueError("is Regrow's to set, as it submits one job for each node. Remove it")
    return flag


class SlurmSpec(RemoteSpec):
    """Each node is a Slurm batch job, or a step in the controller's own allocation."""

    traits = ProviderTraits(keeps_disks=True, shares_home=True)
    plugin_module = "regrow.infra.providers.slurm.plugin"

    kind: Literal["slurm"] = "slurm"
    partition: Annotated[Text, like(r"\S+", "gpu, or gpu,backfill")] | None = None
    account: Annotated[Text, like(r"\S+", "my-team")] | None = None
    gres: Annotated[Text, like(r"[A-Za-z]\S*", "gpu:8, or gpu:h100:8")] | None = None
    time_limit: Annotated[str, BeforeValidator(_check_limit)] | None = None
    exclusive: bool = True
    sbatch_flags: Annotated[
        list[Annotated[Text, AfterValidator(_check_flag)]], BeforeValidator(split_command)
    ] = []
    use_allocation: bool | None = None
    repair: Literal["auto", "exclude", "drain", "hyperpod"] = "auto"

    @property
    def flags(self) -> list[str]:
        """The flags for sbatch, apart from how many nodes and which to exclude."""
        minutes = self.time_limit and limit_minutes(self.time_limit)
        keys = {"partition": self.partition, "account": self.account, "gres": self.gres}
        named = [f"--{key}={value}" for key, value in (keys | {"time": minutes}).items() if value]
        others = [flag for flag in self.sbatch_flags if not flag.startswith("--exclude=")]
        memory = [] if any(re.match(r"--mem(=|-per-)", flag) for flag in others) else ["--mem=0"]
        return [*(["--exclusive", *memory] if self.exclusive else []), *named, *others]

    @property
    def excluded(self) -> list[str]:
        """The user's `--exclude` lists. sbatch uses only the last, so they join ours."""
        return [one.partition("=")[2] for one in self.sbatch_flags if one.startswith("--exclude=")]
