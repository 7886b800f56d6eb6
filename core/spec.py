"""The job, as a job file or the command line describes it."""

import re
import shlex
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator

from regrow.core.command import command_stem
from regrow.core.model import Model
from regrow.core.units import Every, EveryOrAuto, Seconds

_SHELL_OPERATORS = {">", ">>", "<", "2>", "2>&1", "|", "||", "&", "&&", ";"}
_SET_BY_REGROW = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def check_name(name: str) -> str:
    """A name becomes a folder, so it must not be able to leave its parent or pass for a flag."""
    if not re.fullmatch(r"\w[\w.-]{0,62}", name):
        raise ValueError(
            "must be 1 to 63 letters, digits, '_', '.' or '-', and not start with '.' or '-'"
        )
    return name


def name_from_stem(stem: str) -> str:
    return re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:63] or "job"


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be a variable's name: letters, digits and '_', with no value")
    return name


def _check_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


def _check_folder(path: str) -> str:
    if "://" in path:
        raise ValueError("must be a folder on a disk or shared filesystem, not a URL")
    return path


def _split_command(value: object) -> object:
    if not isinstance(value, str):
        return value
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "_", value)
    if operators := _SHELL_OPERATORS.intersection(unquoted.split()):
        raise ValueError(f"has {min(operators)!r}, but no shell runs it. Use [sh, -c, '...']")
    return shlex.split(value)


def _refuse_rank_variables(name: str) -> str:
    if name in _SET_BY_REGROW:
        raise ValueError("is set by Regrow for each worker. Remove it")
    return name


def _refuse_launcher(words: list[str]) -> list[str]:
    if command_stem(words) in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        raise ValueError(
            "starts a launcher, and Regrow is the launcher. Leave torchrun out: name the script, "
            "and set `nodes` and `procs_per_node`"
        )
    return words


def _parse_procs(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    if str(value).isdecimal() and int(str(value)) > 0:
        return int(str(value))
    raise ValueError("must be `auto` or a whole number, at least 1")


def _check_heartbeat(seconds: float) -> float:
    if seconds < 0.5:
        raise ValueError("must be at least 0.5s, or a busy node would pass for a silent one")
    return seconds


def _expand_provider(value: object) -> object:
    return {"kind": value} if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_check_text)]
Variable = Annotated[str, AfterValidator(_check_variable)]
Folder = Annotated[Text, AfterValidator(_check_folder)]


class Section(Model):
    model_config = ConfigDict(extra="forbid")


class LocalSpec(Section):
    kind: Literal["local"] = "local"


class CheckpointSpec(Section):
    path: Folder | None = None
    every: EveryOrAuto = None
    keep: int = Field(default=3, ge=1)
    keep_every: Every | None = None


class RecoverySpec(Section):
    max_restarts: int = Field(default=3, ge=0)
    heartbeat_timeout: Annotated[Seconds, AfterValidator(_check_heartbeat)] = 3.0
    join_timeout: Seconds = 900.0
    rejoin_timeout: Seconds = 900.0
    stop_timeout: Seconds | None = None
    orphan_timeout: Seconds = 3600.0


class JobSpec(Section):
    name: Annotated[str, AfterValidator(check_name)]
    command: Annotated[
        list[Text],
        BeforeValidator(_split_command),
        Field(min_length=1),
        AfterValidator(_refuse_launcher),
    ]
    workdir: Folder = "."
    env: dict[Annotated[Variable, AfterValidator(_refuse_rank_variables)], Text] = {}
    secrets: list[Variable] = []
    setup: Text | None = None
    nodes: int = Field(default=1, ge=1)
    procs_per_node: Annotated[int | Literal["auto"], PlainValidator(_parse_procs)] = "auto"
    spares: int = Field(default=0, ge=0)
    provider: Annotated[LocalSpec, BeforeValidator(_expand_provider)] = LocalSpec()
    checkpoints: CheckpointSpec = CheckpointSpec()
    recovery: RecoverySpec = RecoverySpec()
