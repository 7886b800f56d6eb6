"""Records the random state under which a sampler or dataset was called, to repeat the calls."""

import itertools
import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from regrow.training import torch_compat
from regrow.training.cursors import deltas
from regrow.training.cursors.generators import (
    Generators,
    States,
    decode_states,
    encode_states,
)
from regrow.training.util.agent_link import notify

T = TypeVar("T")

# A whole record is up to 14 kB, so those before the latest are kept as deltas, up to a limit.
_LATEST_RECORDS, _CHUNK_RECORDS = 8, 32
_MAX_DELTA_BYTES = 2**24  # of all ranks together, as each holds every rank's
_DIFFERS = (
    "the data has come out differently after the restart, so this epoch may repeat some samples "
    "and leave others out. Unless the data has changed, give the sampler or dataset a seeded "
    "generator of its own, and keep that in an attribute"
)


class DrawLog:
    """A numbered series of calls, with the state of the generators that each drew from.

    Training draws from the same generators between the calls, so a repeated call needs its own
    record. A repeated call leaves all generators as it found them.
    """

    def __init__(
        self, name: str, generators: Generators, saved: Mapping[str, Any], *, from_start: bool
    ) -> None:
        """With `from_start` a resume repeats all calls, and otherwise only those not trained on."""
        self._name, self._generators, self._from_start = name, generators, from_start
        self.count = 0
        self._saved_count: int = saved.get(name, 0)
        prefix = f"{name}.draws."
        numbers = sorted(int(key[len(prefix) :]) for key in saved if key.startswith(prefix))
        self._records: dict[int, Any] = {one: saved[f"{prefix}{one}"] for one in numbers}
        self._older = _OlderRecords(name, saved)
        # Where the calls left each generator. A call that goes on from there needs no record.
        self._left: States = {}
        # Of the first result, and of the latest ones once records have been dropped.
        self._checksums: dict[int, int] = dict(saved.get(f"{name}.checksums", ()))

    def call(self, function: Callable[[], T]) -> T:
        """Make the next call, as it was made before the resume if it was."""
        if self.count < self._saved_count:
            with self._generators.kept():
                self._generators.set(self._left)
                return self._record(lambda: self._repeat(function), is_new=False)
        return self._record(function, is_new=True)

    def skip(self, count: int, function: Callable[[], object]) -> None:
        """Repeat the calls before number `count`, and drop their results."""
        if self.count >= count:
            return
        with self._generators.kept():
            while self.count < count:
                self._repeat(function)
                self.count += 1
            self._generators.find_new()
            drawn = self._older.names | {name for one in self._records.values() for name in one}
            self._left = {
                name: one for name, one in self._generators.all().items() if name in drawn
            }

    def state(self, done: int) -> dict[str, Any]:
        """Return the records that a resume after `done` calls needs, and forget the others."""
        past = [number for number in self._records if number < done]
        # The first call's stays, as a resize needs it.
        for number in past[1:-_LATEST_RECORDS] if self._from_start else past:
            record = self._records.pop(number)
            if self._from_start:
                self._older.add(number, decode_states(record))
        state = {f"{self._name}.draws.{number}": one for number, one in self._records.items()}
        state[self._name] = max(self.count, self._saved_count)
        state |= self._older.state()
        if self._checksums:
            self._checksums = {n: one for n, one in self._checksums.items() if not 0 < n < done - 1}
            state[f"{self._name}.checksums"] = [list(pair) for pair in self._checksums.items()]
        return state

    def _repeat(self, function: Callable[[], T]) -> T:
        if self.count in self._records:
            self._generators.set(decode_states(self._records[self.count]))
        self._generators.set(self._older.take(self.count))
        result = function()
        if self.count in self._checksums and self._checksums[self.count] != checksum(result):
            self._checksums.clear()
            say_that_data_differs()
        return result

    def _record(self, function: Callable[[], T], *, is_new: bool) -> T:
        number, before = self.count, self._generators.all()
        if not is_new and number in self._records:
            before |= decode_states(self._records[number])
        try:
            result = function()
        finally:
            self.count += 1
            if number == 0:
                self._generators.find_new()
            self._note(number, before, self._generators.all(), is_new=is_new)
        if self._from_start and (number == 0 or self._older.is_full):
            self._checksums[number] = checksum(result)
        return result

    def _note(self, number: int, before: States, after: States, *, is_new: bool) -> None:
        # The first call may read a generator without moving it, as `torch.initial_seed()` does.
        drawn = [name for name in after if number == 0 or after[name] != before.get(name)]
        needed = {
            name: before.get(name)
            for name in drawn
            if name not in self._left or self._left[name] != before.get(name)
        }
        if needed and is_new:
            self._records[number] = encode_states(needed)
        if self._from_start:
            self._left.update((name, after[name]) for name in drawn)


class _OlderRecords:
    """Records in which each state is a delta from the one before. They are read in their order."""

    def __init__(self, name: str, saved: Mapping[str, Any]) -> None:
        self._keys = f"{name}.older", f"{name}.older_tail"
        # Most are in chunks of text, which cost a step nothing. No list is changed in place.
        self._chunks: list[str] = saved.get(self._keys[0], [])
        self._tail: list[Any] = saved.get(self._keys[1], [])
        self._bytes = sum(map(len, self._chunks))
        self._unread = itertools.chain(*map(json.loads, self._chunks), self._tail)
        self._next = next(self._unread, None)
        self._last: States = {}

    @property
    def is_full(self) -> bool:
        return self._bytes * int(os.environ.get("WORLD_SIZE", "1")) > _MAX_DELTA_BYTES

    @property
    def names(self) -> set[str]:
        """The generators in the records that have been read or added."""
        return set(self._last)

    def state(self) -> dict[str, Any]:
        parts = zip(self._keys, (self._chunks, self._tail), strict=True)
        return {key: part for key, part in parts if part}

    def add(self, number: int, states: States) -> None:
        if self.is_full:
            return
        found = {name: deltas.delta(self._last.get(name), one) for name, one in states.items()}
        whole = encode_states({name: states[name] for name, one in found.items() if not one})
        self._tail = [*self._tail, [number, {n: one for n, one in found.items() if one}, whole]]
        self._last |= states
        if len(self._tail) == _CHUNK_RECORDS:
            self._chunks, self._tail = [*self._chunks, json.dumps(self._tail)], []
            self._bytes += len(self._chunks[-1])

    def take(self, number: int) -> States:
        """Return the states that a call began with, if its record is the next."""
        if self._next is None or self._next[0] != number:
            return {}
        (_, found, whole), self._next = self._next, next(self._unread, None)
        states = {name: deltas.advanced(self._last[name], one) for name, one in found.items()}
        states |= decode_states(whole)
        self._last |= states
        return states


def say_that_data_differs() -> None:
    """Tell the user that a repeated call has given another result."""
    notify(_DIFFERS)


def checksum(item: object) -> int:
    """Return a cheap checksum of a batch, or of its indices."""
    if type(item) is list and set(map(type, item)) == {int}:  # as a batch of indices is
        return zlib.crc32("".join(map(repr, item)).encode())
    total = 0
    for leaf in torch_compat.tree_leaves(dict(item) if isinstance(item, Mapping) else item):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            flat = leaf.reshape(-1)
            total = zlib.crc32(repr(flat[:: len(flat) // 64 + 1].tolist()).encode(), total)
        elif isinstance(leaf, int | float | str | bytes | np.generic):
            total = zlib.crc32(repr(leaf).encode(), total)
    return total
