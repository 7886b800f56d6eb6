"""Saves what changes in the plain attributes of callbacks, datasets and the like, for each rank."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import islice
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler

from regrow.core.common.errors import BadInput
from regrow.training.discovery.change_codec import generator_state, set_generator_state
from regrow.training.discovery.introspection import GENERATORS
from regrow.training.discovery.trackers import ABSENT, SCALARS, Fields
from regrow.training.frameworks.common.position_values import Position, ValueEncoder, read_value
from regrow.training.frameworks.common.records import (
    Rebuilder,
    fields_of,
    is_plain_class,
    is_the_scripts,
)
from regrow.training.state.encoding import as_bytes

_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_DATA = (*SCALARS, *_CONTAINERS, *GENERATORS, torch.Tensor, np.ndarray, np.generic)
_MAX_DEPTH = 4
_SAMPLES = 16
_MAX_HASHED = 4096


def is_data(value: Any) -> bool:
    """Whether a value is of a kind that can be saved, unlike an open file or a connection."""
    return isinstance(value, _DATA)


def closure_owner(cells: Mapping[str, CellType]) -> object:
    """Return an object whose attributes read and write a function's closure variables."""

    def variable(cell: CellType) -> property:
        def read(_: object) -> Any:
            try:
                return cell.cell_contents
            except ValueError as error:  # it is not yet assigned
                raise AttributeError from error

        return property(read, lambda _, value: setattr(cell, "cell_contents", value))

    variables = {name: variable(cell) for name, cell in cells.items() if name != "__class__"}
    return type("Closure", (_Closure,), variables | {"__slots__": ()})()


class _Closure:
    """Each subclass has a property for each of one function's closure variables."""


def table_of(owner: Any) -> MutableMapping[str, Any]:
    """Return an object's attributes, or the values that a class holds, as a mapping to write to."""
    if isinstance(owner, _Closure):
        return Fields(owner, [n for n, one in vars(type(owner)).items() if type(one) is property])
    if not isinstance(owner, type):
        own: dict[str, Any] = vars(owner)
        return own
    values = {name: one for name, one in vars(owner).items() if not name.startswith(("__", "_abc"))}
    return Fields(owner, [name for name, one in values.items() if not hasattr(one, "__get__")])


@dataclass
class _Attribute:
    first: Any  # what the script's set-up left there
    fingerprint: Any
    encoder: ValueEncoder
    entries: Position | None = None  # None until it changes, and empty if it cannot be saved


