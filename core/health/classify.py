"""Finds hardware and software signals in a log, and picks the most severe."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import regex

from regrow.core.common.actions import Action
from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line, without_colours
from regrow.core.config.health_spec import SignalSpec
from regrow.core.config.signal_table import KERNEL, RULES, SPECIFIC, VAGUE
from regrow.core.health import xids

# Broken hardware explains an error in the script, and that explains its peers' errors.
_SEVERITY = ("ignore", "restart", "fail", "reboot", "replace")
_MAX_EVIDENCE = 500
_MAX_KINDS = 10_000
_CODES = re.compile(r"Xid \((?:PCI:)?([\w:.]{1,20})(?: [^)\n]{0,40})?\): (\d{1,6}),?(.{0,400})")
# As DCGM and Kubernetes' device plugin pass them on.
_RELAYED_CODES = re.compile(r"(?:XidCriticalError: Xid=|XID error:? )()([1-9]\d{0,5})(.{0,400})")


class Signal(NamedTuple):
    """A recognized error, with the action that it calls for."""

    action: Action
    cause: str
    evidence: str
    device: str = ""
    weight: int = SPECIFIC
    sure: bool = True


NOTHING = Signal("ignore", "none", "", weight=VAGUE)


class SignalClassifier:
    """The built-in signal patterns, with the job's `health.signals` applied."""

    def __init__(self, overrides: Mapping[str, SignalSpec], timeout_seconds: float) -> None:
        self._overrides = overrides
        self._changed = {cause: one.action for cause, one in overrides.items() if not one.pattern}
        self._timeout_seconds = timeout_seconds
        self._rows = [(row, re.compile(row.pattern, re.MULTILINE)) for row in RULES]
        self._own = {
            cause: regex.compile(signal.pattern, regex.MULTILINE)
            for cause, signal in overrides.items()
            if signal.pattern
        }

    def read(self, text: str, *, of_a_worker: bool = False) -> list[Signal]:
        """Return at most one signal for each line. The text is searched whole, which is quicker."""
        # A log that was copied from a web page has spaces that do not break.
        text, found = without_colours(text).replace("\r", "\n").replace("\xa0", " "), {}
        for offset, signal in self._matches(text, of_a_worker):
            if (start := text.rfind("\n", 0, offset) + 1) not in found:
                line = text[max(start, offset - 200) : offset + _MAX_EVIDENCE].partition("\n")[0]
                found[start] = signal._replace(evidence=line)
        return [found[start] for start in sorted(found)]

    def adjust(self, signal: Signal) -> Signal:
        """Apply the user's action to a built-in signal. Only the user can rule out a retry."""
        names = (signal.cause, signal.cause.removesuffix("_fatal"))
        action = next(filter(None, map(self._changed.get, names)), None)
        if action is None:
            return signal._replace(sure=False) if signal.action == "fail" else signal
        sure = action == "fail" or (signal.sure and signal.action in ("reboot", "replace"))
        return signal._replace(action=action, weight=SPECIFIC, sure=sure)

    def _matches(self, text: str, of_a_worker: bool) -> Iterator[tuple[int, Signal]]:
        """Skip kernel patterns in a worker's output, as the worker can only be quoting them."""
        for cause in list(self._own):
            own = self._overrides[cause].action
            signal = Signal(own, cause, "", sure=own in ("fail", "restart"))
            yield from ((offset, signal) for offset in self._find(cause, text))
        for code in (
            () if of_a_worker else chain(_CODES.finditer(text), _RELAYED_CODES.finditer(text))
        ):
            read = xids.read_sxid if text.endswith("S", 0, code.start()) else xids.read_xid
            cause, action = read(int(code[2]), code[3])
            signal = Signal(action or "reboot", cause, "", code[1], sure=bool(action))
            yield code.start(), self.adjust(signal)
        for row, pattern in self._rows:
            if not (of_a_worker and row in KERNEL):
                signal = self.adjust(Signal(row.action, row.cause, "", "", row.weight, row.sure))
                yield from ((match.start(), signal) for match in pattern.finditer(text))

    def _find(self, cause: str, text: str) -> list[int]:
        try:
            matches = self._own[cause].finditer(text, timeout=self._timeout_seconds)
            return [match.start() for match in matches]
        except TimeoutError:
            del self._own[cause]
            raise BadInput(
                f"health.signals.{cause}: its pattern takes too long to match. Simplify it: "
                "nested repeats such as (a+)+ are the usual cause."
            ) from None


def strongest(signals: Iterable[Signal]) -> Signal:
    """Return the first of the most severe signals, in bounded memory however long the log."""
    kinds: dict[tuple[str, str, str], Signal] = {}
    for signal in signals:
        if signal.cause == xids.CLEARED:
            for action in _SEVERITY:
                kinds.pop(("xid_154", signal.device, action), None)
        device = signal.device if len(kinds) < _MAX_KINDS else ""
        kinds.setdefault((signal.cause, device, signal.action), signal)
    return max(kinds.values(), key=_severity, default=NOTHING)


def _severity(signal: Signal) -> tuple[int, int, bool]:
    return _SEVERITY.index(signal.action), signal.weight, signal.sure


def shown(signal: Signal) -> str:
    """Return the signal's evidence as one short line."""
    return one_line(signal.evidence, _MAX_EVIDENCE)
