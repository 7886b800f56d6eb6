"""Encodes the large variables that one step hands to the next, up to a limit."""

from operator import is_
from typing import Any, NamedTuple

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.state.encoding import encode

# Each rank holds every rank's values. Of a list that only grows, a step sends just the new items.
MAX_BYTES, MAX_LIST_BYTES = 2**22, 2**25


class _List(NamedTuple):
    items: list[Any]
    nodes: list[Any]
    size: int


class LargeValues:
    """Values such as a hidden state, or an epoch's predictions so far."""

    def __init__(self) -> None:
        self._lists: dict[str, _List] = {}

    def encode(self, key: str, value: Any) -> Any:
        """Return a value as JSON data, or None if it is no data. Refuses one that is too large."""
        if type(value) is not list:
            _require_size(key, _size(value), MAX_BYTES)
            return _encoded(key, value)
        known = self._lists.pop(key, None)
        # The items of a list that has not grown may have been changed in place.
        if not (known and len(known.items) < len(value) and all(map(is_, known.items, value))):
            known = _List([], [], 0)
        new = value[len(known.items) :]
        added = _size(new)
        _require_size(key, known.size + added, MAX_LIST_BYTES)
        if (nodes := _encoded(key, new)) is None:
            return None
        nodes = known.nodes + nodes
        self._lists[key] = _List(value.copy(), nodes, known.size + added)
        return nodes


def _size(value: Any) -> int:
    return sum(getattr(one, "nbytes", 8) for one in torch_compat.tree_leaves(value))


def _encoded(key: str, value: Any) -> Any:
    try:
        return encode(value, key, None)
    except (BadInput, RuntimeError):
        return None


def _require_size(key: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadInput(
            f"guard.loop: `{key.partition('/')[2]}` goes from step to step and has "
            f"{size / 2**20:.1f} MiB. At most {limit >> 20} MiB are saved for each rank. Keep less "
            "in it, such as sums in place of predictions."
        )
