"""Finds the global variables and classes of a script that its hooks and models use."""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from regrow.training.discovery import frames
from regrow.training.discovery.introspection import cells_of
from regrow.training.discovery.trackers import filled
from regrow.training.frameworks.common.changed_attributes import ChangedAttributes, closure_owner
from regrow.training.frameworks.common.records import is_the_scripts

PREFIX = "script:"


def track_globals(attributes: ChangedAttributes, objects: Iterable[Any]) -> dict[str, Any]:
    """Track what the script's methods of `objects` name, and return its owners by their paths."""
    search, objects = _Search(), list(objects)
    for kind in dict.fromkeys(map(type, objects)):
        search.visit(kind, set())
    for value in (value for one in objects for value in getattr(one, "__dict__", {}).values()):
        if isinstance(value, FunctionType | functools.partial):  # as in a `LambdaCallback`
            search.visit(getattr(value, "func", value), set())
    for path, owner in search.owners.items():
        names = search.names.get(path)
        attributes.track(path, owner, lambda name, names=names: bool(names) and name not in names)  # type: ignore[misc]
    return search.owners


class _Search:
    """Follows names from method to function and class, as far as the script's own code goes."""

    def __init__(self) -> None:
        self.owners: dict[str, Any] = {}
        self.names: dict[str, set[str]] = {}  # of a module, the variables that are named
        self._seen: set[int] = set()

    def visit(self, value: Any, names: set[str]) -> None:
        """`names` are those in the code that has led to the value."""
        if isinstance(value, ModuleType):
            if (file := vars(value).get("__file__")) and not frames.is_library(file):
                self._visit_module(value, names)
        elif isinstance(value, type):
            for kind in filter(is_the_scripts, value.__mro__):
                self._visit_class(kind)
        elif isinstance(value, staticmethod | classmethod):
            self.visit(value.__func__, names)
        elif isinstance(value, property):
            self.visit(value.fget, names)
        elif isinstance(value, FunctionType):
            self._visit_function(value)

    def _visit_module(self, module: ModuleType, names: set[str]) -> None:
        path = _path(module.__name__)
        if new := (names & vars(module).keys()) - self.names.get(path, set()):
            self.owners[path] = module
            self.names.setdefault(path, set()).update(new)
            for name in sorted(new):
                self.visit(vars(module)[name], names)

    def _visit_class(self, kind: type) -> None:
        if self._is_new(kind):
            self.owners[_path(f"{kind.__module__}.{kind.__qualname__}")] = kind
            for member in list(vars(kind).values()):
                self.visit(member, set())

    def _visit_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        self.visit(getattr(function, "__wrapped__", None), set())
        if frames.is_library(function.__code__.co_filename):
            return
        names = set(_names_in(function.__code__))
        self.visit(sys.modules.get(function.__globals__.get("__name__", "")), names)
        if (cells := cells_of(function)).keys() - {"__class__"}:
            path = _path(f"{function.__module__}.{function.__qualname__}")
            while path in self.owners:  # one function can make many
                path += "+"
            self.owners[path] = closure_owner(cells)
        for value in filled(cells).values():
            self.visit(value, names)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _path(name: str) -> str:
    """A dot separates an owner from its attributes."""
    return PREFIX + name.replace(".", ":")
