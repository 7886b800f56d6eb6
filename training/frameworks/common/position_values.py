"""Encodes values as entries of a position, so that one that has not changed is not sent again."""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.training.frameworks.common import records
from regrow.training.state.encoding import decode, encode

Position = dict[str, Any]
_MAX_CHUNK = 64


class ValueEncoder:
    """Encodes the successive values of one key. A list that only grows costs only its new items."""

    def __init__(
        self,
        key: str,
        check: Callable[[Any], None] = lambda _: None,
        known: Mapping[int, str] | None = None,
    ) -> None:
        """`check` sees each value or new item before it is encoded, and may raise.

        `known` is as for `records.to_plain`.
        """
        self._key, self._check, self._known = key, check, {} if known is None else known
        self._items: list[Any] = []
        self._chunks: Position = {}

    def entries(self, value: Any) -> Position:
        """Return the entries from which `read_value` rebuilds `value`."""
        if type(value) is not list or not value:
            self._items, self._chunks = [], {}
            return {self._key: self._encode(value)}
        has_grown = len(value) > len(self._items) and all(map(is_, self._items, value))
        known, chunks = self._chunks if has_grown else {}, {}
        for start, stop in _chunk_bounds(len(value)):
            key = f"{self._key}[{start}:{stop}]"
            chunks[key] = known.get(key) or [self._encode(item) for item in value[start:stop]]
        self._items, self._chunks = list(value), chunks
        return {self._key: {"length": len(value)}, **chunks}

    def _encode(self, value: Any) -> Any:
        self._check(value)
        try:
            return encode(value, self._key, None)
        except BadInput:
            return {"records": encode(records.to_plain(value, self._known), self._key, None)}


def read_value(
    position: Mapping[str, Any],
    key: str,
    rebuilder: records.Rebuilder | None = None,
    into: Any = None,
) -> Any:
    """Return the value that a `ValueEncoder` has put under `key`. A record may fill `into`."""
    node, rebuilder = position[key], rebuilder or records.Rebuilder({})
    if not (isinstance(node, dict) and "length" in node):
        return _decode(node, lambda plain: rebuilder.rebuild(plain, into))
    keys = (f"{key}[{start}:{stop}]" for start, stop in _chunk_bounds(node["length"]))
    return [_decode(item, rebuilder.rebuild_item) for one in keys for item in position[one]]


def _decode(node: Any, rebuild: Callable[[Any], Any]) -> Any:
    has_records = isinstance(node, dict) and "records" in node
    return rebuild(decode(node["records"], {})) if has_records else decode(node, {})


def _chunk_bounds(length: int) -> list[tuple[int, int]]:
    """Cut a list at powers of two, so that most chunks stay as they are when it grows."""
    bounds, start = [], 0
    while start < length:
        size = min(_MAX_CHUNK, 1 << (length - start).bit_length() - 1)
        bounds.append((start, start + size))
        start += size
    return bounds
