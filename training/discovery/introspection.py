"""Lists what a container, a function or an object holds, without running any of its code."""

import argparse
import dis
import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from regrow.training.discovery import frames, trackers
from regrow.training.discovery.trackers import MAX_ITEMS, SCALARS

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
DICTS = (dict, OrderedDict, defaultdict, Counter)
SEQUENCES = (list, tuple, deque, set)
_NUMERIC = (bool, int, float, np.generic, np.ndarray, torch.Tensor, *GENERATORS)
_OF_THE_PROCESS = (
    "regrow.",
    "torch.distributed.",
    "torch.utils.",
    "torch.profiler.",
    "torch.cuda.",
)


def members(value: Any) -> dict[Any, Any] | None:
    """Return what a container, a function or a script's object holds, or else None."""
    if type(value) in (*DICTS, *SEQUENCES):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        most = MAX_ITEMS * (16 if isinstance(first, torch.Tensor) else 1)
        return dict(items) if len(value) <= most and not isinstance(value, set) else {}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, functools.partial):
        return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, FunctionType):
        return visible_to(value)
    if isinstance(value, type | ModuleType):
        return _constants(value)
    if isinstance(value, DataLoader) or not _is_open(type(value)):
        return None
    if type(attributes := getattr(value, "__dict__", None)) is dict:
        return dict(attributes)
    return dict(trackers.Fields(value, slots_in(type(value).__mro__))) or None


def slots_in(classes: Iterable[type]) -> list[str]:
    """Return the names of the slots that these classes define."""
    return [
        name
        for kind in classes
        for name, one in vars(kind).items()
        if isinstance(one, MemberDescriptorType)
    ]


def _constants(owner: type | ModuleType) -> dict[Any, Any] | None:
    """Of the script's `class CFG` or `import config`."""
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    file = vars(module).get("__file__") if module else None
    if not file or frames.is_library(file):
        return None
    found = vars(owner).items()
    return {key: one for key, one in found if type(one) in SCALARS and key[:1] != "_"} or None


def visible_to(function: FunctionType) -> dict[Any, Any] | None:
    """Return the globals, defaults and closure variables that a function uses."""
    if frames.is_library(function.__code__.co_filename):  # perhaps a decorator's wrapper
        return {"function": function.__wrapped__} if hasattr(function, "__wrapped__") else None
    names = sorted(names_used(function.__code__, "LOAD_GLOBAL") & function.__globals__.keys())
    cells = trackers.filled(cells_of(function))
    defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
    return {name: function.__globals__[name] for name in names} | defaults | cells


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Return a function's closure cells by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@functools.lru_cache(maxsize=1024)
def names_used(code: CodeType, operation: str) -> frozenset[str]:
    """Return the names that a bytecode operation is applied to, nested functions included."""
    own = {one.argval for one in dis.get_instructions(code) if one.opname == operation}
    inner = [names_used(one, operation) for one in code.co_consts if isinstance(one, CodeType)]
    return frozenset(own).union(*inner)


def _is_open(kind: type) -> bool:
    """A library's object may be a connection or a progress bar, which belongs to its process."""
    if issubclass(kind, SimpleNamespace | argparse.Namespace) or hasattr(kind, "load_state_dict"):
        return True
    if kind.__name__.endswith("Config"):  # such as the one that a transformers model reads
        return True
    module = sys.modules.get(kind.__module__)
    if _is_standard(kind):
        return False
    return not frames.is_library(getattr(module, "__file__", None) or "")


def leads_to(value: Any, depth: int = 0) -> set[type]:
    """Return which of `Optimizer` and `Module` can be reached from a value."""
    if isinstance(value, Optimizer | LRScheduler):
        return {Optimizer}
    if isinstance(value, nn.Module):
        return {nn.Module} if next(value.parameters(), None) is not None else set()
    if isinstance(value, nn.Parameter):
        return {nn.Module}
    if type(value) is dict and "params" in value and "lr" in value:
        return {Optimizer}
    inside = members(value) if depth < 3 and type(value) not in SCALARS else None
    some = islice((inside or {}).values(), 4 if type(value) in SEQUENCES else 64)
    return set().union(*(leads_to(one, depth + 1) for one in some))


def trained_names(values: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """The names that lead to a model or an optimizer, and those that lead to an optimizer."""
    kinds = {name: leads_to(one) for name, one in values.items()}
    trained = {name for name, found in kinds.items() if found}
    return trained, {name for name in trained if Optimizer in kinds[name]}


def data_attributes(value: Any, *, drives: bool) -> dict[str, Any] | None:
    """Return the data in a library's object, such as a running mean, or else None.

    One that also holds other things may be a connection or a progress bar, which belongs to its
    process, so it counts only if it `drives` the training.
    """
    module, own = type(value).__module__, getattr(value, "__dict__", None)
    if _is_standard(type(value)) or module.startswith(_OF_THE_PROCESS) or type(own) is not dict:
        return None
    if isinstance(value, Iterator | type):
        return None
    data = {key: one for key, one in own.items() if _is_data(one)}
    return data if drives or len(data) == len(own) else None


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, (*_NUMERIC, *SCALARS, torch.dtype, torch.device, torch.Size)):
        return True
    if type(value) in (*DICTS, *SEQUENCES):
        inner = value.values() if isinstance(value, dict) else value
    elif _is_standard(type(value)) or not (inner := getattr(value, "__dict__", {}).values()):
        return False
    return depth < 3 and all(_is_data(one, depth + 1) for one in islice(inner, 64))


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names
