"""Validates the flags of `regrow launch`, and turns them into options and job fields."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.compat.launch_logs import LogOptions, parse_logs
from regrow.core.compat.torchrun import CommandLine, spelled

_STATIC_PORT, _C10D_PORT = 29500, 29400
_JOIN_SECONDS, _LAST_CALL_SECONDS = 600.0, 30.0
# torchrun takes in a new node at once. A launcher whose agent has died is back within seconds.
_ELASTIC = {"scale_up_after": 1, "shrink_after": 5}
_RENDEZVOUS_KEYS = ("join_timeout", "timeout", "last_call_timeout", "is_host")
_NO_SERVER = "there is no operator to serve"
_NO_EFFECT = {
    "monitor_interval": "a worker's exit is seen at once",
    "start_method": "workers are forked from a process that has torch loaded",
    "event_log_handler": "`regrow events` has the events",
    "logs_specs": "the logs are laid out in torchrun's default way",
    "numa_binding": "to bind workers, start them through numactl with --no-python",
    "shutdown_signal": "workers get SIGTERM, and SIGKILL after --shutdown-timeout",
    "inprocess_restart": "a @regrow.resilient function always restarts in its process",
    "inprocess_timeout": "recovery.rejoin_timeout sets that limit",
    **dict.fromkeys(["server_host", "server_port", "server_log_level"], _NO_SERVER),
    "server_shutdown_timeout": _NO_SERVER,
}
_SET_BY_FLAGS = (
    *("command", "recipe", "workdir", "nodes", "spares", "procs_per_node", "provider"),
    *("setup", "python", "retrain", "team", "priority"),
)


class Endpoint(NamedTuple):
    """The host and port at which a job's launchers meet."""

    host: str
    port: int  # 0 for a job that no other node can join

    @property
    def on_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", self.host))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class RendezvousOptions(NamedTuple):
    """How launchers find each other, and how many of them the job needs."""

    endpoint: Endpoint
    min_nodes: int
    max_nodes: int
    id: str | None  # None where torchrun makes one up
    node_rank: int | None  # given only in a static rendezvous
    is_host: bool | None  # None: whichever node has the endpoint's address, and binds it first
    local_address: str | None
    join_seconds: float
    last_call_seconds: float


class LaunchOptions(NamedTuple):
    """Everything that the flags of `regrow launch` ask for."""

    command: list[str]
    rendezvous: RendezvousOptions
    procs_per_node: str  # a number, or torchrun's word for one
    logs: LogOptions
    pre_train: list[str]
    post_train: list[str]
    signals: str  # the names of those that stop it, with commas between
    flags: Mapping[str, str]
    notes: list[str]


