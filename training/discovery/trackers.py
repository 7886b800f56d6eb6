"""Trackers, which tell what the loop has changed in a dict, an object, a module or a variable."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from operator import is_
from types import CellType, CodeType
from typing import Any

import numpy as np
import torch
from torch import nn

from regrow.core.reproducibility.dataflow import Role
from regrow.training import torch_compat
from regrow.training.discovery import frames
from regrow.training.state import shards

ABSENT: Any = object()
SCALARS = (bool, int, float, str, type(None))
# A longer container is taken for data, and only its length is looked at.
MAX_ITEMS = 256
LAYER = "_modules."
_SAMPLES = 256
MODULE_INTERNALS = {*vars(nn.Module()), torch_compat.COMPILED_CALL} - {"training"}


class Tracker(ABC):
    """Reads and writes one object's values by key. `first` are those that set-up left there."""

    by_rank = False  # the script may change it on some ranks only, as with the best score so far

    def __init__(self, path: str, role: Role, always: Iterable[str] = ()) -> None:
        self.path, self.role = path, role
        self.first = self.read()
        self.kept: set[Any] = set(always)  # saved even where they are as at first
        self._last_identities = self._identities()
        self._changed: set[Any] = set()

    @abstractmethod
    def read(self) -> dict[Any, Any]: ...

    @abstractmethod
    def write(self, key: Any, value: Any) -> None: ...

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path and key != "" else f"{self.path}{key}"

    def holds_process_id(self, key: Any) -> bool:
        """Tell whether a key is for a process id, which is restored as the new process's own."""
        return False

    def changes(self) -> dict[Any, Any]:
        """Return the values that differ from set-up's, or once did."""
        identities, before = self._identities(), self._last_identities
        if len(identities) != len(before) or not all(map(is_, identities, before)):
            self._last_identities, self._changed = identities, self._changed_keys()
        if not (self._changed or self.kept):
            return {}
        now = self.read()
        return {key: now.get(key, ABSENT) for key in sorted(self._changed | self.kept, key=str)}

    def restore_values(self, values: dict[Any, Any]) -> None:
        now = self.read()
        for key in now.keys() | values.keys():
            if now.get(key, ABSENT) is not values.get(key, ABSENT):
                self.write(key, values.get(key, ABSENT))

    def rewind(self) -> None:
        """Reset numbers, flags and text to what set-up left."""
        for key in self.changes():
            if type(first := self.first.get(key, ABSENT)) in SCALARS:
                self.write(key, first)

    def _identities(self) -> list[Any]:
        """List objects that stay the same while nothing changes. It runs in every step."""
        return list(self.read().values())

    def _changed_keys(self) -> set[Any]:
        now, first = self.read(), self.first
        keys = now.keys() | first.keys()
        return {key for key in keys if not _is_same(now.get(key, ABSENT), first.get(key, ABSENT))}


class Entries(Tracker):
    """Tracks a dict or an object's attributes. `only` and `without` choose among the keys."""

    def __init__(
        self,
        path: str,
        role: Role,
        entries: MutableMapping[Any, Any],
        *,
        only: Iterable[str] | None = None,
        without: Iterable[str] = (),
        always: Iterable[str] = (),
    ) -> None:
        self._entries, self._without = entries, frozenset(without)
        self._only = None if only is None else sorted(only)
        super().__init__(path, role, always)

    def read(self) -> dict[Any, Any]:
        if self._only is not None:
            return {key: self._entries[key] for key in self._only if key in self._entries}
        return {key: one for key, one in list(self._entries.items()) if key not in self._without}

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            self._entries.pop(key, None)
        else:
            self._entries[key] = value


class Carried(Entries):
    """Tracks the attributes that an object's methods change and compute their results from."""


class LibraryData(Entries):
    """Tracks the `data` among a library object's attributes, except private ones added later."""

    def __init__(
        self, path: str, role: Role, attributes: dict[str, Any], data: Mapping[str, Any]
    ) -> None:
        # A private attribute that begins as None may come to hold a file descriptor.
        unset = {key for key, one in data.items() if key[:1] == "_" and one is None}
        tracked = {key for key in data if key not in unset or self.holds_process_id(key)}
        super().__init__(path, role, attributes, without=attributes.keys() - tracked)

    def holds_process_id(self, key: Any) -> bool:
        # A library makes its generator anew if it finds that it is in another process.
        return "pid" in key

    def read(self) -> dict[Any, Any]:
        first = getattr(self, "first", self._entries)
        return {key: one for key, one in super().read().items() if key[:1] != "_" or key in first}


class Fields(MutableMapping[str, Any]):
    """A mapping over the attributes of a class, or of an object with slots."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, list(names)

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Attributes(Tracker):
    """Tracks a module's plain attributes, non-persistent buffers and submodules."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self._module = module
        super().__init__(path, Role.INVOLVED)

    def read(self) -> dict[Any, Any]:
        module = self._module
        found = {
            key: one
            for key, one in vars(module).items()
            if key not in MODULE_INTERNALS and not key.startswith("__")
        }
        found |= {f"{LAYER}{key}": one for key, one in torch_compat.submodules(module).items()}
        buffers = (
            torch_compat.non_persistent_buffers(module) & torch_compat.own_buffers(module).keys()
        )
        return found | {
            f"_buffers.{key}": torch_compat.own_buffers(module)[key] for key in sorted(buffers)
        }

    def write(self, key: Any, value: Any) -> None:
        if key.startswith(LAYER) and value is ABSENT:
            torch_compat.submodules(self._module).pop(key.removeprefix(LAYER), None)
        elif key.startswith(LAYER):
            torch_compat.submodules(self._module)[key.removeprefix(LAYER)] = value
        elif value is ABSENT:
            vars(self._module).pop(key, None)
        elif key.startswith("_buffers."):
            self._module.register_buffer(key.removeprefix("_buffers."), value, persistent=False)
        else:
            vars(self._module)[key] = value

    def _identities(self) -> list[Any]:
        module = self._module
        return [
            *vars(module).values(),
            *torch_compat.own_buffers(module).values(),
            *torch_compat.submodules(module).values(),
        ]

    def name(self, key: Any) -> str:
        return super().name(key.removeprefix(LAYER))


