"""Turns the changes that trackers have seen into a snapshot's entries, and back."""

import copy
import hashlib
import math
import os
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility.dataflow import Role
from regrow.training import torch_compat
from regrow.training.discovery import reconstruction
from regrow.training.discovery.introspection import DICTS, GENERATORS, SEQUENCES
from regrow.training.discovery.refusals import made_in_the_loop
from regrow.training.discovery.search import StateSearch
from regrow.training.discovery.trackers import (
    ABSENT,
    LAYER,
    MAX_ITEMS,
    SCALARS,
    Attributes,
    Tracker,
    Variable,
)
from regrow.training.state import shards
from regrow.training.state.encoding import Tensors, decode, describe, encode
from regrow.training.state.overrides import carried_over
from regrow.training.state.snapshot import FOUND

# By tracker, then by key: the value, and under "first" the one that set-up gave.
Saved = dict[str, dict[str, Any]]

MAX_INLINE_BYTES = 2**16
# Of a value that does not drive the training: room for a score, and not for weights or a history.
_MAX_SCORE_BYTES = 2**6
# Beyond this, a list that does not drive the training is taken for a log.
_MAX_NUMBERS = 4096
_STATEFUL = (nn.Module, Optimizer, LRScheduler)
_GENERATORS: dict[str, Any] = dict(
    zip(("torch", "numpy", "legacy", "random"), GENERATORS, strict=True)
)


class _Unsavable(Exception):
    pass


