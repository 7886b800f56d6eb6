"""Refuses a sampler or a stream whose order no restart could make again."""

import ast
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, GeneratorType

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility.seeding import unrepeatable_seed
from regrow.training.cursors.objects import methods_of
from regrow.training.discovery import frames

# What these seed is kept in an attribute and saved, or decides no order.
_HARMLESS = ("__init__", "__post_init__", "__getitem__", "__getitems__", "__call__")


def require_repeatable(objects: Iterable[object]) -> None:
    """Raise if the script's own code for one of these takes its seed from the clock or the like."""
    for code in dict.fromkeys(code for one in objects for code in _code_of(one)):
        if call := _unrepeatable_seed(code):
            raise BadInput(
                f"{code.co_filename}, line {call.lineno}: `{ast.unparse(call)}` gives the data an "
                "order that cannot be made again after a fault, so samples would be repeated or "
                "left out. Seed it from the epoch or from torch's generator, or use "
                "`np.random.default_rng()` or `random.Random()`, whose seeds Regrow saves."
            )


def _code_of(value: object) -> list[CodeType]:
    if isinstance(value, GeneratorType):
        return [value.gi_code]
    if isinstance(value, FunctionType):
        return [value.__code__] if frames.is_generator(value.__code__) else []
    kind: type = type(value)
    methods = methods_of(kind) if hasattr(kind, "__iter__") else []
    return [one.__code__ for one in methods if one.__name__ not in _HARMLESS]


@functools.lru_cache(maxsize=1024)
def _unrepeatable_seed(code: CodeType) -> ast.Call | None:
    function = frames.own_function(code)
    return unrepeatable_seed(function) if function else None
