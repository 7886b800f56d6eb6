"""Flat dicts of JSON values, whose keys are paths with slashes."""

from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]


def prefixed(prefix: str, values: Mapping[str, Any]) -> Values:
    """Return `values` with their keys under a prefix."""
    return {f"{prefix}/{key}": value for key, value in values.items()}


def under(prefix: str, values: Mapping[str, Any]) -> Values:
    """Return the values that `prefixed` has put under a prefix."""
    start = f"{prefix}/"
    return {key.removeprefix(start): one for key, one in values.items() if key.startswith(start)}
