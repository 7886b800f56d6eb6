"""Loads micro-batches from a stream that is cut into a fixed number of logical shards."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from regrow.core.common.errors import BadInput
from regrow.core.data import streams
from regrow.training.data.base import DataOptions, DataSource, LoadedBatch, whole_number
from regrow.training.data.indexed import is_indexed
from regrow.training.data.shard_reader import ShardReader
from regrow.training.distributed import transfer
from regrow.training.state.snapshot import SnapshotMetadata
from regrow.training.util.seeds import seed_all

_AS_FUNCTION = "a function (shard, epoch) that returns that shard's samples"


class StreamData(DataSource):
    """A sharded stream. Every rank knows all read positions, so any can take over a shard."""

    needs_outcomes = True
    positions: streams.StreamPositions

    def __init__(self, dataset: Any, shards: int | None, options: DataOptions) -> None:
        super().__init__(options)
        self._open = _opener(dataset, shards)
        for name in ("drop_last", "num_workers"):
            if getattr(options, name):
                raise BadInput(f"run.data: {name} is only for map-style datasets. Leave it out.")
        self._shards = 1 if shards is None else whole_number("run.data: shards", shards, least=1)
        self._sizes = streams.batch_sizes(options.global_batch, options.micro_batch)
        names = ("global_batch", "micro_batch", "seed", "shuffle")
        self.layout = {"shards": self._shards, **{name: getattr(options, name) for name in names}}
        self._readers: dict[int, ShardReader] = {}
        self._bookmarks: dict[int, streams.Bookmark] = {}
        self._padding: list[Any] = []
        # A step's later passes come after the stream has moved on. None stands for the padding.
        self._read: dict[int | None, list[Any]] = {}
        self._read_in = self._ended_step = 0
        self._move_to(streams.begin(0, self._shards, len(self._sizes)))

    def __len__(self) -> int:
        raise TypeError("A stream has no known number of steps. Give run.steps a total or epochs.")

    def resume(self, metadata: SnapshotMetadata) -> None:
        same = metadata.schedule | {"micro_batch": self.options.micro_batch} == self.layout
        if metadata.positions and same:
            self._move_to(metadata.positions)

    def epoch(self, step: int) -> int:
        return self.positions.epoch

    def count(self, step: int) -> int:
        return len(self._sizes)

    def draw(self, step: int, index: int) -> LoadedBatch:
        read = self._read_for(step)
        outcome = 0 if step == self._ended_step else self._read_next(step, index)
        samples = read[index]
        return LoadedBatch(
            self._collate(step, index, samples) if samples else None, len(samples), outcome
        )

    def _read_for(self, step: int) -> dict[int | None, list[Any]]:
        if step != self._read_in:
            self._read, self._read_in = {}, step
        return self._read

    def _read_next(self, step: int, index: int) -> int:
        """Read a micro-batch's samples, and return the encoded outcome."""
        group, start, size = self._reads[index]
        if group not in self._readers:
            self._readers[group] = self._reader(group, self.positions.lanes[group].bookmark)
        reader = self._readers[group]
        samples = self._read[index] = reader.read(start, size)
        is_last = all(later.group != group for later in self._reads[index + 1 :])
        if is_last and step % streams.BOOKMARK_STEPS == 0 and len(samples) == size:
            self._bookmarks[group] = reader.bookmark()
        return streams.encode_outcome(len(samples), more=reader.has_more())

    def padding(self, step: int) -> Any:
        if None not in (read := self._read_for(step)):
            read[None] = self._find_padding()
        return self._collate(step, 0, copy.deepcopy(read[None]))

    def _find_padding(self) -> list[Any]:
        for group in range(len(self.positions.lanes)):
            if not self._padding:
                self._padding = self._reader(group, streams.Bookmark()).read(0, self._sizes[0])
        if not self._padding:
            raise self._empty()
        return self._padding

    def end_step(self, step: int, outcomes: list[int]) -> None:
        if step == self._ended_step:
            return
        self._ended_step = step
        found: dict[int, streams.Bookmark] = {}
        if step % streams.BOOKMARK_STEPS == 0:
            own, self._bookmarks = self._bookmarks, {}
            for received in transfer.from_all(
                {group: one.model_dump() for group, one in own.items()}
            ):
                found |= {int(group): streams.Bookmark(**one) for group, one in received.items()}
        after = streams.advance(self.positions, self._reads, outcomes, found)
        if all(group.ended for group in after.lanes):
            if not any(group.taken for group in after.lanes):
                raise self._empty()
            after, self._readers = streams.begin(after.epoch + 1, self._shards, len(outcomes)), {}
            self._padding = []  # so that every rank has the same, whenever it has joined
        self._move_to(after)
        indices = self._load_plan.own_indices(len(self._sizes))
        needed = {self._reads[index].group for index in indices if index is not None}
        self._readers = {group: one for group, one in self._readers.items() if group in needed}

    def _move_to(self, positions: streams.StreamPositions) -> None:
        self.positions, self._reads = positions, streams.plan_reads(positions, self._sizes)

    def _reader(self, group: int, bookmark: streams.Bookmark) -> ShardReader:
        seed, epoch = self.options.seed, self.positions.epoch
        shuffled_by = seed if self.options.shuffle else None
        shards = streams.shards_of(group, self.positions, self._shards, shuffled_by)
        return ShardReader(self._open, shards, epoch, seed, bookmark, self._load_plan.while_waiting)

    def _collate(self, step: int, index: int, samples: list[Any]) -> Any:
        seed_all(self.seed_for(step, f"collate {index}"))
        # A collate function may pop a sample's keys, which the next pass needs again.
        copies = [dict(one) if type(one) is dict else one for one in samples]
        return self._deliver(self.options.collate(copies))

    def _empty(self) -> BadInput:
        return BadInput(
            f"run.data: the stream has no samples in epoch {self.positions.epoch}. It needs at "
            "least one, and must start anew each time that it is opened."
        )


