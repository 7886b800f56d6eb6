"""NCCL's settings for a worker that must outlive an abort, and what NCCL's log says of a node."""

import re
from collections.abc import Mapping

from regrow.core.health import grading
from regrow.core.job import events as ev

# Regrow finds faults and aborts the group. torch's own threads would end a survivor, and its state.
_FORCED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # the watchdog, for a collective that has failed
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # the watchdog, before the worker can report the error
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # the monitor, for a watchdog that is stuck
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # the monitor, at another rank's request
    # After an error the watchdog sleeps four times this, and destroying the group waits for it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
_NVLS = {"nvls", "nvlstree"}
_ALGORITHMS = {"ring", "tree", "collnetdirect", "collnetchain", "pat", *_NVLS}
# The first release with the fixes for an abrupt abort, and for aborts from several threads.
_OFI_ABORTS_FROM = (1, 18, 0)
_OFI_VERSION = re.compile(r"Initializing aws-ofi-nccl (\d+)\.(\d+)\.(\d+)")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set before the first communicator starts."""
    defaults = {
        # NCCL allows an abort from another thread only if no call blocks inside it.
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
        # NVIDIA does not support NVLink SHARP in a process that starts NCCL again.
        **({} if _needs_nvls(environment) else {"NCCL_NVLS_ENABLE": "0"}),
    }
    return {name: value for name, value in defaults.items() if name not in environment} | _FORCED


def nvls_warning(environment: Mapping[str, str]) -> str | None:
    """Warn if `NCCL_ALGO` allows only NVLS, which does not survive a recovery."""
    if not _needs_nvls(environment):
        return None
    problem = "a recovery may fail to start NCCL again"
    if environment.get("NCCL_NVLS_ENABLE") == "0":
        problem = "collectives will fail, as NCCL_NVLS_ENABLE is 0"
    return (
        f"NCCL_ALGO is {environment['NCCL_ALGO']!r}, which allows only NVLS, so {problem}. "
        "Allow Ring or Tree too"
    )


def _needs_nvls(environment: Mapping[str, str]) -> bool:
    """NCCL_ALGO is lists between `;`. Each may name a collective, and start with `^` for "not"."""
    for part in environment.get("NCCL_ALGO", "").lower().replace(" ", "").split(";"):
        names = part.rpartition(":")[2]
        listed = set(names.removeprefix("^").split(","))
        if names and (_ALGORITHMS - listed if names.startswith("^") else listed) <= _NVLS:
            return True
    return False


def with_network(
    probe: ev.Probe, log: str, fabric: str | None, environment: Mapping[str, str]
) -> ev.Probe:
    """Add the network that NCCL chose to a probe, and fail it on a silent fallback to sockets.

    `fabric` is the fast network that the machine has, if the job needs one.
    """
    if probe.result != "passed" or not (networks := _NETWORK.findall(log)):
        return probe
    network = networks[-1].strip()
    asked_for = "NCCL_NET" in environment or environment.get("NCCL_NET_PLUGIN") == "none"
    asked_for |= fabric == "InfiniBand" and environment.get("NCCL_IB_DISABLE") == "1"
    if fabric and network == "Socket" and not asked_for:
        remedy = "aws-ofi-nccl" if fabric == "EFA" else "libibverbs"
        return grading.failed(
            probe.name,
            f"the machine has {fabric}, but NCCL fell back to sockets. Install {remedy} where the "
            "job runs, or set NCCL_NET=Socket in `env` to train over TCP",
        )
    return probe.model_copy(update={"detail": f"{probe.detail} through {network}"})


def plugin_warnings(log: str) -> list[ev.Probe]:
    """Flag an aws-ofi-nccl too old to abort safely. A build with no version is trusted."""
    found = _OFI_VERSION.search(log)
    if not found or tuple(map(int, found.groups())) >= _OFI_ABORTS_FROM:
        return []
    wanted = ".".join(map(str, _OFI_ABORTS_FROM))
    detail = (
        f"release {'.'.join(found.groups())} can crash a surviving worker when NCCL is aborted. "
        f"Upgrade to {wanted} or later"
    )
    return [grading.doubtful("aws-ofi-nccl", detail)]
