"""Refuses a sampler or a stream whose order no restart could make again."""

import ast
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility import seeding
from regrow.training.cursors.objects import attributes_of
from regrow.training.discovery import frames


def require_repeatable(objects: Iterable[object]) -> None:
    """Raise if the script's own code for one of these takes its seed from the clock or the like."""
    for one in objects:
        function = getattr(type(one), "__iter__", one)
        if isinstance(one, GeneratorType) and one.gi_frame:
            _check(one.gi_code, one.gi_frame.f_globals, None, set())
        elif isinstance(function, FunctionType) and (
            function is not one or frames.is_generator(function.__code__)
        ):
            _check(function.__code__, function.__globals__, one, set())


def _check(code: CodeType, names: Mapping[str, Any], owner: object, seen: set[CodeType]) -> None:
    """Check a function, and the script's functions and the owner's methods that it calls."""
    if code in seen or not (tree := frames.own_function(code)):
        return
    seen.add(code)
    if call := seeding.unrepeatable_seed(tree, attributes_of(owner)):
        raise BadInput(
            f"{code.co_filename}, line {call.lineno}: `{ast.unparse(call)}` gives the data an "
            "order that cannot be made again after a fault, so samples would be repeated or "
            "left out. Seed it from the epoch or from torch's generator, or use "
            "`np.random.default_rng()` or `random.Random()`, whose seeds Regrow saves."
        )
    for call in seeding.sure_calls(tree, attributes_of(owner)):
        match call.func:
            case ast.Name(name) if isinstance(called := names.get(name), FunctionType):
                _check(called.__code__, called.__globals__, None, seen)
            case ast.Attribute(ast.Name("self"), name) if isinstance(
                called := getattr(type(owner), name, None), FunctionType
            ):
                _check(called.__code__, called.__globals__, owner, seen)
