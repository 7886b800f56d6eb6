"""Parses and formats numbers, durations, sizes and prices, and defines their pydantic types."""

import contextlib
import math
import re
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, ByteSize, PlainSerializer, PlainValidator, TypeAdapter

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_AMOUNT = re.compile(r"(\+?[\d_.]++(?:e[+-]?\d++)?)\s*([a-z]*)")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}\.000")
_MAX_DIGITS = 30


def whole_number(value: object) -> int | None:
    """Parse 4, +4, 4.0, 1_000 or 1e3, or return None. 1.000 is refused, as it may mean 1000."""
    if _THOUSANDS_OR_DECIMALS.fullmatch(text := str(value).strip()):
        return None
    with contextlib.suppress(ArithmeticError):
        number = Decimal(text)
        if number.is_finite() and number.adjusted() < _MAX_DIGITS and number == int(number):
            return int(number)
    return None


def _parse_whole(value: object) -> object:
    if (number := whole_number(value)) is None:
        raise ValueError("must be a whole number")
    return value if str(number) == value else number  # an error shows it as it was typed


def _amount(value: object) -> tuple[str, str]:
    """Split a value into its number and its unit."""
    match = _AMOUNT.fullmatch(str(value).strip().lower())
    return (match[1], match[2]) if match else ("", "")


def _seconds(value: object) -> float:
    number, unit = _amount(value)
    try:
        return float(number) * _UNITS[unit]
    except (ValueError, KeyError):
        return math.nan


def parse_seconds(value: object) -> float:
    """Parse a positive duration such as 90, 90s or 10m into seconds."""
    if 0 < (seconds := _seconds(value)) < math.inf:
        return seconds
    raise ValueError("must be a positive duration, in seconds or with a unit: 90, 90s, 10m, 2h")


def parse_wait(value: object) -> float:
    """Parse a duration that may be 0 into seconds."""
    if 0 <= (seconds := _seconds(value)) < math.inf:
        return seconds
    raise ValueError("must be a duration, in seconds or with a unit: 0, 90s, 10m")


def steps_in(value: object, *, bare: bool) -> int | None:
    """Return the number in `500 steps`, or None. With `bare`, the unit may be left out."""
    number, unit = _amount(value)
    return whole_number(number) if unit in ("step", "steps") or (bare and not unit) else None


class Interval(NamedTuple):
    """How often something happens: in steps, or else in seconds."""

    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.steps else f"{self.seconds:.12g}s"


def parse_interval(value: object) -> Interval:
    """Parse an interval such as `500 steps` or `10m`."""
    if steps := steps_in(value, bare=False):
        return Interval(steps=steps)
    try:
        return Interval(seconds=parse_seconds(value))
    except ValueError:
        raise ValueError("must be a number of steps or a duration: `500 steps`, `10m`") from None


def _parse_interval_or_auto(value: object) -> Interval | None:
    return None if value in (None, "auto") else parse_interval(value)


def _parse_snapshot_interval(value: object) -> Interval | Literal["never"] | None:
    if value is False or value in ("never", "off"):
        return "never"
    try:
        return _parse_interval_or_auto(value)
    except ValueError:
        raise ValueError(
            "must be `auto`, `never`, a number of steps or a duration: `10 steps`, `30s`"
        ) from None


def parse_bytes(value: object) -> int:
    """Parse a positive size such as 500MB into bytes."""
    number, unit = _amount(value)
    with contextlib.suppress(ValueError, OverflowError):
        if (size := TypeAdapter(ByteSize).validate_python(f"{float(number):f}{unit}")) > 0:
            return int(size)
    raise ValueError("must be a size, such as 500MB or 5GB")


def _parse_bytes_with_unit(value: object) -> int:
    """Parse a size that must have a unit, as 64 for a node's memory does not mean bytes."""
    return parse_bytes(value if _amount(value)[1] else None)


def parse_price(value: object) -> float:
    """Parse a price in dollars."""
    with contextlib.suppress(ValueError):
        if 0 <= (price := float(str(value).strip().removeprefix("$"))) < 1e6:
            return price
    raise ValueError("must be the price of one hour, with a point for its decimals: 98.32")


def format_money(amount: float) -> str:
    """Format dollars as $1.25, $1,250 or $1.3M."""
    if abs(amount) >= 1e6:
        return f"{'-' * (amount < 0)}${abs(amount) / 1e6:,.1f}M"
    return f"{'-' * (amount < 0)}${abs(amount):,.{0 if abs(amount) >= 100 else 2}f}"


def format_bytes(size: int) -> str:
    """Format a size in decimal units, such as 1.5 GB."""
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def format_seconds(seconds: float) -> str:
    """Format a duration in the unit that suits its length."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:,.1f} days"


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 node" or "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


Whole = Annotated[int, BeforeValidator(_parse_whole)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Wait = Annotated[float, BeforeValidator(parse_wait)]
Price = Annotated[float, BeforeValidator(parse_price)]
Every = Annotated[Interval, PlainValidator(parse_interval), PlainSerializer(str)]
EveryOrAuto = Annotated[
    Interval | None,
    PlainValidator(_parse_interval_or_auto),
    PlainSerializer(lambda interval: str(interval or "auto")),
]
SnapshotEvery = Annotated[
    Interval | Literal["never"] | None,
    PlainValidator(_parse_snapshot_interval),
    PlainSerializer(lambda interval: str(interval or "auto")),
]
Bytes = Annotated[
    int, PlainValidator(_parse_bytes_with_unit), PlainSerializer(lambda size: f"{size}B")
]