class Trainable(Tracker):
    """Tracks `requires_grad` of each of a module's parameters."""

    def __init__(self, path: str, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = {
            f"{name}.requires_grad".lstrip("."): p for name, p in parameters.items()
        }
        super().__init__(path, Role.INVOLVED)

    def read(self) -> dict[Any, Any]:
        return {key: one.requires_grad for key, one in self._parameters.items()}

    def write(self, key: Any, value: Any) -> None:
        if key in self._parameters:
            self._parameters[key].requires_grad_(value)


class Items(Tracker):
    """Tracks a list, a deque, a set, a long dict or a small array, which is saved whole."""

    def __init__(self, path: str, role: Role, items: Any) -> None:
        self._items = items
        super().__init__(path, role)

    def read(self) -> dict[Any, Any]:
        return {"": self._items}

    def write(self, key: Any, value: Any) -> None:
        items = self._items
        if not isinstance(items, np.ndarray):
            items.clear()
            (items.extend if isinstance(items, list | deque) else items.update)(value)
        elif items.shape == value.shape:
            items[...] = value

    def changes(self) -> dict[Any, Any]:
        if not self.kept and not all(map(_is_same, self._identities(), self._last_identities)):
            self.kept.add("")
        return self.read() if self.kept else {}

    def _identities(self) -> list[Any]:
        items = self._items
        if isinstance(items, np.ndarray):
            return [items.tobytes().hex()]
        values = items.values() if isinstance(items, dict) else items
        return [len(items), *(values if len(items) <= MAX_ITEMS else ())]


class Cells(Tracker):
    """Tracks the variables that a closure shares with the function that defined it."""

    def __init__(
        self, path: str, role: Role, cells: Mapping[str, CellType], always: Iterable[str]
    ) -> None:
        self._cells = cells
        super().__init__(path, role, always)

    def read(self) -> dict[Any, Any]:
        return filled(self._cells)

    def write(self, key: Any, value: Any) -> None:
        if key in self._cells and value is not ABSENT:
            self._cells[key].cell_contents = value


class Variable(Tracker):
    """Tracks a local variable that the running loop carries from step to step."""

    by_rank = True

    def __init__(self, code: CodeType, name: str, role: Role) -> None:
        self._code, self._name = code, name
        self._last: dict[str, Any] = {}
        super().__init__("", role, [name])

    def read(self) -> dict[Any, Any]:
        if frame := frames.running(self._code):
            self._last = frames.read(frame, [self._name])
        return self._last

    def write(self, key: Any, value: Any) -> None:
        if value is not ABSENT and (frame := frames.running(self._code)):
            frames.write(frame, key, value)

    def changes(self) -> dict[Any, Any]:
        return self.read()

    def _identities(self) -> list[Any]:
        return []


class Contents:
    """Tracks tensors that may be written in place. A group is saved once any of it changes."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.groups: dict[str, list[str]] = {}
        self.kept: set[str] = set()  # groups
        self.sharded: set[str] = set()
        self._first: dict[str, list[Any]] = {}

    def add(self, path: str, tensor: torch.Tensor, group: str) -> None:
        self.tensors[path] = tensor
        self.groups.setdefault(group, []).append(path)
        if shards.is_sharded(tensor):
            self.sharded.add(group)

    def drop(self, group: str) -> None:
        self.sharded.discard(group)
        for path in self.groups.pop(group, ()):
            del self.tensors[path]

    def record_fingerprints(self) -> None:
        """Record the first fingerprint of each group that was added since the last call."""
        for group in self.groups.keys() - self._first.keys():
            self._first[group] = self.fingerprint(group)

    def changed(self) -> list[str]:
        """List the changed tensors.

        The ranks vote on sharded ones, as one shard may hide a change.
        """
        own = self.groups.keys() - self.kept - self.sharded
        self.kept |= set(filter(self.has_changed, own))
        return [path for group in sorted(self.kept) for path in self.groups[group]]

    def has_changed(self, group: str) -> bool:
        (versions, *rows), (were, *first) = self.fingerprint(group), self._first[group]
        return versions != were or len(rows) != len(first) or not all(map(torch.equal, rows, first))

    def fingerprint(self, group: str) -> list[Any]:
        """Return versions and sampled values, as torch counts no version for a write to `.data`."""
        versions, rows = [], dict[Any, list[torch.Tensor]]()
        for path in self.groups[group]:
            whole = self.tensors[path]
            one = shards.local(whole).detach()
            # DDP writes to every buffer in every step, so a version alone is weak evidence.
            if (stride := one.numel() // _SAMPLES) > 1 or not one.is_contiguous():
                versions.append(torch_compat.version_of(whole))
            row = (
                one.view(-1)[:: stride or 1] if one.is_contiguous() else one[(0,) * (one.dim() - 1)]
            )
            rows.setdefault((one.dtype, one.device), []).append(row)
        return [versions, *(torch.cat(some).view(torch.uint8) for some in rows.values())]


def filled(cells: Mapping[str, CellType]) -> dict[Any, Any]:
    """Return the contents of the closure cells that have been assigned."""
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it is not yet assigned
            found[name] = cell.cell_contents
    return found


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)
