"""A place in one pass over any iterable, from which another process can go on."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.training.cursors.loader_pass import LoaderIterator, is_plain_loader
from regrow.training.cursors.loader_stateful import StatefulLoaderSource
from regrow.training.cursors.objects import FABRIC_LOADER, is_instance_of
from regrow.training.cursors.sources import (
    LoaderSource,
    SequenceSource,
    Source,
)
from regrow.training.cursors.streams import StreamSource
from regrow.training.cursors.wrappers import (
    DispatcherSource,
    FabricSource,
    ShardSource,
)

_SEQUENCES = (range, list, tuple, itertools.count, type(iter(range(0))), type(iter([0])))


class Cursor(Iterator[Any]):
    """One pass over an iterable. Make it where the script would call `iter(iterable)`.

    A new cursor yields what that would, and moves the random generators as that would. With
    `saved`, an earlier cursor's `state(done)`, it yields the items after the first `done`. Items
    that the earlier cursor had fetched are made again without moving the global generators.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        saved: Mapping[str, Any] | None = None,
        saved_world_size: int = 1,
        world_size: int = 1,
    ) -> None:
        self._bars: list[Any] = []
        self._first_numbers: list[int] = []
        self._limit = math.inf
        sizes = (saved_world_size if saved else world_size, world_size)
        self._source = _source_of(self._unwrap(iterable), saved or {}, sizes)
        # The items handed out, counting the skipped ones.
        self.taken = self._source.skipped
        self.batch_size = self._source.batch_size
        self.is_resizable = self._source.is_resizable
        self.loaders = self._source.loaders
        for bar in self._bars:
            bar.update(self.taken)
        self._first = self.taken

    def __next__(self) -> Any:
        for bar in self._bars if self.taken > self._first else ():
            bar.update()
        try:
            if self.taken >= self._limit:
                raise StopIteration
            item = self._source.next()
        except StopIteration:
            self.close()
            raise
        for first in reversed(self._first_numbers):
            item = first + self.taken, item
        self.taken += 1
        return item

    def state(self, done: int) -> dict[str, Any]:
        """Return the place after `done` items as a flat dict of JSON data. `done` never falls."""
        return self._source.state(done) | {"done": done}

    def close(self) -> None:
        """Let go of the iterator, as leaving a `for` loop does. `state` can still be called."""
        self._source.close()
        while self._bars:
            self._bars.pop().close()

    def _unwrap(self, iterable: Any) -> Any:
        """Take off `enumerate`, `islice` and `tqdm`, whose work the cursor does for them."""
        while True:
            if type(iterable) is enumerate:
                arguments: Any = iterable.__reduce__()[1]
                iterable, first = arguments
                self._first_numbers.append(first)
            elif head := _head_of(iterable):
                iterable, self._limit = head[0], min(self._limit, head[1])
            elif is_instance_of(iterable, "tqdm", "tqdm") and iterable.iterable is not None:
                self._bars.append(iterable)
                iterable = iterable.iterable
            elif (owner := _owner_of_unstarted(iterable)) is not None:
                iterable = owner
            else:
                return iterable


def _head_of(value: object) -> tuple[Iterator[Any], float] | None:
    """Return the arguments of an unused `islice(items, stop)`, or None for anything else."""
    # From Python 3.14 on it does not tell them.
    if type(value) is not itertools.islice or "__reduce__" not in vars(itertools.islice):
        return None
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        parts: Any = value.__reduce__()
    items, start, *rest = parts[1]
    if start or parts[2] or rest[1:] != [1]:
        return None
    return items, math.inf if rest[0] is None else rest[0]


def _owner_of_unstarted(value: object) -> Any:
    """Return the wrapper whose `__iter__` gave this generator, if that has done nothing yet."""
    if not isinstance(value, GeneratorType) or value.gi_frame is None or value.gi_suspended:
        return None
    owner = value.gi_frame.f_locals.get("self")
    is_wrapper = is_instance_of(owner, "tqdm", "tqdm") or _wrapper_source(owner) is not None
    return owner if is_wrapper and value.gi_code.co_name == "__iter__" else None


def _wrapper_source(value: Any) -> type[FabricSource | ShardSource] | None:
    if is_instance_of(value, *FABRIC_LOADER):
        return FabricSource if is_plain_loader(value._dataloader) else None
    for name, source in (
        ("DataLoaderShard", ShardSource),
        ("DataLoaderDispatcher", DispatcherSource),
    ):
        if is_instance_of(value, name, "accelerate"):
            is_plain = is_plain_loader(value.base_dataloader) and not value.skip_batches
            return source if is_plain else None
    return None


def _source_of(iterable: Any, saved: Mapping[str, Any], sizes: tuple[int, int]) -> Source:
    if (wrapper := _wrapper_source(iterable)) is not None:
        return wrapper(iterable, saved, sizes)
    if is_plain_loader(iterable):
        return LoaderSource(iterable, saved, sizes)
    if isinstance(iterable, LoaderIterator) and not iterable.yielded:
        return LoaderSource(iterable.current.loader, saved, sizes, begun=iterable)
    if type(iterable) in _SEQUENCES:
        return SequenceSource(iterable, saved.get("done", 0))
    if sizes[0] != sizes[1] and saved["fetched"]:
        raise BadInput(
            f"The job stopped inside a pass over a {type(iterable).__name__} with {sizes[0]} "
            f"ranks, and now has {sizes[1]}. The rest of that pass cannot be divided anew. Resume "
            f"with {sizes[0]} ranks."
        )
    if is_instance_of(iterable, "StatefulDataLoader", "torchdata"):
        return StatefulLoaderSource(iterable, saved)
    return StreamSource(iterable, saved)
