"""The kinds of iterable that a cursor can resume, once any wrappers are taken off."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.cursors import loader_resize
from regrow.training.cursors.loader_pass import (
    LoaderIterator,
    LoaderPass,
    resized,
    watching_loaders,
)
from regrow.training.cursors.objects import attributes_of, reachable


class Source:
    """One pass over an iterable, which has skipped the items that `saved` counts as done."""

    batch_size: int | None = None
    is_resizable = False
    # The items that it has skipped.
    skipped = 0
    # The torch DataLoaders whose state is part of its own.
    loaders: Sequence[object] = ()
    next: Callable[[], Any]

    def state(self, done: int) -> dict[str, Any]:
        """Return what is needed to go on after `done` items, besides that number."""
        return {}

    def close(self) -> None:
        """Let go of the iterator, as leaving a `for` loop does."""
        self.next = iter(()).__next__


class SequenceSource(Source):
    """A range, a count or a list, which is skipped without looking at the items."""

    def __init__(self, items: "Sequence[Any] | itertools.count[Any]", done: int) -> None:
        self.skipped = done
        self.is_resizable = isinstance(items, itertools.count) or (
            isinstance(items, range) and items.step == 1
        )
        iterator = iter(items[done:] if isinstance(items, range) else items)
        if not isinstance(items, range):
            next(itertools.islice(iterator, done, done), None)
        self.next = iterator.__next__


def refuse_unordered(loader: DataLoader[Any]) -> None:
    if not getattr(loader, "in_order", True):
        raise BadInput(
            "The DataLoader has in_order=False, so the order of its batches depends on timing and "
            "cannot be resumed. Set in_order=True."
        )


class LoaderSource(Source):
    """A torch DataLoader, which skips indices and so loads nothing that it skips."""

    def __init__(
        self,
        loader: DataLoader[Any],
        saved: Mapping[str, Any],
        sizes: tuple[int, int],
        *,
        outer: Iterable[Any] | None = None,
        begun: LoaderIterator | None = None,
    ) -> None:
        """`outer` iterates over the loader for the script. `begun` is a pass that it has begun."""
        refuse_unordered(loader)
        sampler = torch_compat.index_sampler(loader)
        _refuse_endless(sampler, loader)
        self._loader, self._outer = loader, loader if outer is None else outer
        self.loaders = [loader]
        self.batch_size = self._batch_size_of(sampler)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_resizable = not self._is_stream and self._divides_one_order(sampler, sizes[1])
        self._samples = (self.batch_size or 0) * sizes[1]
        # Where the items that the pass counts begin, which is past a resize.
        self._origin: int = saved.get("origin", 0)
        self._offset: int = saved.get("offset", 0)
        self.skipped = saved.get("done", 0)
        if saved and (sizes[0] != sizes[1] or saved["samples"] != self._samples):
            saved = self._resize(saved, sizes)
        if begun is not None and not saved:
            self._pass, self.next = begun.current, begun.__next__
            self._pass.is_adopted = True
            self._pass.require_repeatable()
            return
        if begun is not None:
            begun.discard()
        self._pass = LoaderPass(loader, saved)
        self._pass.require_repeatable()
        self._pass.prepare()
        self._begin(saved)

    def state(self, done: int) -> dict[str, Any]:
        state = self._pass.state(self._fetched(done - self._origin))
        return state | {"samples": self._samples, "origin": self._origin}

    def close(self) -> None:
        super().close()
        self._pass.withdraw()

    def _fetched(self, items: int) -> int:
        """Return how many of the loader's own batches make up that many items."""
        return items

    def _batch_size_of(self, sampler: Any) -> int | None:
        return loader_resize.rank_batch_size(sampler)

    def _divides_one_order(self, sampler: Any, world_size: int) -> bool:
        is_divided = loader_resize.is_distributed(sampler) or loader_resize.is_shard(sampler)
        return is_divided and loader_resize.rank_count(sampler) == world_size

    def _resize(self, saved: Mapping[str, Any], sizes: tuple[int, int]) -> dict[str, Any]:
        sampler = torch_compat.index_sampler(self._loader)
        is_alone = (
            sizes == (1, 1) and not self._is_stream and loader_resize.rank_count(sampler) == 1
        )
        if saved["done"] and not (self.is_resizable or is_alone):
            raise BadInput(
                f"The job stopped inside an epoch with {sizes[0]} ranks and {saved['samples']} "
                f"samples in their batches, and now has {sizes[1]} and {self._samples}. This "
                "loader cannot divide the rest of that epoch anew. Resume with the same number "
                "of ranks and the same batch size."
            )
        self._offset += (saved["done"] - self._origin) * saved["samples"]
        self.skipped = self._origin = self._offset // max(self._samples, 1)
        return resized(saved, self._offset)

    def _begin(self, saved: Mapping[str, Any]) -> None:
        with watching_loaders():
            iterator = iter(self._outer)
        self.next = iterator.__next__
        if not self._pass.has_begun:
            self.next = lambda: self._first(iterator)

    def _first(self, iterator: Iterator[Any]) -> Any:
        self.next = iterator.__next__
        with watching_loaders():
            return next(iterator)


def _refuse_endless(sampler: object, loader: DataLoader[Any]) -> None:
    for name, value in reachable([sampler], without=loader.dataset).items():
        holds_iterator = any(isinstance(one, Iterator) for one in attributes_of(value).values())
        if hasattr(type(value), "__iter__") and holds_iterator and hasattr(value, "__len__"):
            raise BadInput(
                f"The sampler {name} holds an iterator, whose place cannot be saved. Make the "
                "iterator inside the sampler's `__iter__`, as a local variable."
            )
