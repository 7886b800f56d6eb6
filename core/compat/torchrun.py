"""Splits a torchrun or hyperpodrun command line into its flags and its script."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.common.units import whole_number

_VALUED = (
    *("nnodes", "nproc_per_node", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
    *("max_restarts", "monitor_interval", "start_method", "event_log_handler", "role"),
    *("log_dir", "redirects", "tee", "local_ranks_filter", "logs_specs"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
    *("node_rank", "master_addr", "master_port", "local_addr"),
    *("numa_binding", "signals_to_handle", "shutdown_timeout"),
    # hyperpodrun's
    *("shutdown_signal", "server_host", "server_port", "server_log_level"),
    *("server_shutdown_timeout", "inprocess_timeout"),
    *("pre_train_script", "pre_train_args", "post_train_script", "post_train_args"),
)
_SWITCHES = (
    *("standalone", "module", "no_python", "run_path", "virtual_local_rank"),
    *("inprocess_restart", "help"),
)
# Regrow's own are never abbreviated, or they would break an abbreviation that torchrun takes.
_OWN_VALUED = ("name", "job", "from")
_OWN_SWITCHES = ("resume", "fresh")
_SHORT = {"m": "module", "r": "redirects", "t": "tee", "h": "help"}
ON = "1"


class CommandLine(NamedTuple):
    """A launcher's flags, and the script that follows them."""

    flags: dict[str, str]  # by torchrun's names, with underscores. A switch that is on holds ON
    script: list[str]  # with its arguments


def spelled(flag: str) -> str:
    """Return a flag as users type it, such as `--nproc-per-node`."""
    return f"--{flag.replace('_', '-')}"


def parse(words: Sequence[str], variables: Mapping[str, str]) -> CommandLine:
    """Parse the words after the launcher's name. As in torchrun, `PET_NNODES` sets `--nnodes`."""
    flags, rest = _from_variables(variables), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, value = _split(word)
        if flag in (*_SWITCHES, *_OWN_SWITCHES):
            if value is not None:
                raise BadInput(f"{word}: {spelled(flag)} takes no value. Remove it.")
            value = ON
        elif value is None:
            if not rest or re.fullmatch(r"--?[a-z][\w-]*(=.*)?", rest[0]):
                raise BadInput(f"{word} needs a value. Add one, or remove the flag.")
            value = rest.pop(0)
        flags[flag] = value
    return CommandLine(flags, rest)


def _from_variables(variables: Mapping[str, str]) -> dict[str, str]:
    flags = {}
    for flag in (*_VALUED, *_SWITCHES):
        value = variables.get(name := f"PET_{flag.upper()}", "")
        if flag in _SWITCHES and value:
            if (number := whole_number(value)) is None:
                raise BadInput(f"{name} is {value!r:.40}, and must be 0 or 1. Change or unset it.")
            value = ON if number else ""
        if value:
            flags[flag] = value
    return flags


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--") and word[1:2] in _SHORT:
        return _SHORT[word[1]], word[2:].removeprefix("=") or None
    typed, equals, value = word.partition("=")
    name, known = typed[2:].replace("-", "_"), (*_VALUED, *_SWITCHES)
    everything = (*known, *_OWN_VALUED, *_OWN_SWITCHES)
    meant = [name] if name in everything else [one for one in known if one.startswith(name)]
    if len(meant) == 1 and word.startswith("--"):
        return meant[0], value if equals else None
    if not (meant and word.startswith("--")):
        meant = difflib.get_close_matches(typed.lstrip("-").replace("-", "_")[:80], everything, n=1)
    hint = f"Did you mean {' or '.join(map(spelled, meant))}? " if meant else ""
    raise BadInput(
        f"{typed:.60} is not a flag of torchrun or hyperpodrun. {hint}"
        "The script's own flags go after its name."
    )
