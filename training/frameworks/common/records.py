"""Turns the script's own small objects, such as a meter or a dataclass, into plain data and back.

Unlike pickle, rebuilding one imports nothing and calls none of the class's code.
"""

import enum
import functools
import sys
from argparse import Namespace
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch

from regrow.core.common.errors import BadInput
from regrow.training.discovery import frames

# These are often installed from a clone, where their files do not look like a library's.
_FRAMEWORKS = (
    *("transformers", "accelerate", "datasets", "peft", "trl"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"),
)
_PLAIN_MODULES = ("builtins", "abc", "typing", "types", "argparse")
_MARK = "regrow.record"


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
    fields: dict[str, Any] = value._asdict() if hasattr(kind, "_fields") else vars(value)
    return None if any(map(_holds_weights, fields.values())) else fields


def to_plain(value: Any) -> Any:
    """Return a copy of `value` in which each record is a tuple of plain data."""
    if (fields := fields_of(value)) is not None:
        return _MARK, type(value).__module__, type(value).__qualname__, to_plain(dict(fields))
    return _mapped(value, to_plain)


def from_plain(value: Any) -> Any:
    """Rebuild what `to_plain` was given."""
    if not (type(value) is tuple and value and type(value[0]) is str and value[0] == _MARK):
        return _mapped(value, from_plain)
    _, module, name, fields = value
    kind, fields = _class_named(module, name), from_plain(fields)
    if issubclass(kind, enum.Enum):
        return kind[fields["name"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    vars(record).update(fields)
    return record


@functools.lru_cache(maxsize=1024)
def _is_record_class(kind: type) -> bool:
    if issubclass(kind, enum.Enum) and not issubclass(kind, enum.Flag):
        return is_the_scripts(kind)
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") and is_the_scripts(kind)
    has_only_attributes = issubclass(kind, SimpleNamespace) or all(
        one.__module__ != "builtins" and not vars(one).get("__slots__") for one in kind.__mro__[:-1]
    )
    has_dict = any("__dict__" in vars(one) for one in kind.__mro__)
    is_stateful = hasattr(kind, "load_state_dict")  # which the protector saves
    return has_only_attributes and has_dict and not is_stateful and is_plain_class(kind)


def _holds_weights(value: Any) -> bool:
    """The protector finds such tensors, and restores them in place."""
    items = value.values() if isinstance(value, dict) else value if type(value) is list else [value]
    first = next(iter(items), None)
    return isinstance(first, torch.nn.Parameter) or (torch.is_tensor(first) and first.dim() > 1)


@functools.lru_cache(maxsize=256)
def _class_named(module: str, name: str) -> type:
    """Look among the loaded classes, as one that a function defines has no name to import."""
    kinds, seen = [object], set[int]()
    while kinds:
        kind = kinds.pop()
        if (kind.__module__, kind.__qualname__) == (module, name) and _is_record_class(kind):
            return kind
        new = [one for one in type.__subclasses__(kind) if id(one) not in seen]
        seen.update(map(id, new))
        kinds += new
    raise BadInput(
        f"The saved state holds a {module}.{name}, and the script no longer defines that class. "
        "Put it back, or start over with --fresh."
    )


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = function(item)
        return copy if type(copy) is type(value) else value
    if type(value) is deque:
        return deque(map(function, value), value.maxlen)
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
