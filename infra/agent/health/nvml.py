"""Reads the GPUs through NVML, which opens no CUDA context."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

from regrow.core.health.gpus import GpuReading


def start() -> bool:
    """Initialize NVML, and return whether it is available."""
    return _or_none(lambda: pynvml.nvmlInit() or True) is not None


def read() -> dict[str, GpuReading]:
    """Return each GPU's state by its PCI address. A GPU that cannot be opened is left out."""
    found = {}
    for index in range(_or_none(pynvml.nvmlDeviceGetCount) or 0):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pci = pynvml.nvmlDeviceGetPciInfo(handle)
            found[f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"] = _describe(handle)
    return found


def _describe(handle: Any) -> GpuReading:
    def ask(question: Callable[..., Any], *arguments: int) -> Any:
        return _or_none(lambda: question(handle, *arguments))

    errors = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    *_, pending, failed = ask(pynvml.nvmlDeviceGetRemappedRows) or (None, None)
    links = [ask(pynvml.nvmlDeviceGetNvLinkState, n) for n in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    slowdown = pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
    return GpuReading(
        uncorrected_errors=ask(pynvml.nvmlDeviceGetTotalEccErrors, *errors),
        remap_pending=pending,
        remap_failed=failed,
        links=links.count(pynvml.NVML_FEATURE_ENABLED) if set(links) != {None} else None,
        degrees=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        slowdown_degrees=ask(pynvml.nvmlDeviceGetTemperatureThreshold, slowdown),
    )


def _or_none(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except pynvml.NVMLError:
        return None
