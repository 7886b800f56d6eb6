"""The data that the report's timeline draws, reduced to keep the page small."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from regrow.core.common.text import one_line
from regrow.core.goodput import summary
from regrow.core.goodput.ledger import GoodputReport
from regrow.core.goodput.spans import Span
from regrow.infra.state.curve import CurvePoint

_MAX_POINTS = 6000
_MAX_OTHER_SERIES = 12
_MAX_OTHER_POINTS = 1000

Series = list[tuple[float, float]]


def timeline_data(account: GoodputReport, points: Sequence[CurvePoint]) -> dict[str, Any]:
    """Return the data for `timeline.js`. Times are seconds since the job began."""
    ledger = account.ledger

    def since(time: float) -> float:
        return round(time - ledger.began, 3)

    def drawn(series: Series, most: int) -> Series:
        return [(since(time), float(f"{value:.5g}")) for time, value in _downsample(series, most)]

    lanes: dict[str, list[tuple[float, float, str, str]]] = defaultdict(list)
    for period in sorted(account.node_spans, key=lambda one: (len(one.node), one.node, one.start)):
        lanes[period.node].append(
            (since(period.start), since(period.end), period.role, period.part)
        )
    logged: dict[str, Series] = defaultdict(list, loss=[])
    for point in points:
        for name, value in point.logged.items():
            logged[one_line(name, 60)] += [(point.time, value)] if math.isfinite(value) else []
    rates = [(one.time, one.samples_per_second) for one in points if one.samples_per_second]
    return {
        "began": ledger.began,
        "length": max(since(ledger.ended), 0.001),
        "looks": summary.PART_STYLES,
        "spans": [(since(one.start), since(one.end), one.part) for one in _merged(account.spans)],
        "lanes": list(lanes.items()),
        "incidents": [
            (one.number, since(one.began), since(one.ended or ledger.ended), one.culprits)
            for one in ledger.incidents
        ],
        "logged": [
            (name, drawn(series, _MAX_POINTS if name == "loss" else _MAX_OTHER_POINTS))
            for name, series in list(logged.items())[: 1 + _MAX_OTHER_SERIES]
        ],
        "throughput": drawn(rates, _MAX_POINTS),
        "sizes": [(since(time), size) for time, size in account.sizes],
    }


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        if merged and (merged[-1].part, merged[-1].end) == (span.part, span.start):
            span = span._replace(start=merged.pop().start)
        merged.append(span)
    return merged


def _downsample(series: Series, most: int) -> Series:
    """Keep the lowest and highest point of each interval, so that no spike is lost."""
    if len(series) <= most:
        return series
    size = math.ceil(2 * len(series) / most)
    stretches = (series[at : at + size] for at in range(0, len(series), size))
    return [
        point
        for stretch in stretches
        for point in sorted({pick(stretch, key=lambda one: one[1]) for pick in (min, max)})
    ]
