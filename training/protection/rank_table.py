"""Keeps every rank's own values on every rank, so that none is lost with its node."""

from collections.abc import Mapping
from typing import Any

from regrow.training.state.flat_values import Values


class RankTable:
    """Each rank's flat dict of JSON values, of which a step sends only what has changed.

    No row or value is ever changed in place, as snapshots refer to them.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self.rows: list[Values] = [{} for _ in range(world_size)]
        self._rank = rank

    def changes(self, values: Mapping[str, Any]) -> Values:
        """Return the message that turns this rank's row into `values`."""
        row, changed, appended = self.rows[self._rank], {}, {}
        for key, value in values.items():
            if key not in row:
                changed[key] = value
            elif (old := row[key]) is value or (type(old) is type(value) and old == value):
                continue
            elif type(old) is type(value) is list and value[: len(old)] == old:
                appended[key] = value[len(old) :]  # such as a history of losses
            else:
                changed[key] = value
        return {"set": changed, "append": appended, "drop": sorted(row.keys() - values.keys())}

    def apply(self, messages: list[Values]) -> None:
        """Apply each rank's message."""
        self.rows = [_applied(*pair) for pair in zip(self.rows, messages, strict=True)]


def _applied(row: Values, message: Values) -> Values:
    new: Values = (
        row | message["set"] | {key: row[key] + tail for key, tail in message["append"].items()}
    )
    for key in message["drop"]:
        del new[key]
    return new