class ChangedAttributes:
    """The attributes of some objects, of which those that differ from the set-up's are saved.

    An attribute that is left alone keeps the script's value, so an edited setting takes effect in
    a later run. One that cannot be encoded is left to the set-up too.
    """

    def __init__(
        self, name: str, max_bytes: int, ignores: Callable[[str, Any], bool] = lambda *_: False
    ) -> None:
        """`max_bytes` limits a value or an item of a list. `ignores` tells what others save."""
        self._name, self._max_bytes, self._ignores = name, max_bytes, ignores
        self._owners: dict[str, tuple[Any, Callable[[str], bool]]] = {}
        self._attributes: dict[str, dict[str, _Attribute]] = {}
        self._tracked: dict[int, str] = {}  # the owners' paths, by their ids
        self.too_large: set[str] = set()
        self._unsavable: set[str] = set()

    def track(
        self,
        path: str,
        owner: Any,
        without: Callable[[str], bool] = lambda _: False,
        *,
        datasets: bool = False,
    ) -> None:
        """Track an object, and the script's objects that it holds. Only `datasets` enters those."""
        found = []
        for inner_path, one in _owners_in(owner, path, datasets=datasets):
            if one is not owner and without(inner_path.removeprefix(f"{path}.").partition(".")[0]):
                continue
            if id(one) not in self._tracked:
                if replaced := self._owners.get(inner_path):
                    self._tracked.pop(id(replaced[0]))
                self._tracked[id(one)] = inner_path
                self._owners[inner_path] = one, without if one is owner else _private_in(one)
                self._attributes[inner_path] = {}
                found.append(inner_path)
        for inner_path in found:
            self._take_first(inner_path)

    def rebase(self) -> None:
        """Count what has changed since the last `save` as set-up, which every restart repeats."""
        for path in self._owners:
            self._take_first(path)

    def save(self, only: tuple[type, ...] = (object,)) -> Position:
        """Return the entries of every attribute that has changed, among values of those types."""
        position: Position = {}
        names = []
        for path, known in self._attributes.items():
            values = {k: v for k, v in self._values(path).items() if isinstance(v, only)}
            self._update(path, values)
            for name, value in values.items():
                if entries := known[name].entries:
                    position |= entries
                    names.append([path, name, value is known[name].first])
        return position | {self._name: names}

    def load(self, position: Mapping[str, Any]) -> None:
        """Set the attributes that `save` has put into a position."""
        rebuilder = Rebuilder({path: owner for path, (owner, _) in self._owners.items()})
        # What is filled in place comes first, as other attributes may hold it too.
        for path, name, in_place in sorted(
            position.get(self._name, ()), key=lambda one: not one[2]
        ):
            if path in self._owners:
                table = table_of(self._owners[path][0])
                into = table.get(name) if in_place else None
                value = read_value(position, self._key(path, name), rebuilder, into)
                _write(table, name, value, in_place=in_place)
                one = self._attribute(path, name)
                one.fingerprint, one.entries = ABSENT, {}  # so that it is saved again

    def warnings(self, is_held: Callable[[str], bool]) -> set[str]:
        """Name what has changed and is not saved. `is_held` tells the large ones that are."""
        large = {path for path in self.too_large if not is_held(path)}
        reasons = dict.fromkeys(large, "is too large to save for each rank")
        reasons |= dict.fromkeys(self._unsavable, "holds objects that are no plain data")
        return {
            f"`{path}` changes in training and {reason}, so a fault resets it"
            for path, reason in reasons.items()
        }

    def _update(self, path: str, values: Mapping[str, Any]) -> None:
        changed = {}
        for name, value in values.items():
            one, fingerprint = self._attribute(path, name), self._fingerprint(value)
            if fingerprint != one.fingerprint:
                one.fingerprint, changed[name] = fingerprint, value
        made_opaque = False
        for name, value in sorted(changed.items(), key=lambda item: is_data(item[1])):
            # A flag that rose as an object was made may say that it is there.
            is_saved = not (made_opaque and value is True) and self._should_save(value)
            entries = self._encode(path, name, value) if is_saved else {}
            made_opaque |= not (entries or is_data(value))
            self._attribute(path, name).entries = entries

    def _should_save(self, value: Any) -> bool:
        """Not a library's object, such as a file, nor what the protector or a cursor restores."""
        kind: type = type(value)
        is_restored = hasattr(kind, "load_state_dict") or isinstance(value, Dataset | Sampler)
        is_own = is_the_scripts(kind) and not is_restored
        return is_data(value) or is_own or fields_of(value) is not None

    def _fingerprint(self, value: Any) -> Any:
        return id(value) if id(value) in self._tracked else _fingerprint(value)

    def _encode(self, path: str, name: str, value: Any) -> Position:
        one = self._attribute(path, name)
        if isinstance(value, GENERATORS):
            return one.encoder.entries(generator_state(value)) if value is one.first else {}
        fields = {} if id(value) in self._tracked else fields_of(value) or {}
        parts = (value, *fields.values())
        if isinstance(value, nn.Parameter) or any(self._ignores(path, part) for part in parts):
            return {}
        try:
            if type(value) is list and len(value) * 8 > self._max_bytes:
                raise OverflowError
            # Such as Lightning's `hparams`, which is filled in place again.
            is_subclass = isinstance(value, dict) and value is one.first
            return one.encoder.entries(dict(value) if is_subclass else value)
        except OverflowError:
            (self.too_large if is_data(value) else self._unsavable).add(f"{path}.{name}")
        except (BadInput, RecursionError):
            self._unsavable.add(f"{path}.{name}")
        return {}

    def _check_size(self, value: Any) -> None:
        if id(value) not in self._tracked and _estimated_bytes(value) > self._max_bytes:
            raise OverflowError

    def _take_first(self, path: str) -> None:
        for name, value in self._values(path).items():
            if (one := self._attribute(path, name)).entries is None:
                one.first, one.fingerprint = value, self._fingerprint(value)

    def _values(self, path: str) -> dict[str, Any]:
        owner, without = self._owners[path]
        return {name: value for name, value in list(table_of(owner).items()) if not without(name)}

    def _attribute(self, path: str, name: str) -> _Attribute:
        if name not in (known := self._attributes[path]):
            encoder = ValueEncoder(self._key(path, name), self._check_size, self._tracked)
            known[name] = _Attribute(ABSENT, ABSENT, encoder)
        return known[name]

    def _key(self, path: str, name: str) -> str:
        return f"{self._name}.{path}.{name}"


