"""Finds settings that are allowed, but that leave a job unable to recover from some fault."""

from collections.abc import Iterator
from pathlib import PurePath

from regrow.core.common.units import format_seconds
from regrow.core.config.signal_table import ONLY_HARDWARE
from regrow.core.config.spec import JobSpec

_SLOW_SECONDS = 3600.0
_RECORDER = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_IN_MEMORY = ("/dev/shm", "/run")


def config_warnings(spec: JobSpec) -> Iterator[str]:
    """Yield a warning for each such setting of the job."""
    health, recovery = spec.health, spec.recovery
    # Under `regrow launch`, 0 is the default, as it is for torchrun.
    if not recovery.max_restarts and not spec.provider.traits.started_by_user:
        yield "recovery.max_restarts is 0, so the script's first crash ends the job"
    for key, seconds, fault in [
        ("recovery.heartbeat_timeout", recovery.heartbeat_timeout, "a frozen or cut-off node"),
        ("health.hang_timeout", health.hang_timeout or 0, "a rank that hangs"),
    ]:
        if seconds >= _SLOW_SECONDS:
            yield f"{key} is {format_seconds(seconds)}, so {fault} idles the job for that long"
    if not health.straggler_ratio:
        yield "health.straggler_ratio is 0, so a slow node is not found"
    if not health.audit_budget:
        yield "health.audit_budget is 0, so silent data corruption is not found"
    for cause in sorted(health.signals.keys() & ONLY_HARDWARE):
        if health.signals[cause].action not in ("reboot", "replace"):
            yield f"health.signals keeps a node that reports {cause}, which no restart cures"
    for name in [name for name in _RECORDER if spec.env.get(name) == "0"]:
        yield f"env.{name} is 0, so a rank that waits may not be told from one that hangs"
    if any(map(PurePath(spec.checkpoints.path or "").is_relative_to, _IN_MEMORY)):
        yield "checkpoints.path is in memory, so no checkpoint outlives a reboot"
