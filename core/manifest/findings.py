"""Collects a translation's errors and notes, and tracks which manifest fields were read."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TranslationFindings:
    """The errors, obstacles, notes and unused fields found while translating a manifest."""

    errors: list[str] = field(default_factory=list)  # no job can be described
    obstacles: list[str] = field(default_factory=list)  # it can be described, and not yet run
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def no_effect(self, where: str, why: str) -> None:
        """Note that a field has no effect, and why."""
        self.unused.append(f"{where}: {why}")


class FieldReader:
    """Reads one mapping of a manifest. Fields that are never taken are reported as unused."""

    def __init__(self, value: object, path: str, findings: TranslationFindings) -> None:
        self.path, self.findings = path, findings
        if value is not None and not isinstance(value, dict):
            findings.errors.append(f"{path}: must be a mapping, such as {{key: value}}.")
        self._left: dict[str, Any] = dict(value) if isinstance(value, dict) else {}
        self._asked: list[str] = []
        self._inner: list[FieldReader] = []
        self.given = bool(self._left)

    def where(self, key: str) -> str:
        """Return a field's path in the manifest."""
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str) -> Any:
        """Return a field's value, or None, and mark it as read."""
        self._asked.append(key)
        return self._left.pop(key, None)

    def text(self, key: str) -> str | None:
        """Take a field that must be a scalar."""
        if (value := self.take(key)) is None or isinstance(value, str):
            return value
        self.findings.errors.append(f"{self.where(key)}: must be one value, not a list or mapping.")
        return None

    def items(self, key: str) -> list[Any]:
        """Take a field that must be a list."""
        if (value := self.take(key)) is None or isinstance(value, list):
            return value or []
        self.findings.errors.append(f"{self.where(key)}: must be a list, such as [a, b].")
        return []

    def part(self, key: str) -> "FieldReader":
        """Take a field that must be a mapping, and return its reader."""
        self._inner.append(inner := FieldReader(self.take(key), self.where(key), self.findings))
        return inner

    def parts(self, key: str) -> list["FieldReader"]:
        """Take a field that must be a list of mappings, and return their readers."""
        inner = [
            FieldReader(item, f"{self.where(key)}[{index}]", self.findings)
            for index, item in enumerate(self.items(key))
        ]
        self._inner += inner
        return inner

    def ignore(self, key: str, why: str) -> None:
        """Take a field, and note why it has no effect if it is there."""
        if self.take(key) is not None:
            self.findings.no_effect(self.where(key), why)

    def rest(self) -> dict[str, Any]:
        """Take all remaining fields."""
        left, self._left = self._left, {}
        return left

    def unread(self) -> Iterator[str]:
        """Yield a message for each field that was never taken, here or in a nested mapping."""
        for key in self._left:
            meant = difflib.get_close_matches(key, self._asked, n=1, cutoff=0.8)
            hint = f". Did you mean {meant[0]}?" if meant else ""
            yield f"{self.where(key)}: Regrow does not know this field{hint}"
        yield from self.unread_inside()

    def unread_inside(self) -> Iterator[str]:
        """Yield the messages of `unread` for the nested mappings only."""
        for inner in self._inner:
            yield from inner.unread()