def _opener(dataset: Any, shards: int | None) -> Callable[[int, int], Iterable[Any]]:
    _require_stream(dataset, shards)
    if not hasattr(dataset, "__iter__"):
        function: Callable[[int, int], Iterable[Any]] = dataset
        return function

    def open_shard(shard: int, epoch: int) -> Iterable[Any]:
        whole = shards in (None, 1)
        try:
            part = copy.deepcopy(dataset)
        except TypeError as error:
            raise BadInput(
                f"run.data: the {type(dataset).__name__} cannot be copied ({error}). Open its "
                f"files in __iter__, or pass {_AS_FUNCTION}."
            ) from None
        part = part if whole else part.shard(shards, shard)
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
        samples: Iterable[Any] = part
        return samples

    return open_shard


def _require_stream(dataset: Any, shards: int | None) -> None:
    found = f"run.data: the dataset is a {type(dataset).__name__}"
    iterable = hasattr(dataset, "__iter__")
    if is_indexed(dataset):
        raise BadInput(f"{found}, which is map-style and needs no `shards`. Leave that out.")
    if isinstance(dataset, DataLoader):
        raise BadInput(f"{found}. Regrow makes the batches, so pass its dataset.")
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise BadInput(f"{found}, which can be read only once. Pass {_AS_FUNCTION}.")
    if isinstance(dataset, Set) or not (iterable or callable(dataset)):
        raise BadInput(
            f"{found}. It must be map-style, with __len__ and __getitem__, or an IterableDataset, "
            f"or {_AS_FUNCTION}."
        )
    if not iterable and shards is None:
        raise BadInput(f"{found}, so it is called for each shard. Say how many with `shards`.")
    if not iterable and not _takes_two(dataset):
        raise BadInput(f"{found} with other parameters. It must be {_AS_FUNCTION}.")
    if iterable and shards not in (None, 1) and not hasattr(dataset, "shard"):
        raise BadInput(
            f"{found}, which has no method shard(num_shards, index) to cut it into {shards!r}. "
            f"Add one, or pass {_AS_FUNCTION}."
        )


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(0, 0)
    except TypeError:
        return False
    except ValueError:  # a built-in may have no signature
        pass
    return True
