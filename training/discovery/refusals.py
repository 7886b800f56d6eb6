"""Refuses, from its source and before its first step, a loop whose state could not be restored."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility.dataflow import DataFlow
from regrow.training.discovery import frames, hooks
from regrow.training.discovery.introspection import members, trained_names, visible_to

_WITH_WEIGHTS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# A recursive helper can be given new objects without end.
_MAX_CALLS = 500


def require_restorable(*, ranks_can_be_lost: bool, restores_counters: bool = False) -> None:
    """Check the loop that is about to draw its first step."""
    for frame in frames.loop_frames():
        if not (flow := frames.flow_of(frame)):
            continue
        values = frames.read(frame, flow.used)
        trained, optimizers = trained_names(values)
        for source in flow.iterators(trained, optimizers):
            _refuse_iterator(source, values)
        _refuse_iterators_in_helpers(flow, values, {})
        _refuse_additions(flow, trained, values)
        if not restores_counters and flow.counter_drives(trained, optimizers):
            raise BadInput(
                f"run.steps: the training depends on `{flow.counter}`, which enumerate counts "
                "from the start again after a fault. Use step.number, which counts from 1."
            )
        for name in sorted(flow.assigned & flow.read_first):
            _refuse_reconstruction(name, flow.callees(name), values)
        for name in flow.copied_on_some_ranks(trained) if ranks_can_be_lost else ():
            raise BadInput(
                f"run.steps: `{name}` is a copy of the weights that only one rank keeps, so it "
                "would be lost with that rank. Keep it on every rank, or save it to a file."
            )


def _resolve(source: str, values: Mapping[str, Any]) -> Any:
    root, *attributes = source.split(".")
    return functools.reduce(_attribute, attributes, values.get(root))


def _attribute(owner: Any, name: str) -> Any:
    """A property is not run: a meter's mean, say, divides by zero before the first step."""
    is_computed = isinstance(getattr(type(owner), name, None), property | functools.cached_property)
    return (
        None
        if is_computed and name not in getattr(owner, "__dict__", ())
        else getattr(owner, name, None)
    )


def _refuse_reconstruction(name: str, callees: list[str], values: Mapping[str, Any]) -> None:
    """Now, and not at the step that makes it."""
    for callee in callees:
        kind = _resolve(callee, values)
        kind = kind if isinstance(kind, type) else type(values.get(name))
        if issubclass(kind, Optimizer | LRScheduler | AveragedModel):
            raise made_in_the_loop(name, kind)


def _refuse_additions(flow: DataFlow, trained: set[str], values: Mapping[str, Any]) -> None:
    """Now, and not at the step that adds a hook or a layer with weights."""
    for name in flow.hooked(trained):
        raise hooks.changed_in_the_loop(name)
    for target, callee in flow.installed():
        kind = _resolve(callee, values)
        has_weights = isinstance(kind, type) and issubclass(kind, _WITH_WEIGHTS)
        if has_weights and isinstance(values.get(re.split(r"\W", target)[0]), nn.Module):
            raise made_in_the_loop(target, kind)


def made_in_the_loop(name: str, kind: type) -> BadInput:
    """Make the error for a stateful object that the loop creates and keeps."""
    return BadInput(
        f"run.steps: `{name}` ({kind.__name__}) is made inside the loop and kept from step to "
        "step, so it could not be restored after a fault. Make it before run.steps, and let the "
        "loop choose when to use it."
    )


def _refuse_iterators_in_helpers(
    flow: DataFlow, values: Mapping[str, Any], seen: dict[Any, Any]
) -> None:
    """Follows calls to any depth. `seen` keeps the arguments, so that their ids stay their own."""
    is_helper = bool(seen)
    for call in flow.feeding_calls(*trained_names(values)):
        callee, given = ast.unparse(call.func), [ast.unparse(one) for one in call.args]
        if callee == "next" and given and is_helper:
            _refuse_iterator(given[0], values)
        arguments = [_resolve(one, values) for one in given]
        keywords = {one.arg: _resolve(ast.unparse(one.value), values) for one in call.keywords}
        for function, bound in _functions(_resolve(callee, values)):
            passed = dict(zip(function.__code__.co_varnames, (*bound, *arguments), strict=False))
            passed |= {name: one for name, one in keywords.items() if name}
            key = (function, *map(id, passed.values()))
            if key in seen or len(seen) >= _MAX_CALLS:
                continue
            if inner := frames.flow_in(function.__code__):
                seen[key] = passed
                _refuse_iterators_in_helpers(inner, (visible_to(function) or {}) | passed, seen)


def _functions(called: Any) -> Iterator[tuple[FunctionType, tuple[Any, ...]]]:
    """The functions that a call runs, each with its `self`. A module may call any of its layers."""
    if isinstance(called, nn.Module):
        routines = [_attribute(one, "forward") for one in called.modules()]
    elif callable(called) and not inspect.isroutine(called):
        routines = [_attribute(called, "__call__")]
    else:
        routines = [called]
    for one in routines:
        function, bound = (one.__func__, (one.__self__,)) if type(one) is MethodType else (one, ())
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType):
            yield function, bound


def _refuse_iterator(source: str, values: Mapping[str, Any]) -> None:
    value = _resolve(source, values)
    is_steps = getattr(getattr(value, "gi_code", None), "co_qualname", "") == "Loop._steps"
    is_steps |= getattr(value, "gi_running", False)  # it is drawing from a `guard.loop`
    if isinstance(value, Iterator) and not is_steps and members(value) is None:
        raise BadInput(
            f"run.steps: the training depends on next({source}), and the position of a "
            f"{type(value).__name__} cannot be restored after a fault. Compute the value from "
            "step.number, or draw it from an object with state_dict and load_state_dict."
        )