def interpret(line: CommandLine, variables: Mapping[str, str]) -> LaunchOptions:
    """Validate a command line. The result's `notes` name the flags that have no effect."""
    flags, procs = line.flags, line.flags.get("nproc_per_node", "1")
    if procs not in ("auto", "cpu", "gpu"):
        procs = str(_number(flags, "nproc_per_node", 1, least=1, or_else=", auto, cpu or gpu"))
    _number(flags, "max_restarts", 0)
    _number(flags, "shutdown_timeout", 0)
    rendezvous = _rendezvous(flags)
    return LaunchOptions(
        command=_command(line, variables.get("PYTHON_EXEC")),
        rendezvous=rendezvous,
        procs_per_node=procs,
        logs=parse_logs(flags, variables),
        pre_train=_hook(flags, "pre_train"),
        post_train=_hook(flags, "post_train"),
        signals=flags.get("signals_to_handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
        flags=flags,
        notes=[f"{what} has no effect: {why}" for what, why in _ignored_flags(flags, rendezvous)],
    )


def job_fields(launch: LaunchOptions, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the flags into `settings`, the fields of the `--job` file. A given flag wins."""
    if clashing := [key for key in _SET_BY_FLAGS if key in settings]:
        raise BadInput(
            f"--job {launch.flags['job']}: under `regrow launch`, the flags and the nodes settle "
            f"{', '.join(clashing)}. Remove {'them' if clashing[1:] else 'it'} from the file."
        )
    flags, rendezvous, fields = launch.flags, launch.rendezvous, dict(settings)

    def merge(section: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        if isinstance(own := settings.get(section, {}), dict):  # else the job's check refuses it
            fields[section] = {**defaults, **own, **given}

    limits = {"max_restarts": flags.get("max_restarts")}
    if "shutdown_timeout" in flags:
        limits["stop_timeout"] = str(int(flags["shutdown_timeout"]) or 0.001)
    merge("recovery", {"max_restarts": 0}, {key: one for key, one in limits.items() if one})
    if rendezvous.min_nodes < rendezvous.max_nodes:
        merge(
            "elastic",
            _ELASTIC,
            {"min_nodes": rendezvous.min_nodes, "max_nodes": rendezvous.max_nodes},
        )
    elif "elastic" in settings:
        raise BadInput(f"--job {flags['job']}: `elastic` needs a range. Give --nnodes MIN:MAX.")
    return (
        fields
        | {"nodes": rendezvous.max_nodes}
        | ({"name": flags["name"]} if "name" in flags else {})
    )


def _number(
    flags: Mapping[str, str], flag: str, default: int, least: int = 0, or_else: str = ""
) -> int:
    text = flags.get(flag, str(default)).strip()
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        rule = f"must be a whole number from {least}{or_else}"
        raise BadInput(f"{spelled(flag)} {text!r:.40}: it {rule}. Change it.")
    return int(text)


def _command(line: CommandLine, python: str | None) -> list[str]:
    flags, words = line.flags, line.script
    if not words:
        raise BadInput("There is no script to run. Name one: regrow launch [FLAGS] train.py [ARGS]")
    if "no_python" in flags and "run_path" not in flags:
        if "module" in flags:
            raise BadInput("--no-python cannot go with -m, which needs Python. Keep one.")
        return words
    if "module" in flags and "run_path" not in flags:
        words = ["-m", *words]
    if python:
        return [python, "-u", *words]
    return words if words[0] == "-m" or words[0].endswith(".py") else ["python", *words]


def _hook(flags: Mapping[str, str], name: str) -> list[str]:
    script, arguments = flags.get(f"{name}_script"), flags.get(f"{name}_args", "")
    try:
        return [script, *shlex.split(arguments)] if script else []
    except ValueError as error:
        raise BadInput(f"{spelled(name)}-args: {str(error).lower()}. Check its quotes.") from None


def _sizes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,5})(?::([0-9]{1,5}))?\s*", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise BadInput(
            f"--nnodes {text!r:.40}: it must be a number of nodes from 1, or MIN:MAX with the "
            "smaller first. Write 4, say, or 2:4."
        )
    return int(found[1]), int(found[2] or found[1])


def _rendezvous(flags: Mapping[str, str]) -> RendezvousOptions:
    least, most = _sizes(flags.get("nnodes", "1"))
    backend, options = flags.get("rdzv_backend", "static"), _options(flags)
    endpoint = _endpoint(flags, backend, most)
    if least > 1 and not endpoint.port:
        raise BadInput(
            f"--nnodes {flags['nnodes']}: with --standalone or port 0, no other node can find "
            "this one. Give --rdzv-endpoint HOST:PORT, with the address of the first node."
        )
    static = backend == "static" and endpoint.port != 0
    rank = _number(flags, "node_rank", 0) if static else None
    is_host = rank == 0 if static else _parse_bool(options.get("is_host"))
    made_up = "standalone" in flags or (backend == "static" and not static)
    return RendezvousOptions(
        endpoint=endpoint,
        min_nodes=least,
        max_nodes=most,
        id=None if made_up else flags.get("rdzv_id", "none"),
        node_rank=rank,
        is_host=is_host if endpoint.port else True,
        local_address=flags.get("local_addr"),
        join_seconds=_seconds(options, "join_timeout", _seconds(options, "timeout", _JOIN_SECONDS)),
        last_call_seconds=_seconds(options, "last_call_timeout", _LAST_CALL_SECONDS)
        * bool(endpoint.port),
    )


def _endpoint(flags: Mapping[str, str], backend: str, most: int) -> Endpoint:
    given, alone = flags.get("rdzv_endpoint", "").strip(), Endpoint("localhost", 0)
    if "standalone" in flags:
        return alone
    if backend not in ("static", "c10d", "hyperpod"):
        raise BadInput(
            f"--rdzv-backend {backend!r:.40}: it must be static, c10d or hyperpod, as the node at "
            "the endpoint keeps the membership. Use c10d, with the address of the first node."
        )
    if given:
        found = re.fullmatch(r"([\w.-]+|\[::1\])(?::([0-9]{1,5}))?", given, re.ASCII)
        if not found or int(found[2] or 0) > 65535:
            raise BadInput(
                f"--rdzv-endpoint {given!r:.80}: it must be a host's name or IPv4 address, with a "
                "port up to 65535. Write node1:29400, say."
            )
        usual = _STATIC_PORT if backend == "static" else _C10D_PORT
        return Endpoint(found[1].strip("[]"), int(found[2] or usual))
    if backend == "c10d":
        return Endpoint("localhost", _C10D_PORT)
    if most == 1 and "master_port" not in flags:
        return alone
    if backend == "hyperpod" and "master_addr" not in flags:
        raise BadInput(
            "--rdzv-backend hyperpod: no operator tells these nodes where to meet. Add "
            "--rdzv-endpoint HOST:PORT, or give the job's manifest to `regrow run`."
        )
    if (port := _number(flags, "master_port", _STATIC_PORT)) > 65535:
        raise BadInput(f"--master-port {port}: it must be at most 65535. Change it.")
    return Endpoint(flags.get("master_addr") or "127.0.0.1", port)


def _options(flags: Mapping[str, str]) -> dict[str, str]:
    pairs = [one.partition("=") for one in flags.get("rdzv_conf", "").split(",") if one.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise BadInput(
            f"--rdzv-conf {flags['rdzv_conf']!r:.80}: it must be KEY=VALUE pairs with commas "
            "between. Write join_timeout=900, say."
        )
    return {key.strip(): value.strip() for key, _, value in pairs}


def _seconds(options: Mapping[str, str], key: str, default: float) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text := options.get(key, str(default))):
        raise BadInput(f"--rdzv-conf {key}={text:.40}: it must be a number of seconds. Change it.")
    return float(text)


def _parse_bool(text: str | None) -> bool | None:
    if text is None:
        return None
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise BadInput(f"--rdzv-conf is_host={text:.40}: it must be true or false. Change it.")
    return text.lower()[0] in "1ty"


def _ignored_flags(
    flags: Mapping[str, str], rendezvous: RendezvousOptions
) -> Iterator[tuple[str, str]]:
    yield from ((spelled(flag), why) for flag, why in _NO_EFFECT.items() if flag in flags)
    for key in sorted(_options(flags).keys() - set(_RENDEZVOUS_KEYS)):
        yield f"--rdzv-conf {key}", f"Regrow reads only {', '.join(_RENDEZVOUS_KEYS)}"
    if rendezvous.node_rank is None and flags.get("node_rank", "0") != "0":
        yield "--node-rank", "only a static rendezvous has given ranks"
    if "standalone" in flags:
        unused, why = ["rdzv_backend", "rdzv_endpoint", "rdzv_id"], "--standalone is given"
    else:
        unused, why = [], "the nodes meet at the rendezvous endpoint"
    if unused or flags.get("rdzv_endpoint") or flags.get("rdzv_backend") == "c10d":
        unused += ["master_addr", "master_port"]
    yield from ((spelled(flag), why) for flag in unused if flag in flags)
    for hook in ("pre_train", "post_train"):
        if f"{hook}_args" in flags and f"{hook}_script" not in flags:
            yield f"{spelled(hook)}-args", f"there is no {spelled(hook)}-script"