def _private_in(owner: Any) -> Callable[[str], bool]:
    """A library's private attributes may belong to its process."""
    is_own = is_the_scripts(type(owner))
    return lambda name: not is_own and name.startswith("_")


def _owners_in(
    owner: Any, path: str, *, datasets: bool, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    if not isinstance(owner, type) and type(getattr(owner, "__dict__", None)) is not dict:
        return
    yield path, owner
    for name, value in list(table_of(owner).items()) if depth < _MAX_DEPTH else ():
        is_short = type(value) in (list, tuple) and len(value) <= _SAMPLES
        inner = {f"{name}.{at}": one for at, one in enumerate(value)} if is_short else {name: value}
        for key, one in inner.items():
            if isinstance(one, Dataset):  # a cursor restores streams and samplers
                enters = datasets and not isinstance(one, IterableDataset)
            else:
                enters = is_plain_class(type(one))
            if enters:
                yield from _owners_in(one, f"{path}.{key}", datasets=datasets, depth=depth + 1)


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """A cheap value that changes when `value` does. Of a large one it reads only samples."""
    if type(value) in SCALARS or isinstance(value, np.generic):
        return type(value), value if value == value else "nan"
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:: value.size // _MAX_HASHED + 1].tobytes()
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
        flat = value.detach().view(-1) if value.is_contiguous() else value.detach().flatten()
        return value.shape, as_bytes(flat[:: len(flat) // _MAX_HASHED + 1]).numpy().tobytes()
    if isinstance(value, GENERATORS):
        return _fingerprint(generator_state(value))
    if depth < _MAX_DEPTH and not is_data(value) and (fields := fields_of(value)) is not None:
        return id(value), _fingerprint(fields, depth + 1)
    if not isinstance(value, _CONTAINERS) or depth >= _MAX_DEPTH:
        return id(value)
    if len(value) <= _SAMPLES:
        every = value.items() if isinstance(value, dict) else value
        return [_fingerprint(item, depth + 1) for item in every]
    items = value.values() if isinstance(value, dict) else value
    scalars = [item for item in islice(items, _MAX_HASHED) if type(item) in SCALARS]
    return len(value), scalars, [_fingerprint(item, depth + 1) for item in _some_of(value)]


def _some_of(container: Any) -> list[Any]:
    if isinstance(container, list | tuple):
        return [*container[:: len(container) // 4 + 1], *container[-1:]]
    if isinstance(container, dict):
        return [*islice(container.values(), 4), *islice(reversed(container.values()), 1)]
    return list(islice(container, 4))


def _estimated_bytes(value: Any, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(value.nbytes)
    if isinstance(value, str | bytes):
        return len(value)
    value = fields_of(value) or value
    if not isinstance(value, _CONTAINERS) or not value or depth >= _MAX_DEPTH:
        return 8
    every: Collection[Any] = value.values() if isinstance(value, dict) else value
    some = every if len(every) <= _SAMPLES else _some_of(value)
    return sum(_estimated_bytes(item, depth + 1) for item in some) * len(value) // len(some)


def _write(attributes: MutableMapping[str, Any], name: str, value: Any, *, in_place: bool) -> None:
    """Keep an object that the script has changed in place, as others may hold it too."""
    own: Any = attributes.get(name)
    if own is value and name in attributes:
        return
    if isinstance(own, GENERATORS) and in_place:
        set_generator_state(own, value)
    elif not in_place or not isinstance(own, type(value)):
        attributes[name] = value
    elif isinstance(own, list | deque | dict | set):
        own.clear()
        (own.extend if isinstance(own, list | deque) else own.update)(value)
    elif isinstance(own, torch.Tensor) and own.shape == value.shape:
        own.data.copy_(value)
    elif isinstance(own, np.ndarray) and own.shape == value.shape:
        own[...] = value
    else:
        attributes[name] = value