class ChangeCodec:
    """Encodes what has changed since set-up in the state that a search has found, and restores it.

    Private values may differ by rank, and are small enough to be exchanged in every step. All
    others are shared, and their tensors are stored with the snapshot's.
    """

    def __init__(self, search: StateSearch) -> None:
        self.search = search
        self.replicated: dict[str, torch.Tensor] = {}  # weights that all ranks must have alike
        self._first: dict[str, Any] = {}  # by name, from the run's first entry
        self.max_inline_bytes = MAX_INLINE_BYTES  # of a private value that drives the training
        self._captures = 0
        self._since: dict[tuple[int, Any], int] = {}  # the capture that first saw a change

    def encode_shared(self, tensors: Tensors) -> Saved:
        """Encode the shared values, and add their tensors to `tensors`."""
        search, self.replicated = self.search, {}
        self._captures += 1
        saved = self._changes([one for one in search.trackers if not is_private(one)], tensors)
        large = self._changes(filter(self._has_large, filter(is_private, search.trackers)), tensors)
        for path in search.contents.changed():
            tensor = search.contents.tensors[path]
            saved.setdefault("contents", {})[path] = _pack(tensor.detach(), path, tensors)
            self.replicated |= {path: tensor} if path in search.weights else {}
        for path, entries in large.items():
            saved.setdefault(path, {}).update(entries)
        return saved

    def encode_private(self) -> Saved:
        """Encode this rank's own values, with their tensors inline."""
        private = list(filter(is_private, self.search.trackers))
        large = list(filter(self._has_large, private))
        saved = self._changes([one for one in private if one not in large], None)
        for tracker in large:  # such as the best score, beside a history
            for key, value in tracker.changes().items():
                if type(value) in (int, float) and type(key) in SCALARS:
                    entry = self._entry(tracker, key, value, None)
                    saved.setdefault(storage_key(tracker), {})[repr(key)] = entry
        return saved | self._generator_states()

    def restore(self, saved: Saved, tensors: Tensors, *, new_run: bool) -> list[str]:
        """Restore the values, and return a notice for each setting that the script changed."""
        search, notices = self.search, self._restore_contents(saved, tensors)
        for tracker in search.trackers:
            for entry in saved.get(storage_key(tracker), {}).values():
                key = decode(entry["key"], {})
                if "object" in entry and entry["object"] not in search.objects:
                    continue
                value, name = self._value(entry, tensors), tracker.name(key)
                first = tracker.first.get(key, ABSENT)
                if "first" in entry and not new_run:
                    self._first[name] = entry["first"]
                elif "first" in entry and type(first) in SCALARS:
                    was = decode(entry["first"], {})
                    if repr(was) != repr(first) and repr(value) != repr(first):
                        value = carried_over(name, was, first, value)
                        if tracker.role == Role.DRIVING or isinstance(tracker, Attributes):
                            notices.append(f"`{name}` was {was!r} and is now {first!r}")
                tracker.write(key, value)
                tracker.kept.add(key)
        return notices

    def _has_large(self, tracker: Tracker) -> bool:
        return _has_large(tracker, self.max_inline_bytes)

    def _generator_states(self) -> Saved:
        return {
            storage_key(path): {"": {"value": encode(generator_state(one), path, None)}}
            for path, one in self.search.generators.items()
        }

    def _changes(self, trackers: Iterable[Tracker], tensors: Tensors | None) -> Saved:
        saved: Saved = {}
        for tracker in trackers:
            if not (changes := tracker.changes()):
                continue
            if len(changes) > MAX_ITEMS + len(tracker.first) and tracker.role < Role.DRIVING:
                continue
            entries, unsaved = {}, set()
            for key, value in changes.items():
                since = self._since.setdefault((id(tracker), key), self._captures)
                try:
                    entries[repr(key)] = self._entry(tracker, key, value, tensors)
                except _Unsavable:
                    _refuse_if_stateful(tracker, key, value)
                    if not isinstance(value, (torch.Tensor, *SEQUENCES, *DICTS)):
                        unsaved.add(since)
            # A flag that rose in the step that made such an object may say that it is there.
            for key, value in changes.items() if unsaved else ():
                if value is True and key != "training" and self._since[id(tracker), key] in unsaved:
                    entries.pop(repr(key), None)
            if entries:
                saved.setdefault(storage_key(tracker), {}).update(entries)
        return saved

    def _entry(self, tracker: Tracker, key: Any, value: Any, tensors: Tensors | None) -> Any:
        name, search = tracker.name(key), self.search
        if type(key) not in SCALARS:
            raise _Unsavable
        entry: dict[str, Any] = {"key": encode(key, name, None)}
        if type(first := tracker.first.get(key, ABSENT)) in SCALARS:
            entry["first"] = self._first.get(name, encode(first, name, None))
        if isinstance(tracker, Attributes) and key.startswith(LAYER) and value is not first:
            _refuse_other_weights(name, first, value, known=id(value) in search.paths)
        if value is ABSENT:
            return entry
        if tracker.holds_process_id(key) and type(value) is int:
            return entry | ({"own_pid": True} if value == os.getpid() else {"value": value})
        if type(value) in SCALARS:
            return entry | {"value": encode(value, name, None)}
        if key != "" and id(value) in search.paths:
            return entry | {"object": search.paths[id(value)]}
        return entry | self._contents(tracker, key, value, tensors)

    def _contents(self, tracker: Tracker, key: Any, value: Any, tensors: Tensors | None) -> Any:
        name, search, first = tracker.name(key), self.search, tracker.first.get(key)
        entry: dict[str, Any] = {}
        if kind := next((n for n, one in _GENERATORS.items() if type(value) is one), None):
            return {"generator": kind, "value": encode(generator_state(value), name, None)} | (
                {"device": value.device.type} if isinstance(value, torch.Generator) else {}
            )
        if type(value) is type(search.model) and _is_copy(value, search.model):
            trains = [one.requires_grad for one in value.parameters()]
            entry["copy"] = [[one.training for one in value.modules()], trains]
            value = dict(value.state_dict())
        elif value is not first and (parts := reconstruction.deconstruct(value)):
            entry["made"], value = parts
            if _has_large_tensors(value) and (tensors is None or tracker.role < Role.DRIVING):
                raise _Unsavable
        if not _is_worth_saving(value, tracker.role, search):
            raise _Unsavable
        packed = _pack(value, name, tensors)
        if tensors is not None:
            held = [tensors[path] for path in packed.get("uses", ())]
            if any(map(shards.is_sharded, held)) and first is None:
                raise BadInput(
                    f"`{name}` holds a DTensor that was not there when the loop began, so Regrow "
                    "could not reshard it. Make it before run.steps."
                )
            if tracker.role == Role.DRIVING or search.are_weights(held):
                self.replicated |= {f"{name}.{at}" if at else name: t for at, t in enumerate(held)}
        return entry | packed

    @torch.no_grad()
    def _restore_contents(self, saved: Saved, tensors: Tensors) -> list[str]:
        search, notices = self.search, []
        for path, entry in saved.get("contents", {}).items():
            if (own := search.contents.tensors.get(path)) is not None:
                value = decode(entry["value"], tensors)
                value = value if shards.is_sharded(value) else shards.shard_like(own, value)
                if value.shape == own.shape:
                    own.copy_(value)
                else:
                    notices.append(f"`{path}` has another shape now, so it starts anew")
        for path, generator in search.generators.items():
            if entries := saved.get(storage_key(path)):
                set_generator_state(generator, decode(entries[""]["value"], {}))
        return notices

    def _value(self, entry: Mapping[str, Any], tensors: Tensors) -> Any:
        if "object" in entry:
            return self.search.objects[entry["object"]]
        if "value" not in entry:
            return os.getpid() if "own_pid" in entry else ABSENT
        value = decode(entry["value"], tensors)
        if "generator" in entry:
            return _make_generator(entry, value)
        if "uses" in entry:
            device = "cuda" if entry["cuda"] and torch.cuda.is_available() else "cpu"
            value = torch_compat.map_tensors(lambda one: one.to(device, copy=True), value)
        if "made" in entry:
            return reconstruction.reconstruct(entry["made"], value)
        if "copy" not in entry:
            return value
        module = copy.deepcopy(self.search.model)
        module.load_state_dict(value)
        for one, training in zip(module.modules(), entry["copy"][0], strict=True):
            one.training = training
        for parameter, trains in zip(module.parameters(), entry["copy"][1], strict=True):
            parameter.requires_grad_(trains)
        return module


