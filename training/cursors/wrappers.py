"""Resumes the loaders of Accelerate and Fabric, which wrap a DataLoader and count its epochs."""

from collections.abc import Iterator, Mapping
from typing import Any

from regrow.training.cursors import loader_resize
from regrow.training.cursors.loader_pass import watching_loaders
from regrow.training.cursors.sources import LoaderSource
from regrow.training.state.encoding import decode, encode


class FabricSource(LoaderSource):
    """Fabric's loader, which tells the sampler its epoch from a count of its own."""

    def __init__(self, outer: Any, saved: Mapping[str, Any], sizes: tuple[int, int]) -> None:
        self._epoch = outer._num_iter_calls = saved.get("epoch", outer._num_iter_calls)
        super().__init__(outer._dataloader, saved, sizes, outer=outer)

    def state(self, done: int) -> dict[str, Any]:
        return super().state(done) | {"epoch": self._epoch}


class ShardSource(LoaderSource):
    """Accelerate's DataLoaderShard, which counts epochs and fetches one batch ahead."""

    def __init__(self, outer: Any, saved: Mapping[str, Any], sizes: tuple[int, int]) -> None:
        self._wrapper = outer
        self._epoch = outer.iteration = saved.get("epoch", outer.iteration)
        # The number of items in the pass, once the last has been fetched.
        self._length: int | None = None
        self._had_ended = saved.get("ended", False)
        super().__init__(outer.base_dataloader, saved, sizes, outer=outer)
        self._taken = self.skipped

    def state(self, done: int) -> dict[str, Any]:
        has_ended = self._had_ended or done == self._length
        return super().state(done) | {"epoch": self._epoch, "ended": has_ended}

    def _divides_one_order(self, sampler: Any, world_size: int) -> bool:
        # With one rank, Accelerate leaves the sampler as it is.
        is_divided = loader_resize.is_shard(sampler) or world_size == 1
        return is_divided and loader_resize.rank_count(sampler) == world_size

    def _begin(self, saved: Mapping[str, Any]) -> None:
        self.next = self._items(is_resumed="start" in saved).__next__

    def _items(self, *, is_resumed: bool) -> Iterator[Any]:
        wrapper = self._wrapper
        if self._had_ended:
            wrapper.set_epoch(self._epoch)
        rng_types = getattr(wrapper, "rng_types", None)
        try:
            if is_resumed and rng_types:
                wrapper.rng_types = None  # The ranks' generators were made equal the first time.
            with watching_loaders():
                iterator = iter(self._loader if self._had_ended else wrapper)
                items = [next(iterator)]
        except StopIteration:
            items = []
        finally:
            if rng_types:
                wrapper.rng_types = rng_types
        while items and not self._had_ended:
            self._taken += 1
            if wrapper.end_of_dataloader:
                self._length = self._taken
            yield items.pop()
            try:
                items.append(next(iterator))
            except StopIteration:
                return
        # Accelerate does not count an epoch in which it yielded nothing.
        wrapper.iteration = self._epoch + (self.skipped > 0)


class DispatcherSource(ShardSource):
    """Accelerate's DataLoaderDispatcher, where rank 0 loads the batches of all ranks."""

    def __init__(self, outer: Any, saved: Mapping[str, Any], sizes: tuple[int, int]) -> None:
        self._ranks = outer.state.num_processes
        self._padding = saved.get("padding") if sizes[0] == sizes[1] else None
        super().__init__(outer, saved, sizes)

    def state(self, done: int) -> dict[str, Any]:
        return super().state(done) | {"padding": self._padding}

    def _fetched(self, items: int) -> int:
        if self._wrapper.state.process_index != 0:
            return 0
        return items if self._wrapper.split_batches else items * self._ranks

    def _batch_size_of(self, sampler: Any) -> int | None:
        size = loader_resize.rank_batch_size(sampler)
        return size // self._ranks if size and self._wrapper.split_batches else size

    def _divides_one_order(self, sampler: Any, world_size: int) -> bool:
        return self._ranks == world_size and loader_resize.rank_count(sampler) == 1

    def _items(self, *, is_resumed: bool) -> Iterator[Any]:
        wrapper, slice_batch = self._wrapper, self._wrapper.slice_fn

        def slice_padding(*args: Any, **kwargs: Any) -> Any:
            wrapper.slice_fn = slice_batch
            return self._kept_padding(slice_batch(*args, **kwargs))

        # The first slice that it takes is the samples with which it will fill its last batch.
        if not wrapper._drop_last and self._ranks > 1 and not self._had_ended:
            wrapper.slice_fn = slice_padding
        return super()._items(is_resumed=is_resumed)

    def _kept_padding(self, samples: Any) -> Any:
        from accelerate.utils import recursively_apply

        if self._padding is not None:
            saved = iter(decode(self._padding, {}))
            return recursively_apply(lambda _: next(saved), samples)
        tensors: list[Any] = []
        recursively_apply(lambda tensor: tensors.append(tensor) or tensor, samples)  # type: ignore[func-returns-value]
        self._padding = encode(tensors, "the first batch", None)
        return samples
