"""Parses the numbers that users give to `regrow plan`."""

import contextlib
import re
from decimal import Decimal, InvalidOperation

MAX_NODES = 100_000
# AWS's tables give rates of 0.01 to 0.08, and mean percent.
_AMBIGUOUS_FROM = Decimal("0.01")
_SANE_RATES = (1e-9, 0.2)
_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_AMOUNT = re.compile(r"(\d{1,3}(?:[,_]\d{3})+(?:\.\d+)?|\d*\.?\d+(?:e[+-]?\d{1,3})?)\s*([kmb]?)")


def _share(text: str) -> tuple[Decimal, bool]:
    """Parse a share as a Decimal, so that 0.05% and 0.0005 become the same float."""
    number = text.strip().removesuffix("%")
    with contextlib.suppress(InvalidOperation):
        if (value := Decimal(number)).is_finite() and abs(value.adjusted()) < 100:
            percent = number != text.strip()
            return (value / 100 if percent else value), percent
    raise ValueError("must be a percentage such as 0.05%, or a fraction such as 0.0005")


def parse_rates(text: str) -> list[float]:
    """Parse a comma-separated list of failure rates per node-hour."""
    if re.match(r"\s*0,\d", text):
        raise ValueError("has a comma, which separates rates. Write decimals with a point: 0.05%")
    return [_parse_rate(one) for one in text.split(",")]


def _parse_rate(text: str) -> float:
    rate, percent = _share(text)
    if not percent and _AMBIGUOUS_FROM <= rate <= 100:
        raise ValueError(
            f"is ambiguous: {rate} could mean {rate}% or {(rate * 100).normalize():f}% for each "
            "node-hour. Write it with a % sign"
        )
    return check_rate(float(rate))


def check_rate(rate: float) -> float:
    """Return a failure rate, or raise `ValueError` if it is implausible."""
    usual = "GPU nodes fail 0.02% to 0.06% of the time in each hour"
    if rate > _SANE_RATES[1]:
        life = f"a node would last {60 / rate:.3g} minutes"
        raise ValueError(f"is absurd: {life}. {usual}. For Spot capacity, give a --trace")
    if rate < _SANE_RATES[0]:
        raise ValueError(f"must be at least {format_rate(_SANE_RATES[0])}. {usual}")
    return rate


def format_rate(rate: float) -> str:
    """Format a failure rate as a percentage."""
    return f"{Decimal(f'{rate * 100:.3g}'):f}%"


def parse_share(text: str) -> float:
    """Parse a percentage into a fraction."""
    share, percent = _share(text)
    if not (percent or share == 0) or not 0 <= share <= 1:
        raise ValueError("must be from 0% to 100%, with its sign")
    return float(share)


def parse_sizes(text: str) -> list[int]:
    """Parse a comma-separated list of node counts."""
    sizes = [one.strip().replace("_", "") for one in text.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,5}", one) and int(one) <= MAX_NODES for one in sizes):
        raise ValueError(
            f"must be a number of nodes from 1 to {MAX_NODES} with no comma in it, or a list of "
            "them: 64,256,1024"
        )
    return list(map(int, sizes))


def parse_amount(text: str) -> float:
    """Parse a positive number such as 1440, 1e7, 10M or 10,000,000."""
    if match := _AMOUNT.fullmatch(text.strip().lower()):
        amount = float(match[1].replace(",", "")) * _FACTORS[match[2]]
        if 1e-6 <= amount <= 1e12:
            return amount
    raise ValueError("must be a positive number up to 1e12: 1440, 1e7, 10M or 10,000,000")
