"""Turns NVML readings into signals. A failed or briefly odd reading is ignored."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from regrow.core.config.signal_table import NVML
from regrow.core.health.classify import Signal

READINGS_IN_A_ROW = 6


class GpuReading(NamedTuple):
    """One reading of a GPU. None stands for a value that the GPU or its driver does not report."""

    uncorrected_errors: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    links: int | None = None
    degrees: int | None = None
    slowdown_degrees: int | None = None


class GpuTracker:
    """Reports a GPU's problem once it has shown in several readings in a row."""

    def __init__(self) -> None:
        self._first: dict[str, GpuReading] = {}
        self._streaks: Counter[tuple[str, str]] = Counter()

    def note(self, reading: Mapping[str, GpuReading]) -> list[Signal]:
        """Take a reading by PCI address, and return new signals.

        With no GPU in it, the driver is the likelier cause.
        """
        self._first = {**reading, **self._first}
        found = {
            (cause, device): detail
            for device, first in self._first.items()
            for cause, detail in _problems(first, reading.get(device))
            if reading
        }
        self._streaks = Counter({key: self._streaks[key] + 1 for key in found})
        return [
            Signal(NVML[cause], cause, f"NVML: GPU {device} {detail}", device, sure=False)
            for (cause, device), detail in found.items()
            if self._streaks[cause, device] == READINGS_IN_A_ROW
        ]


def _problems(first: GpuReading, now: GpuReading | None) -> Iterator[tuple[str, str]]:
    if now is None:
        yield "gpu_missing", "is no longer there"
        return
    if (errors := _rise(first.uncorrected_errors, now.uncorrected_errors)) > 0:
        yield "ecc_uncorrected", f"has new uncorrected ECC errors: {errors}"
    if now.remap_failed:
        yield "remap_failed", "could not remap a row of its memory"
    elif now.remap_pending:
        yield "remap_pending", "needs a reset to remap a row of its memory"
    if _rise(first.links, now.links) < 0:
        yield "nvlink_down", f"has {now.links} of its {first.links} NVLinks up"
    if now.degrees and now.slowdown_degrees and now.degrees >= now.slowdown_degrees:
        yield "gpu_hot", f"is at {now.degrees} C, and slows down from {now.slowdown_degrees} C"


def _rise(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else after - before
