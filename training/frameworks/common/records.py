"""Turns the script's own small objects, such as a meter or a dataclass, into plain data and back.

Unlike pickle, rebuilding one imports nothing and calls none of the class's code.
"""

import enum
import functools
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from regrow.core.common.errors import BadInput
from regrow.training.discovery import frames
from regrow.training.discovery.introspection import slots_in

# These are often installed from a clone, where their files do not look like a library's.
_FRAMEWORKS = (
    *("transformers", "accelerate", "datasets", "peft", "trl"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"),
)
_PLAIN_MODULES = ("builtins", "abc", "typing", "types", "argparse")
_RECORD, _MAPPING, _KNOWN = "regrow.record", "regrow.mapping", "regrow.known"
_PLAIN_CLASSES = (dict, OrderedDict, int, float, list, set)  # of a mapping, or its default


def is_the_scripts(kind: type) -> bool:
    """Whether the script defines a class, and no library does."""
    if kind.__module__.partition(".")[0] in _FRAMEWORKS:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not frames.is_library(file) if file else kind.__module__ == "__main__"


def is_plain_class(kind: type) -> bool:
    """A subclass of a library's trainer, logger or module is not the script's data."""
    is_own = issubclass(kind, SimpleNamespace | Namespace) or is_the_scripts(kind)
    return is_own and all(
        one.__module__ in _PLAIN_MODULES or is_the_scripts(one) for one in kind.__mro__
    )


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return a record's fields, or None for any other value."""
    kind: type = type(value)
    if not _is_record_class(kind):
        return None
    if isinstance(value, enum.Enum):
        return {"name": value.name}
    if isinstance(value, tuple):
        return dict(zip(kind._fields, value, strict=True))  # type: ignore[attr-defined]
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def _set_fields(record: object, fields: Mapping[str, Any]) -> None:
    """Set fields, also those of a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(record, name, value)


def to_plain(value: Any, known: Mapping[int, str]) -> Any:
    """Return a copy of `value` in which each record is a tuple of plain data.

    `known` has the names, by id, of the objects that a restarted script makes again by itself.
    """
    convert = functools.partial(to_plain, known=known)
    if id(value) in known:
        return _KNOWN, known[id(value)]
    if isinstance(value, nn.Parameter):
        raise BadInput("A copy of a parameter would not be the model's.")
    if (fields := fields_of(value)) is not None:
        return _RECORD, _name_of(type(value)), id(value), convert(fields)
    if type(value) in (dict, OrderedDict, defaultdict):
        kind: Any = getattr(value, "default_factory", None) or type(value)
        if kind in _PLAIN_CLASSES or (isinstance(kind, type) and _is_record_class(kind)):
            items = [(convert(key), convert(item)) for key, item in value.items()]
            return _MAPPING, _name_of(kind), type(value) is defaultdict, items
    return _mapped(value, convert)


class Rebuilder:
    """Rebuilds what `to_plain` was given. A record that several values hold is made once."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self._made: dict[tuple[str, int], Any] = {}

    def rebuild(self, value: Any, into: Any = None) -> Any:
        """If `value` is a record of the class of `into`, that object is filled and returned."""
        mark = value[0] if type(value) is tuple and value and type(value[0]) is str else None
        if mark == _KNOWN:
            return self._known.get(value[1], into)
        if mark == _MAPPING:
            _, name, has_default, items = value
            kind, pairs = _class_named(name), [self.rebuild_item(pair) for pair in items]
            return defaultdict(kind, pairs) if has_default else kind(pairs)
        if mark != _RECORD:
            return _mapped(value, self.rebuild_item)
        _, name, identity, fields = value
        kind, fields = _class_named(name), self.rebuild_item(fields)
        if issubclass(kind, enum.Enum):
            return kind[fields["name"]]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields.values())
        base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
        new = into if type(into) is kind else base.__new__(kind)
        _set_fields(record := self._made.setdefault((name, identity), new), fields)
        return record

    def rebuild_item(self, value: Any) -> Any:
        """Rebuild a part of a value. It may be an older copy of a record, which is ignored."""
        is_record = type(value) is tuple and len(value) == 4 and type(value[0]) is str
        if is_record and value[0] == _RECORD and value[1:3] in self._made:
            return self._made[value[1:3]]
        return self.rebuild(value)


@functools.lru_cache(maxsize=1024)
def _is_record_class(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return is_the_scripts(kind) and not issubclass(kind, enum.Flag)
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") and is_the_scripts(kind)
    extends_builtin = any(one.__module__ == "builtins" for one in kind.__mro__[:-1])
    is_stateful = hasattr(kind, "load_state_dict")  # which the protector saves
    return is_plain_class(kind) and not (extends_builtin or is_stateful)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    return slots_in(filter(is_the_scripts, kind.__mro__))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.lru_cache(maxsize=256)
def _class_named(name: str) -> Any:
    """Look among the loaded classes, as one that a function defines has no name to import."""
    kinds, seen = deque[type]([*_PLAIN_CLASSES, object]), set[int]()
    while kinds:
        kind = kinds.popleft()
        if _name_of(kind) == name and (kind in _PLAIN_CLASSES or _is_record_class(kind)):
            return kind
        below: list[type] = type.__subclasses__(kind)
        new = [one for one in below if id(one) not in seen]
        seen.update(map(id, new))
        kinds += new
    raise BadInput(
        f"The saved state holds a {name}, and the script no longer defines that class. Put it "
        "back, or start over with --fresh."
    )


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is deque:
        return deque(map(function, value), value.maxlen)
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
