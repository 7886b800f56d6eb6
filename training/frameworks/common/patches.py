"""Replaces attributes of a framework's objects for the length of one call of its loop."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """A context manager that undoes its replacements when it is left."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give an object or a class another value for an attribute."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have an object call `wrapper(method, *args)` in place of one of its methods."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def skip(self, owner: Any, name: str) -> None:
        """Have one of an object's methods do nothing."""
        self.set(owner, name, lambda *_, **__: None)
