"""How the workload is started under Regrow and under each peer, and with which settings."""

import functools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from measuring import HERE, TORCHRUN, regrow_run
from workload import WORKERS

FAULTS = {"worker": "worker killed", "node": "node killed", "frozen": "node frozen"}
PEERS = ("torchft", "nvrx")
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
# Only a timeout finds a frozen node, so all get the same. Regrow's default is 3 s.
FROZEN_SECONDS = 1.0

# The peers and torchrun listen on every interface, so each job has a network with only loopback.
# With no address but 127.0.0.1, getaddrinfo takes IPv4 for switched off.
_SET_UP = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
_APART = [
    *("unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-c", f'{_SET_UP} && exec "$@"', "sh"),
]
_QUIET = [
    *("env", "TORCHFT_USE_OTEL=false", "OTEL_SDK_DISABLED=true"),
    *("TORCH_CPP_LOG_LEVEL=ERROR", "RUST_LOG=error"),  # or they write lines at every step
]


@dataclass(frozen=True)
class Case:
    label: str
    script: list[str]
    system: str = "regrow"
    fault: str = "worker"
    spares: int = 1
    workers: int = WORKERS
    helped: bool = False  # a peer, with a trick of Regrow's written into its script


def settings(case: Case) -> dict[str, float]:
    """Times are in seconds."""
    frozen = case.fault == "frozen"
    heartbeat = {"heartbeat_timeout": FROZEN_SECONDS if frozen else 0.5}
    match case.system:
        case "regrow":
            return {"spares": case.spares} | (heartbeat if frozen else {})
        case "torchft":
            return heartbeat | {
                "spares": int(case.helped),
                "gloo_timeout": 1,
                "quorum_tick": 0.01,
                "join_timeout": 0.01,
            }
        case "nvrx":
            return heartbeat | {
                "spares": case.spares,
                "gc_freeze": int(case.helped),
                "gloo_timeout": FROZEN_SECONDS if frozen else 0.4,
                "heartbeat_interval": 0.1,
                "monitor_thread_interval": 0.05,
                "monitor_process_interval": 0.05,
                "progress_watchdog_interval": 0.1,
                "last_call_wait": 0.05,
                "soft_timeout": 5,
                "hard_timeout": 10,
            }
    return {"monitor_interval": 0.05}


def command_for(case: Case, folder: Path) -> list[str]:
    chosen, script = settings(case), str(HERE / case.script[0])
    if case.system == "regrow":
        sizes = {"nodes": case.workers, "spares": chosen.pop("spares")}
        return regrow_run(folder, case.script, **sizes, recovery=chosen)
    if case.system == "torchrun":
        flags = [f"--nproc-per-node={case.workers}", "--rdzv-endpoint=127.0.0.1:0"]
        return [*_APART * _can_set_apart(), *TORCHRUN, *flags, script]
    return [*_APART, *_QUIET, str(PEERS_PYTHON), script, json.dumps(chosen)]


def why_unavailable(case: Case) -> str | None:
    if case.system in PEERS and not PEERS_PYTHON.exists():
        return "Run `make peers` first."
    if case.system in PEERS and not _can_set_apart():
        return "It needs `unshare`, `ip` and the right to make a network namespace."
    return None


@functools.cache
def _can_set_apart() -> bool:
    if not shutil.which("unshare"):
        return False
    return subprocess.run([*_APART, "true"], capture_output=True, check=False).returncode == 0
