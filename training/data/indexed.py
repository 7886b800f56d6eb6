"""Loads micro-batches from a map-style dataset."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from regrow.core.data.sampling import SampleSchedule
from regrow.training.data import loaders
from regrow.training.data.base import DataOptions, DataSource, LoadedBatch, LoadPlan
from regrow.training.util.seeds import seed_all


def is_indexed(dataset: Any) -> bool:
    """Whether the dataset is map-style."""
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, IterableDataset | DataLoader)


class IndexedData(DataSource):
    """A map-style dataset, whose order and seeds depend only on the step's number."""

    def __init__(self, dataset: Any, options: DataOptions, *, kept: bool = True) -> None:
        """Loader processes that are `kept` outlive the function, with what they have prefetched."""
        super().__init__(options)
        self.dataset = dataset
        self.schedule = SampleSchedule(
            length=len(dataset),
            global_batch=options.global_batch,
            micro_batch=options.micro_batch,
            seed=options.seed,
            shuffle=options.shuffle,
            drop_last=options.drop_last,
        )
        self.layout = asdict(self.schedule)
        self._kept = kept
        self._loaders: loaders.LoaderPool | None = None

    def __len__(self) -> int:
        return self.schedule.steps_per_epoch

    def start(self, plan: LoadPlan) -> None:
        super().start(plan)
        if count := self.options.num_workers:
            pinned = self.device if self.options.pin_memory and self.device.type != "cpu" else None
            new = loaders.LoaderPool(count, pinned)
            self._loaders = loaders.keep(new, (self.schedule, count)) if self._kept else new
            # Before the loop can change the dataset, so that new workers fork the same one.
            self._loaders.open(self._load)

    def _require_unchanged(self, dataset: Any = None) -> None:
        if self._kept:  # or it is only evaluated on
            super()._require_unchanged(self.dataset)

    def close(self) -> None:
        """End the loader processes."""
        if self._loaders:
            self._loaders.close()

    def epoch(self, step: int) -> int:
        return self.schedule.epoch(step)

    def count(self, step: int) -> int:
        return self.schedule.count(step)

    def draw(self, step: int, index: int) -> LoadedBatch:
        if self._loaders:
            ahead = self.options.num_workers * self.options.prefetch_factor
            upcoming = list(islice(self._upcoming(step, index, ahead), ahead))
            wait = self._load_plan.while_waiting
            batch = self._loaders.take(self._load, (step, index), upcoming, wait)
        else:
            batch = self._load(step, index)
        return LoadedBatch(self._deliver(batch), len(self.schedule.micro_batch_at(step, index)))

    def padding(self, step: int) -> Any:
        return self.draw(step, 0).batch

    def _upcoming(self, step: int, index: int, steps: int) -> Iterator[loaders.Key]:
        for later in range(step, min(step + steps, self._load_plan.last_step) + 1):
            for own in self._load_plan.own_indices(self.count(later)):
                if (later, own or 0) > (step, index):
                    yield later, own or 0

    def _load(self, step: int, index: int) -> Any:
        positions = self.schedule.micro_batch_at(step, index)
        collate, samples = self.options.collate, list[Any]()
        # Seeding takes longer than looking up a row, which draws no random number anyway.
        if type(self.dataset) not in (TensorDataset, torch.Tensor, list):
            for number, seed in self.schedule.samples(step, positions):
                seed_all(seed)
                samples.append(self.dataset[number])
        elif collate is default_collate and _can_gather(self.dataset):
            collate, samples = self._gather, list(self.schedule.indices(step, positions))
        else:
            samples = [self.dataset[number] for number in self.schedule.indices(step, positions)]
        seed_all(self.seed_for(step, f"collate {positions.start}"))
        return collate(samples)

    def _gather(self, indices: list[int]) -> Any:
        """Collate the rows with these indices in one lookup."""
        rows = torch.tensor(indices, device="cpu")
        if type(self.dataset) is TensorDataset:
            return [one[rows] for one in self.dataset.tensors]
        return self.dataset[rows]


def _can_gather(dataset: Any) -> bool:
    """Whether one lookup gives the batch that collating its rows would, memory layout included."""
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(
        type(one) is torch.Tensor
        and one.is_cpu
        and one.layout == torch.strided
        and one.is_contiguous()
        and not one.requires_grad
        for one in tensors
    )
