"""Describes a function or a simple object that the loop has put in place, to make it again.

Only torch's layers and losses and the script's own definitions can be named, and no constructor
runs, so a checkpoint cannot have other code called.
"""

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.discovery import frames
from regrow.training.discovery.trackers import MODULE_INTERNALS

_FUNCTIONS = (FunctionType, BuiltinFunctionType)


def deconstruct(value: Any) -> tuple[list[str], dict[str, Any]] | None:
    """Return where a value is defined and what it holds, or None if it could not be rebuilt."""
    made_by: Any = value if isinstance(value, _FUNCTIONS) else type(value)
    name = getattr(made_by, "__name__", "")
    modules = (made_by.__module__, "torch.nn.functional")
    if not (found := [one for one in modules if _definition(one, name) is made_by]):
        return None
    if made_by is value:
        return [found[0], name], {}
    if not isinstance(value, nn.Module):
        is_plain = made_by.__mro__[-2].__module__ == found[0] and made_by.__new__ is object.__new__
        return ([found[0], name], vars(value)) if is_plain and hasattr(value, "__dict__") else None
    if (
        torch_compat.own_parameters(value)
        or torch_compat.submodules(value)
        or torch_compat.has_forward_hooks(value)
    ):
        return None
    own = {key: one for key, one in vars(value).items() if key not in MODULE_INTERNALS}
    return [found[0], name], own | {torch_compat.BUFFERS: dict(torch_compat.own_buffers(value))}


def reconstruct(where: list[str], attributes: dict[str, Any]) -> Any:
    """Rebuild a value from the result of `deconstruct`."""
    if (made_by := _definition(*where)) is None:
        raise BadInput(
            f"The saved loop had begun to use `{where[1]}`, which {where[0]} no longer defines. "
            "Put it back, or start anew with --fresh."
        )
    if isinstance(made_by, _FUNCTIONS):
        return made_by
    value = object.__new__(made_by)
    if isinstance(value, torch.nn.Module):
        nn.Module.__init__(value)
    vars(value).update(attributes)
    return value


def _definition(module_name: str, name: str) -> Any:
    if (module := sys.modules.get(module_name)) is None:
        return None
    found, file = vars(module).get(name), vars(module).get("__file__")
    if module_name == "torch.nn.functional":
        return found if isinstance(found, _FUNCTIONS) else None
    is_own = file and not frames.is_library(file)
    if not (is_own or module_name.startswith("torch.nn.modules.")):
        return None
    is_defined = isinstance(found, type | FunctionType) and found.__module__ == module_name
    return found if is_defined else None
