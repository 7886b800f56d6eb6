"""The `health` section of a job file: what counts as a fault in this job."""

import contextlib
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from regrow.core.common.actions import Action
from regrow.core.common.fields import LocalPath, Section, Text
from regrow.core.common.units import Seconds, Whole
from regrow.core.config import signal_table
from regrow.core.config.check_spec import CheckSpec

_MAX_REPEATS = 100_000


def _repeats(pattern: str) -> int:
    """Estimate a pattern's unrolled size. The regex library takes some 300 bytes per repeat."""
    sizes, last = [0], 1  # for each open group
    for piece in regex.findall(r"(?s)\\.|\{0*[1-9][0-9]*+(?=[,}])|.", pattern):
        if piece == "(":
            sizes.append(0)
        elif piece == ")" and sizes[1:]:
            last = sizes.pop()
            sizes[-1] += last
        else:
            times = int(piece.lstrip("{0")[:9]) if piece[1:].isdecimal() and piece[0] == "{" else 0
            sizes[-1] += min(last * times, _MAX_REPEATS) or 1
            last = 1
    return sum(sizes)


def _check_pattern(pattern: str) -> str:
    if _repeats(pattern) > _MAX_REPEATS:
        raise ValueError(f"is longer than {_MAX_REPEATS:,} with its repeats spelled out. Use +")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"must be a Python regular expression: {error}") from None
    return pattern


def _expand_shorthand(value: object) -> object:
    return {"action": value} if isinstance(value, str) else value


def _auto_as_none(value: object) -> object:
    return None if value == "auto" else value


def _check_hang(seconds: float | None) -> float | None:
    if seconds is not None and seconds < 2:
        raise ValueError("must be at least 2s, which it takes to see whether a rank is working")
    return seconds


def _check_ratio(ratio: float) -> float:
    if ratio and ratio < 1.1:
        raise ValueError("must be at least 1.1, or 0 to name no node as slow")
    return ratio


def _parse_share(value: object) -> float:
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        percent = float(text.removesuffix("%"))
        if percent == 0 or (text.endswith("%") and 0 < percent <= 50):
            return percent / 100
    raise ValueError("must be a share of the time from 0% to 50%, with its sign: 1%")


def _as_percent(share: float) -> str:
    return f"{share * 100:.12g}%"


Pattern = Annotated[Text, Field(min_length=1), AfterValidator(_check_pattern)]


class SignalSpec(Section):
    """The action for a known cause, or for log lines that match a pattern of your own."""

    action: Action
    pattern: Pattern | None = None


class LogRule(Section):
    """Reports a fault when a log line appears, stops appearing or crosses a threshold."""

    name: Annotated[Text, Field(min_length=1)]
    pattern: Pattern
    start_within: Seconds | None = None
    repeat_within: Seconds | None = None
    operator: Literal["gt", "gteq", "lt", "lteq", "eq"] | None = None
    threshold: float | None = Field(default=None, allow_inf_nan=False)
    data_points: Whole = Field(default=1, ge=1)
    stop_pattern: Pattern | None = None
    fault_on_match: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.operator is None) != (self.threshold is None):
            raise ValueError("has only one of `operator` and `threshold`. Give both")
        if self.operator and not regex.compile(self.pattern).groups:
            raise ValueError("has a `threshold`, and no group in `pattern`. Put the number in ( )")
        if not (self.start_within or self.repeat_within or self.operator or self.fault_on_match):
            raise ValueError(
                "could never fire. Add start_within, repeat_within, a threshold or fault_on_match"
            )
        return self


class HealthSpec(Section):
    """What counts as a fault: hangs, stragglers, wrong numbers, log lines and failed checks."""

    hang_timeout: Annotated[
        Seconds | None, BeforeValidator(_auto_as_none), AfterValidator(_check_hang)
    ] = None
    straggler_ratio: Annotated[float, Field(allow_inf_nan=False), AfterValidator(_check_ratio)] = (
        1.5
    )
    on_nan: Literal["skip", "stop"] = "skip"
    audit_budget: Annotated[float, BeforeValidator(_parse_share), PlainSerializer(_as_percent)] = (
        0.01
    )
    kernel_log: LocalPath | None = None
    signals: dict[Text, Annotated[SignalSpec, BeforeValidator(_expand_shorthand)]] = {}
    log_rules: list[LogRule] = []
    checks: CheckSpec = CheckSpec()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for cause, signal in self.signals.items():
            if not (signal.pattern or signal_table.is_cause(cause)):
                raise ValueError(
                    f"has {cause!r:.60} in `signals`, which is no cause that Regrow knows. Use a "
                    "name that `regrow diagnose` prints, or give it a `pattern`"
                )
            if signal.pattern and regex.match(signal.pattern, ""):
                raise ValueError(f"has a pattern for {cause!r:.60} that fits any line. Narrow it")
        names = [rule.name for rule in self.log_rules]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"has two log rules named {twice[0]!r:.60}. Rename one")
        return self
