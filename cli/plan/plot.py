"""The planner's plot: the scenarios side by side, and the effect of spares and the interval."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count, format_seconds
from regrow.core.goodput.summary import PART_STYLES
from regrow.core.planner.study import ScenarioOutcome, StudyResult

_SHARES = {
    "goodput": ("Goodput", PART_STYLES["kept"].colour),
    "saving": ("Saving", PART_STYLES["checkpoint"].colour),
    "redone": ("Redone", PART_STYLES["redone"].colour),
    "down": ("Down, or short of nodes", PART_STYLES["replace"].colour),
}


def plot(found: StudyResult, path: Path) -> None:
    """Write a study's plot to an image file."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplot_mosaic([["ways", "ways"], ["spares", "interval"]])
    best = found.recommended
    every = format_seconds(best.checkpoint_seconds)
    figure.suptitle(f"Simulated. Recommended: {count(best.spares, 'spare')}, saving every {every}")
    _ways(axes["ways"], found.cases)
    bills = {float(one.spares): one.node_hours for one in found.by_spares if one.node_hours}
    extra = {spares: bill / min(bills.values()) - 1 for spares, bill in bills.items()}
    _curve(axes["spares"], extra, best.spares)
    axes["spares"].set(xlabel="Spares", ylabel="Cost beyond the recommended")
    if max(extra.values(), default=0) > 1:  # far too few would flatten the rest
        axes["spares"].set_ylim(-0.05, 1)
    axes["spares"].xaxis.set_major_locator(MaxNLocator(integer=True))
    goodputs = {one.checkpoint_seconds / 60: one.goodput for one in found.by_interval}
    _curve(axes["interval"], goodputs, best.checkpoint_seconds / 60)
    axes["interval"].set(xlabel="Minutes between checkpoints", ylabel="Goodput", xscale="log")
    axes["interval"].xaxis.set_major_formatter("{x:g}")
    try:
        figure.savefig(path)
    except OSError as error:
        raise BadInput(f"--plot: cannot write {path} ({error.strerror}). Name another.") from None


def _ways(axes: Axes, cases: list[ScenarioOutcome]) -> None:
    names = [
        one.way
        + f", {count(one.spares, 'spare')}" * bool(one.spares)
        + ", elastic" * bool(one.min_nodes)
        for one in cases
    ]
    lefts = [0.0] * len(cases)
    for key, (label, colour) in _SHARES.items():
        shares = [getattr(one, key) for one in cases]
        bars = axes.barh(names, shares, left=lefts, color=colour, label=label)
        lefts = [left + share for left, share in zip(lefts, shares, strict=True)]
        if key == "goodput":
            labels = [f"{share:.1%}" * (share > 0.06) for share in shares]
            axes.bar_label(bars, labels, label_type="center", color="white")
    axes.invert_yaxis()
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


def _curve(axes: Axes, points: dict[float, float], best: float) -> None:
    axes.plot(list(points), list(points.values()), ".-")
    if best in points:
        axes.plot(best, points[best], "o", markersize=11, fillstyle="none", color="black")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
