"""The random generators that loading may draw from: the global ones, and those that it holds."""

import array
import base64
import functools
import json
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from regrow.training.cursors.objects import attributes_of
from regrow.training.state.encoding import decode, encode
from regrow.training.util import entropy

# A generator's kind and its state, which can be compared, hashed and pickled. None stands for a
# generator that has not been made yet.
State = tuple[str, Any] | None
States = dict[str, State]

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GENERATOR_NAME = re.compile(r"rng|generator|random_state")


class _Slot:
    """An attribute that holds a generator, or that will once its owner has made one."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        self._table, self._key = table, key
        self._was_declared = key in table
        self._last = table.get(key)

    def get(self) -> State:
        generator = self._table.get(self._key)
        return _state_of(generator) if _is_generator(generator) else None

    def set(self, state: State) -> None:
        if _is_generator(held := self._table.get(self._key)):
            self._last = held
        if state is not None:
            # Others may hold the same generator, so it is set in place.
            self._last = self._last if _is_generator(self._last) else _new(state)
            _set_state(self._last, state)
            self._table[self._key] = self._last
        elif _is_generator(held):
            self._table[self._key] = None
            if not self._was_declared:
                del self._table[self._key]


class Generators:
    """The global generators of this process, and the own generators of some objects."""

    def __init__(self, objects: Mapping[str, Any], *, is_worker: bool = False) -> None:
        self._objects = objects
        self._globals: dict[str, Any] = {
            "torch": torch.default_generator,
            "numpy": np.random,
            "random": random,
            "entropy": entropy.source(),
        }
        if not is_worker and torch.cuda.is_initialized():
            self._globals["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        self._slots: dict[str, _Slot] = {}
        self.find_new()

    def find_new(self) -> None:
        """Look for generators that the objects have made since the last look."""
        held = set()
        for name, owner in self._objects.items():
            table = attributes_of(owner)
            for key, value in list(table.items()):
                if _is_generator(value) or (value is None and _GENERATOR_NAME.search(str(key))):
                    self._slots.setdefault(f"{name}.{key}", _Slot(table, key))
                    held.add(id(value))
        for name, value in self._objects.items():
            if _is_generator(value) and id(value) not in held:
                self._slots.setdefault(name, _Slot({name: value}, name))

    def saved(self) -> dict[str, Any]:
        """Return the present states of the objects' generators, as part of a cursor's state."""
        return {f"own.{name}": one for name, one in encode_states(self.own()).items() if one}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Set the objects' generators from a cursor's state."""
        self.set(decode_states({k[4:]: one for k, one in saved.items() if k.startswith("own.")}))

    def own(self) -> States:
        """Return the states of the objects' generators."""
        return {name: slot.get() for name, slot in self._slots.items()}

    def all(self) -> States:
        """Return the states of the global generators and of the objects'."""
        return {name: _state_of(one) for name, one in self._globals.items()} | self.own()

    def set(self, states: Mapping[str, State]) -> None:
        """Set the generators that `states` names, and make those that an object still lacks."""
        for name, state in states.items():
            owner, _, key = name.rpartition(".")
            if name in self._globals and state is not None:
                _set_state(self._globals[name], state)
            elif name in self._slots or owner in self._objects:
                slot = _Slot(attributes_of(self._objects.get(owner)), key)
                self._slots.setdefault(name, slot).set(state)

    @contextmanager
    def kept(self, *, own: bool = True) -> Iterator[None]:
        """Put the global generators back after a block, and the objects' unless `own` is false."""
        before = self.all()
        try:
            yield
        finally:
            # A repeated call may have removed a generator that it lacked the first time.
            removed = {name for name, state in self.own().items() if state is None}
            kept = before.keys() if own else before.keys() & (self._globals.keys() | removed)
            self.set({name: before[name] for name in kept})


def encode_states(states: Mapping[str, State]) -> dict[str, Any]:
    """Return generators' states as JSON data."""
    return {name: _encode(state) for name, state in states.items()}


def decode_states(nodes: Mapping[str, Any]) -> States:
    """Rebuild what `encode_states` was given."""
    return {name: _decode(node) for name, node in nodes.items()}


def _is_generator(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def _state_of(generator: Any) -> State:
    if isinstance(generator, entropy.Entropy):
        return "entropy", generator.state
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return "random", generator.getstate()
    is_legacy = not isinstance(generator, np.random.Generator)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    if is_legacy and state["bit_generator"] == "MT19937":
        words, rest = state["state"]["key"], (state["has_gauss"], state["gauss"])
        return "twister", (words.tobytes(), state["state"]["pos"], *rest)
    return "legacy" if is_legacy else "numpy", json.dumps(encode(state, "a generator", None))


def _set_state(generator: Any, state: tuple[str, Any]) -> None:
    kind, body = state
    if kind == "torch":
        generator.set_state(torch.frombuffer(bytearray(body), dtype=torch.uint8))
    elif kind == "entropy":
        generator.state = body
    elif kind == "random":
        generator.setstate(body)
    elif kind == "twister":
        generator.set_state(("MT19937", np.frombuffer(body[0], np.uint32), *body[1:]))
    elif kind == "legacy":
        generator.set_state(decode(json.loads(body), {}))
    else:
        generator.bit_generator.state = decode(json.loads(body), {})


def _new(state: tuple[str, Any]) -> Any:
    kind, body = state
    if kind in ("numpy", "legacy"):
        bits = getattr(np.random, decode(json.loads(body), {})["bit_generator"])()
        return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
    makers = {"torch": torch.Generator, "random": random.Random, "twister": np.random.RandomState}
    return makers[kind]()


@functools.lru_cache(maxsize=16)
def _encode(state: State) -> Any:
    if state is None:
        return None
    kind, body = state
    if kind == "torch":
        return [kind, _text(body)]
    if kind == "random":
        return [kind, _text(array.array("I", body[1]).tobytes()), body[2]]
    return [kind, _text(body[0]), *body[1:]] if kind == "twister" else [kind, body]


def _decode(node: Any) -> State:
    if node is None:
        return None
    kind, text, *rest = node
    if kind in ("numpy", "legacy", "entropy"):
        return kind, text
    raw = base64.b64decode(text)
    if kind == "random":
        return kind, (random.Random.VERSION, tuple(array.array("I", raw)), *rest)
    return kind, raw if kind == "torch" else (raw, *rest)


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