def storage_key(tracker: Tracker | str) -> str:
    """Return a tracker's key in a checkpoint, which is why trackers keep their class names.

    The path alone is not enough: a function's globals and cells share one, and variables have none.
    """
    if isinstance(tracker, str):
        return f"Generator {tracker}"
    path = next(iter(tracker.kept)) if isinstance(tracker, Variable) else tracker.path
    return f"{type(tracker).__name__} {path}"


def is_private(tracker: Tracker) -> bool:
    """Tell whether a tracker's values may differ by rank."""
    return tracker.role == Role.DRIVING or tracker.by_rank


def generator_state(generator: Any) -> Any:
    """Return the state of a random number generator of torch, NumPy or `random`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, dtype=np.uint32), gauss
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    """Give a random number generator a state that `generator_state` has returned."""
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def digest_of(value: object) -> str:
    """Return a short hash of a value's `repr`, in hexadecimal."""
    return hashlib.blake2b(repr(value).encode(), digest_size=5).hexdigest()


def _has_large(tracker: Tracker, max_inline_bytes: int) -> bool:
    """Tensors that are too large to be sent round in every step."""
    values = [one for one in tracker.changes().values() if type(one) not in SCALARS]
    if any(isinstance(one, nn.Module) for one in values):
        return True
    most = max_inline_bytes if tracker.role == Role.DRIVING else _MAX_SCORE_BYTES
    containers = [one for one in values if type(one) in (*DICTS, *SEQUENCES)]
    if tracker.role < Role.DRIVING and sum(map(len, containers)) > MAX_ITEMS // 8:
        return True
    if tracker.role == Role.DRIVING:
        values += [parts[1] for parts in map(reconstruction.deconstruct, values) if parts]
    found = [one for one in torch_compat.tree_leaves(values) if isinstance(one, torch.Tensor)]
    return any(map(shards.is_sharded, found)) or sum(t.nbytes for t in found) > most


