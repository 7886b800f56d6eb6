"""Finds the objects behind an iterable, and restores what earlier passes left in them."""

import functools
import gc
import math
import pickle
import random
import re
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.state.encoding import decode, encode

# The search is bounded, since a dataset may hold millions of objects, and a collator a model.
_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 1000, 10, 64
_MAX_ARRAY_BYTES = 64 << 20
_SCALARS = (int, float, str, bytes, type(None), np.generic)
_ARRAYS = (np.ndarray, torch.Tensor)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SEED_OR_EPOCH = re.compile(r"(^|_)seed$|^_?(cur_|current_)?epoch$")
FABRIC_LOADER = ("_FabricDataLoader", "lightning", "lightning_fabric")
_SAMPLES = ("data_source", "dataset")  # where a sampler keeps the dataset, which may be a list
_EPOCH_COUNTERS = ("iteration", "_num_iter_calls", "epoch")
# The attributes that each object had when this process first saw it, by the object's id.
_first_seen: dict[int, dict[str, bytes]] = {}


def reachable(roots: Iterable[object], *, without: object = None) -> dict[str, Any]:
    """Return the objects that the roots hold, by names that are the same in every process."""
    found: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    seen = {id(without): without}
    queue = deque((root, 0) for root in roots)
    while queue and len(seen) < _MAX_OBJECTS:
        value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, (*_SCALARS, *_ARRAYS, type, ModuleType)):
            continue
        seen[id(value)] = value
        # A name by class outlasts a resize, which adds or removes a wrapper around a sampler.
        kind = type(value).__name__
        found[f"{kind}{counts[kind] or ''}"] = value
        counts[kind] += 1
        if depth < _MAX_DEPTH:
            queue.extend((child, depth + 1) for child in _children(value))
    return found


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own table of attributes, or an empty one if it has none."""
    try:
        table = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return table if isinstance(table, dict) else {}


def _children(value: Any) -> Iterable[object]:
    if isinstance(value, (*_COLLECTIONS, dict)):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _MAX_ITEMS else ()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        cells = gc.get_referents(*value.__closure__ or ())
        return *cells, value.__defaults__, *_global_generators(value)
    if isinstance(value, GeneratorType):
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else ()
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        return gc.get_referents(value)
    skipped = torch_compat.KEPT_ITERATOR if isinstance(value, DataLoader) else None
    held = [item for name, item in attributes_of(value).items() if name != skipped]
    kind: type = type(value)
    return *held, *(one for method in _methods(kind) for one in _global_generators(method))


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> list[FunctionType]:
    classes = [one for one in kind.__mro__ if not str(one.__module__).startswith("torch.")]
    return [item for one in classes for item in vars(one).values() if type(item) is FunctionType]


def _global_generators(function: FunctionType) -> list[object]:
    """Return the random generators that a function names among its module's variables."""
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return [value for value in named if issubclass(type(value), kinds)]


def is_instance_of(value: object, name: str, *packages: str) -> bool:
    """Whether a value is of a library's class, without importing the library."""
    # `isinstance` would be misled too: Accelerate's loaders give DataLoader as their `__class__`.
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] in packages
        for kind in type(value).__mro__
    )


class Attributes:
    """A copy of the seeds, counters and orders in samplers and datasets, from the start of a pass.

    A resumed process has not run the earlier passes, so it lacks what they changed.
    """

    def __init__(self, objects: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is what another process has encoded, and is restored before the copy is made."""
        self._owners = {name: one for name, one in objects.items() if _is_data_source(one)}
        self._copies = {name: _copy_attributes(one) for name, one in self._owners.items()}
        for name, owner in self._owners.items():
            if id(owner) not in _first_seen:
                with suppress(TypeError):
                    weakref.finalize(owner, _first_seen.pop, id(owner), None)
                    _first_seen[id(owner)] = self._copies[name]
        if saved:
            self.restore(saved)
            self._copies = {name: _copy_attributes(one) for name, one in self._owners.items()}

    @functools.cached_property
    def encoded(self) -> dict[str, Any]:
        """The attributes that the script's set-up might not give again, as JSON data."""
        changed = {}
        for name, copies in self._copies.items():
            first = _first_seen.get(id(self._owners[name]), copies)
            for key, copy in copies.items():
                if first.get(key) != copy or _may_be_unseen(self._owners[name], key):
                    # If the order depends on one that is left out, the resume gives a notice.
                    with suppress(BadInput):
                        changed[f"{name}.{key}"] = encode(pickle.loads(copy), key, None)
        return changed

    def restore(self, encoded: Mapping[str, Any]) -> None:
        """Set the attributes that another process encoded."""
        for path, node in encoded.items():
            name, key = path.rsplit(".", 1)
            if name in self._owners:
                attributes_of(self._owners[name])[key] = decode(node, {})

    def rewind(self) -> None:
        """Set the attributes that have changed back to this copy."""
        for name, owner in self._owners.items():
            for key, now in _copy_attributes(owner).items():
                if self._copies[name].get(key, now) != now:
                    attributes_of(owner)[key] = pickle.loads(self._copies[name][key])


def _may_be_unseen(owner: object, key: str) -> bool:
    """Whether an attribute may have been drawn at random, or counted up, before it was seen."""
    has_samples = hasattr(type(owner), "__getitem__") and not isinstance(owner, IterableDataset)
    return not has_samples and (key in _EPOCH_COUNTERS or bool(_SEED_OR_EPOCH.search(key)))


def _is_data_source(value: object) -> bool:
    is_source = hasattr(type(value), "__iter__") or isinstance(value, Dataset)
    is_excluded = isinstance(value, torch.nn.Module | Iterator | Mapping)
    # Hugging Face's streams make their state anew in each pass, and a bar's is not the data's.
    is_library = type(value).__module__.partition(".")[0] in ("datasets", "tqdm")
    return is_source and not (is_excluded or is_library) and bool(attributes_of(value))


def _copy_attributes(owner: Any) -> dict[str, bytes]:
    copies = {}
    for key, value in attributes_of(owner).items():
        if isinstance(owner, DataLoader) or is_instance_of(owner, *FABRIC_LOADER):
            is_state = key in _EPOCH_COUNTERS
        elif isinstance(owner, IterableDataset):
            is_state = type(value) is int and not key.endswith(("pid", "fd"))
        elif hasattr(type(owner), "__getitem__"):
            # Its other attributes are samples, or caches that it fills again.
            is_state = type(value) is int and bool(_SEED_OR_EPOCH.search(key))
        else:
            is_state = key not in _SAMPLES and _pickled_bytes(value) <= _MAX_ARRAY_BYTES
        if is_state:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                copies[key] = pickle.dumps(value)
    return copies


def _pickled_bytes(value: Any) -> float:
    """Estimate a copy's size, from a collection's first item. Infinite if it is no data."""
    if isinstance(value, torch.Tensor):  # a view is pickled with all of its storage
        return value.untyped_storage().nbytes() if value.layout == torch.strided else math.inf
    if isinstance(value, np.ndarray):
        return math.inf if value.dtype == object else value.nbytes
    if isinstance(value, (*_COLLECTIONS, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) * _pickled_bytes(first)
    return 1 if isinstance(value, _SCALARS) else math.inf
