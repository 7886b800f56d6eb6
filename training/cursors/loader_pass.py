"""One pass over a torch DataLoader, which records how to resume it and can itself be a resume."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from regrow.training import torch_compat
from regrow.training.cursors.draws import DrawLog
from regrow.training.cursors.fetches import Fetches, has_exact_state
from regrow.training.cursors.generators import Generators, decode_states, encode_states
from regrow.training.cursors.loader_resize import batches_after
from regrow.training.cursors.loader_workers import (
    Request,
    WorkerInit,
    WorkerStates,
    track_this_worker,
)
from regrow.training.cursors.objects import Attributes, reachable
from regrow.training.cursors.unrepeatable import require_repeatable

_PLAIN_ITER = DataLoader.__iter__
# The pass that a cursor has prepared for a loader's next `iter()`.
_prepared: "weakref.WeakKeyDictionary[DataLoader[Any], LoaderPass]" = weakref.WeakKeyDictionary()
# The states that a resumed loader's persistent workers are to have, until its next pass begins.
_resting: "weakref.WeakKeyDictionary[DataLoader[Any], dict[str, Any]]" = weakref.WeakKeyDictionary()


def watch_loaders() -> None:
    """Record from now on how each pass over a DataLoader begins.

    `enumerate(loader)` begins a pass before a cursor is made, and can be resumed only with that.
    """
    DataLoader.__iter__ = _tracked_iter  # type: ignore[method-assign]


def passes_begun() -> int:
    """Return how many passes the watched loaders have begun."""
    return LoaderIterator.passes


@contextmanager
def watching_loaders() -> Iterator[None]:
    """Watch the loaders for the length of a block."""
    before = DataLoader.__iter__
    watch_loaders()
    try:
        yield
    finally:
        DataLoader.__iter__ = before  # type: ignore[method-assign]


def is_plain_loader(value: object) -> bool:
    """Whether it is a DataLoader that iterates in torch's own way."""
    kind = type(value)
    is_loader = issubclass(kind, DataLoader) and torch_compat.uses_own_iterators(kind)
    return is_loader and kind.__iter__ is DataLoader.__iter__  # type: ignore[attr-defined]


def _tracked_iter(loader: DataLoader[Any]) -> Any:
    if not (torch_compat.uses_own_iterators(type(loader)) and getattr(loader, "in_order", True)):
        return _PLAIN_ITER(loader)
    kept = torch_compat.kept_iterator(loader)
    iterator = kept if isinstance(kept, LoaderIterator) else LoaderIterator(kept)
    iterator.begin(loader)
    if loader.persistent_workers:
        torch_compat.keep_iterator(loader, iterator)
    return iterator


