"""Refuses data that the script chooses with its model, in code that a resume runs again.

That code would see the later weights, and choose other data for the rest of the pass.
"""

from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility import liveness
from regrow.training.cursors.objects import attributes_of, reachable
from regrow.training.discovery import frames


def require_independent(
    iterable: Any, script: Iterable[FrameType], optimizers: Iterable[Optimizer]
) -> None:
    """Refuse a loop over what comes from the weights. `script` has the innermost frame first."""
    trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    for depth, frame in enumerate(script):
        if not (scope := frames.scope_of(frame)):
            continue
        values = frames.read(frame, {*frames.own_names(frame.f_code), *frame.f_code.co_names})
        models = frozenset(name for name, one in values.items() if _is_model(one, trained))
        found = liveness.computed_from(scope, frame.f_lineno, models)
        if names := sorted(found.names & values.keys()):
            held = {id(one) for one in _data_in(iterable)}
            names = [name for name in names if id(values[name]) in held]
        if names or (found.reaches_line and not depth):
            raise BadInput(
                f"guard.loop, at line {frame.f_lineno}: {f'`{names[0]}`' if names else 'its data'} "
                "is computed with the model, so a resume would compute other data from the later "
                "weights. Keep the choice in guard.state, make it under `if not guard.replaying`, "
                "and build the loader from guard.state."
            )
        if found.has_protect:
            return


def _is_model(value: Any, trained: set[int], depth: int = 0) -> bool:
    """A module that is trained, or a function of the script that names one."""
    if isinstance(value, nn.Module):
        return any(id(one) in trained for one in value.parameters())
    if depth or not isinstance(value, FunctionType):
        return False
    named = (value.__globals__.get(name) for name in value.__code__.co_names)
    is_own = not frames.is_library(value.__code__.co_filename)
    return is_own and any(_is_model(one, trained, 1) for one in named)


def _data_in(iterable: Any) -> Iterator[Any]:
    """Yield the loaders and datasets, and their samples. A cursor restores a sampler itself."""
    if isinstance(iterable, list | tuple):
        yield iterable
    for one in reachable([iterable]).values():
        if issubclass(type(one), DataLoader | Dataset):
            yield one
        for value in attributes_of(one).values() if issubclass(type(one), Dataset) else ():
            if hasattr(type(value), "__getitem__") and not isinstance(value, str):
                yield from [value, *(value[:8] if type(value) is tuple else ())]
