"""Hands the protector what is too large for a rank's position, such as a callback's EMA."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.frameworks.common.changed_attributes import table_of
from regrow.training.state.encoding import encode


def holder_of(
    owners: Mapping[str, Any], known: Iterable[Any], without: Collection[str]
) -> nn.Module:
    """Return a module whose plain attributes are the owners' models, optimizers and the like.

    The protector searches those, and saves only what changes, so a frozen teacher costs no copy.
    """
    holder, own = nn.Module(), set(map(id, known))
    vars(holder).update(
        (path.replace(".", "_"), value)
        for path, value in stateful_attributes(owners, without)
        if id(value) not in own
    )
    return holder


def stateful_attributes(
    owners: Mapping[str, Any], without: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each attribute that has a `state_dict` and is no data."""
    for name, owner in owners.items():
        for key, value in list(vars(owner).items()):
            is_stateful = hasattr(type(value), "load_state_dict")
            if is_stateful and key not in without and not isinstance(value, Dataset | DataLoader):
                yield f"{name}.{key}", value


class LargeAttributes:
    """Attributes that hold many tensors. The protector keeps one copy of them for all ranks."""

    def __init__(
        self, owners: Mapping[str, Any], paths: Callable[[], Iterable[str]], device: torch.device
    ) -> None:
        """`paths` lists those that are large now, each as its owner's name and its own."""
        self._owners, self._paths, self._device = owners, paths, device
        self._loaded: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for path in sorted({*self._paths(), *self._loaded}):
            try:
                held, key = self._find(path)
                encode(held[key], path, {})
            except (LookupError, BadInput):
                continue
            state[path] = held[key]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, value in state.items():
            try:
                held, key = self._find(path)
            except LookupError:  # a later run's script has no such callback
                continue
            own = [one for one in torch_compat.tree_leaves(held.get(key)) if torch.is_tensor(one)]
            copy = functools.partial(_copy_to, own[0].device if own else self._device)
            held[key] = torch_compat.map_tensors(copy, value)
            self._loaded.add(path)

    def _find(self, path: str) -> tuple[MutableMapping[str, Any], str]:
        name, *inner, key = path.split(".")
        owner = self._owners[name]
        for part in inner:
            owner = owner[int(part)] if part.isdigit() else getattr(owner, "__dict__", {})[part]
        return table_of(owner), key


def _copy_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device, copy=True)