def loader_objects(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the objects that decide a loader's order and make its batches."""
    order = reachable([torch_compat.index_sampler(loader)], without=loader.dataset)
    data = reachable([loader.dataset, loader.collate_fn])
    own = {"loader": loader.generator} if loader.generator is not None else {}
    return own | order | {f"data.{name}": value for name, value in data.items()}


def workers_at_rest(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the state in which a loader's last pass has left its persistent workers."""
    kept = torch_compat.kept_iterator(loader)
    if loader in _resting or not isinstance(kept, LoaderIterator):
        return _resting.get(loader, {})
    return kept.current.workers.parts("start", "attributes", "now.") | {"base_seed": kept.base_seed}


def restore_workers(loader: DataLoader[Any], saved: Mapping[str, Any]) -> None:
    """Have a loader's next pass begin with persistent workers in a saved state."""
    if "base_seed" in saved:
        _resting[loader] = {k: v for k, v in saved.items() if k.startswith(("worker.", "base_"))}


class LoaderPass:
    """What is known about one pass. `saved` is its `state()` from before a resume."""

    def __init__(self, loader: DataLoader[Any], saved: Mapping[str, Any]) -> None:
        # A persistent loader holds its pass. A cycle would keep its workers alive after it.
        self._loader, self._stand_in = weakref.ref(loader), copy.copy(loader)
        torch_compat.keep_iterator(self._stand_in, None)
        self._saved = saved
        self._objects = loader_objects(loader)
        self.generators = Generators(self._objects)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_adopted = self.has_begun = False
        workers = saved if "start" in saved or "base_seed" in saved else _resting.get(loader, {})
        self.base_seed: int | None = workers.get("base_seed")
        self._start: dict[str, Any] | None = saved.get("start")
        self._order = DrawLog("order", self.generators, saved, from_start=True)
        stateful = loader.dataset if self.is_stream and has_exact_state(loader.dataset) else None
        self.fetches = Fetches(stateful, self.generators, saved, is_stream=self.is_stream)
        self.workers = WorkerStates(workers)
        self._attributes = Attributes(self._objects, saved.get("attributes"))
        self.generators.restore(saved)

    @property
    def loader(self) -> DataLoader[Any]:
        loader = self._loader()
        return self._stand_in if loader is None else loader

    def prepare(self) -> None:
        """Make this the pass that the loader's next `iter()` begins."""
        self.is_adopted = True
        _prepared[self.loader] = self

    def withdraw(self) -> None:
        """Undo `prepare`, if the pass has not begun."""
        if _prepared.get(self.loader) is self:
            del _prepared[self.loader]

    def require_repeatable(self) -> None:
        """Refuse a pass that a resume would have to repeat from its start, and could not."""
        repeats_data = self.is_stream and not has_exact_state(self.loader.dataset)
        require_repeatable(
            one for name, one in self._objects.items() if repeats_data or name[:5] != "data."
        )

    def rewind(self) -> None:
        """Undo what this pass has done to the sampler's and the dataset's attributes."""
        self._attributes.rewind()

    def begin(self, make: Callable[[], None]) -> None:
        """Call `make`, which starts torch's iterator, with the state that it had the first time."""
        self.has_begun = True
        _resting.pop(self.loader, None)
        # Since the pass was prepared, a wrapper may have told the sampler its epoch.
        if self.is_adopted:
            saved = self._saved["attributes"] if self._start else None
            self._attributes = Attributes(self._objects, saved)
        if self._start is None:
            self._start = encode_states(self.generators.all())
            make()
            return
        with self.generators.kept(own="resized" not in self._saved):
            self.generators.set(decode_states(self._start))
            self.fetches.load_source()
            make()

    def indices(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Begin an iteration of the sampler, which yields the indices that were not trained on."""
        if self.is_stream:
            return iter(sampler)
        offset = self._saved.get("offset")
        return self._logged(iter(sampler) if offset is None else batches_after(sampler, offset))

    def _logged(self, indices: Iterator[Any]) -> Iterator[Any]:
        pull = indices.__next__
        try:
            self._order.skip(self._saved.get("fetched", 0), pull)
            if "resized" in self._saved:
                with self.generators.kept(own=False):
                    self.generators.set(decode_states(self._saved["resized"]))
                    first = self._order.call(pull)
                yield first
            while True:
                yield self._order.call(pull)
        except StopIteration:
            return

    def state(self, fetched: int) -> dict[str, Any]:
        """Return what is needed to go on after `fetched` batches."""
        state = {"fetched": fetched, "attributes": self._attributes.encoded}
        state |= self.generators.saved()
        if not (self.has_begun or self._saved):
            return state | workers_at_rest(self.loader)
        if self._start is not None:
            state["start"] = self._start
        if self.base_seed is not None:
            state["base_seed"] = self.base_seed
        if "offset" in self._saved:
            state["offset"] = self._saved["offset"]
        if "resized" in self._saved and not self._order.count:
            state["resized"] = self._saved["resized"]
        state |= self._order.state(fetched) | self.fetches.state(fetched)
        return state | self.workers.state(fetched)


def resized(saved: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """Return a pass's state for another world size, where all ranks together have had `samples`."""
    if "start" not in saved or not samples:
        return {key: one for key, one in saved.items() if key.startswith(("attributes", "own."))}
    first_draws = saved.get("order.draws.0", saved.get("resized", {}))
    kept = {key: saved[key] for key in ("attributes", "start")}
    return kept | {"offset": samples, "resized": first_draws}


class _Indices:
    """Stands in for a loader's sampler in torch's iterator."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.source: Callable[[Any], Iterator[Any]] = lambda _: iter(())
        self.requests: list[Request] = []

    def __iter__(self) -> Iterator[Any]:
        indices = self.source(self.sampler)
        return _chain(self.requests, indices) if self.requests else indices

    def __len__(self) -> int:
        return len(self.sampler)


def _chain(first: list[Request], then: Iterator[Any]) -> Iterator[Any]:
    yield from first
    yield from then


class _LoggedFetcher:
    """Stands in for torch's fetcher where the loader has no worker processes."""

    def __init__(self, fetcher: Any, fetches: Fetches) -> None:
        self._fetcher, self._fetches = fetcher, fetches

    def fetch(self, index: Any) -> Any:
        return self._fetches.fetch(
            functools.partial(self._fetcher.fetch, index),
            lambda: torch_compat.has_ended(self._fetcher),
        )


class LoaderIterator(Iterator[Any]):
    """Stands in for a DataLoader's iterator. With persistent workers it serves all passes."""

    passes = 0

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._indices: _Indices | None = None
        self.yielded = 0
        self.current: LoaderPass

    def begin(self, loader: DataLoader[Any]) -> None:
        """Begin a pass: the one that a cursor has prepared, or else a new one."""
        self.current = _prepared.pop(loader) if loader in _prepared else LoaderPass(loader, {})
        self.yielded = 0
        LoaderIterator.passes += 1
        self._has_workers = loader.num_workers > 0
        if self._inner is None and self.current.base_seed is not None:
            # The workers were started in an earlier pass, so starting them must draw nothing now.
            with self.current.generators.kept():
                self._start_workers(loader, _Indices(torch_compat.index_sampler(loader)))
        self.current.begin(lambda: self._make(loader))

    def __next__(self) -> Any:
        self.yielded += 1
        if not self._has_workers:
            if self.yielded == 1 and self.current.is_adopted:
                fetches = self.current.fetches
                torch_compat.wrap_own_fetcher(self._inner, lambda one: _LoggedFetcher(one, fetches))
            return next(self._inner)
        reply = next(self._inner)
        self.current.workers.fetched(reply)
        if not self.current.is_adopted:
            self.current.workers.state(None)
        return reply.batch

    @property
    def base_seed(self) -> int:
        """The number from which its workers were seeded."""
        return torch_compat.base_seed(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name == torch_compat.ITERATOR_RESET:
            return self.begin
        return getattr(self.__dict__.get("_inner"), name)

    def discard(self) -> None:
        """End the pass as if it had not begun, and the workers with it if it started them."""
        self.current.rewind()
        if self._has_workers and self.current.base_seed is None:
            torch_compat.stop_workers(self._inner)
            torch_compat.keep_iterator(self.current.loader, None)

    def _make(self, loader: DataLoader[Any]) -> None:
        current, is_later = self.current, self._inner is not None
        indices = self._indices
        if indices is None:
            indices = _Indices(torch_compat.index_sampler(loader))
        indices.source = current.indices
        if self._has_workers:
            index = [None] * loader.batch_size if loader.batch_size else None
            # New workers' states follow from the loader's seed, unless the script seeds them.
            report = is_later or (loader.worker_init_fn is not None and current.is_stream)
            indices.requests = current.workers.requests(loader.num_workers, index, report=report)
        if not is_later:
            self._start_workers(loader, indices)
        else:
            call = track_this_worker if self._indices is None else None
            self._indices = indices
            torch_compat.reset_iterator(self._inner, loader, indices, call)
            if current.base_seed is None:
                current.base_seed = self.base_seed
        for _ in indices.requests:
            current.workers.answered(next(self._inner))

    def _start_workers(self, loader: DataLoader[Any], indices: _Indices) -> None:
        init = WorkerInit(loader.worker_init_fn, self.current.base_seed)
        self._inner, self._indices = torch_compat.make_iterator(loader, indices, init), indices
        if self.current.base_seed is not None:
            torch_compat.set_base_seed(self._inner, self.current.base_seed)