def _is_worth_saving(value: Any, role: Role, search: StateSearch) -> bool:
    """Not an activation, which the next pass makes again, nor a long list that is only a log."""
    if isinstance(value, torch.Tensor):
        return value.grad_fn is None and value.layout == torch.strided and not value.is_meta
    if type(value) not in (*DICTS, *SEQUENCES):
        return isinstance(value, np.ndarray | np.generic | bytes | torch.dtype | torch.Size)
    items = value.values() if isinstance(value, dict) else value
    if role < Role.DRIVING and len(items) > _MAX_NUMBERS:
        return False
    if set(map(type, items)).issubset(SCALARS):
        return True
    if role < Role.DRIVING and len(items) > MAX_ITEMS // 8 and not search.are_weights(items):
        return False
    return all(
        type(one) in SCALARS
        or (not isinstance(one, nn.Parameter) and _is_worth_saving(one, role, search))
        for one in items
    )


def _pack(value: Any, name: str, tensors: Tensors | None) -> dict[str, Any]:
    """A tensor's path tells its shape, as ranks may hold different ones under one name."""
    if type(value) is list and set(map(type, value)) == {float} and math.isfinite(sum(value)):
        return {"value": value.copy()}  # a history of losses is long, and `encode` is slow
    found: Tensors = {}
    try:
        encoded = encode(value, name, None if tensors is None else found)
    except BadInput:
        raise _Unsavable from None
    if tensors is None or not found:
        return {"value": encoded}
    path, found = f"{FOUND}{name}.{digest_of([describe(t) for t in found.values()])}", {}
    encoded = encode(value, path, found)
    tensors |= {path: one.clone() for path, one in found.items()}
    return {"value": encoded, "uses": list(found), "cuda": any(t.is_cuda for t in found.values())}


def _is_copy(module: nn.Module, model: nn.Module) -> bool:
    shapes = [[(n, p.shape) for n, p in one.named_parameters()] for one in (module, model)]
    return shapes[0] == shapes[1] and not any(map(shards.is_sharded, model.parameters()))


def _has_large_tensors(attributes: dict[str, Any]) -> bool:
    found = [one for one in torch_compat.tree_leaves(attributes) if isinstance(one, torch.Tensor)]
    return sum(one.nbytes for one in found) > MAX_INLINE_BYTES


def _refuse_other_weights(name: str, first: Any, value: Any, *, known: bool) -> None:
    """The saved model would not fit the one that set-up makes, or its optimizer would not."""
    was, now = (list(m.state_dict()) if isinstance(m, nn.Module) else [] for m in (first, value))
    if was != now or (now and not known):
        raise made_in_the_loop(name, type(first if value is ABSENT else value))


def _refuse_if_stateful(tracker: Tracker, key: Any, value: Any) -> None:
    if value is (first := tracker.first.get(key)):
        return
    is_layer = isinstance(tracker, Attributes) and key.startswith(LAYER)
    replaces = callable(first) and callable(value) and tracker.role == Role.DRIVING
    if is_layer or replaces:
        raise made_in_the_loop(tracker.name(key), type(value))
    if not isinstance(value, _STATEFUL):
        parts = reconstruction.deconstruct(value) if tracker.role == Role.DRIVING else None
        if parts and any(isinstance(one, _STATEFUL) for one in torch_compat.tree_leaves(parts[1])):
            raise made_in_the_loop(tracker.name(key), type(value))
        return
    if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
        return
    # A name that set-up has not bound may be a temporary that the analysis could not see through.
    if key in tracker.first or tracker.role == Role.DRIVING:
        raise made_in_the_loop(tracker.name(key), type(value))


def _make_generator(entry: Mapping[str, Any], state: Any) -> Any:
    kind = _GENERATORS[entry["generator"]]
    generator: Any
    if kind is np.random.Generator:
        generator = kind(getattr(np.random, state["bit_generator"])())
    else:
        generator = kind(entry["device"]) if kind is torch.Generator else kind()
    set_generator_state(generator, state)
    return generator
