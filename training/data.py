"""Micro-batches from a map-style dataset."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from regrow.core.errors import BadInput
from regrow.core.sampling import Schedule
from regrow.training.seeds import seed_all


@dataclass(frozen=True)
class Data:
    dataset: Any
    schedule: Schedule
    collate: Callable[[list[Any]], Any]
    device: torch.device

    def __len__(self) -> int:
        """The steps in one epoch, as `len` of a `DataLoader` gives."""
        return self.schedule.steps_per_epoch

    def __iter__(self) -> NoReturn:
        raise TypeError("Pass run.data(...) to run.steps, and loop over step.micro_batches().")

    def load(self, step: int, positions: range) -> Any:
        # Seeding takes longer than looking up a row, which draws no random number anyway.
        may_draw = type(self.dataset) not in (TensorDataset, torch.Tensor, list)
        samples = []
        for index, seed in self.schedule.samples(step, positions):
            if may_draw:
                seed_all(seed)
            samples.append(self.dataset[index])
        seed_all(self.schedule.seed_for(step, f"collate {positions.start}"))
        batch = self.collate(samples)
        return batch if self.device.type == "cpu" else _move(batch, self.device)


def length_of(dataset: Any) -> int:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset | DataLoader):
        raise BadInput(
            f"run.data: the dataset is a {type(dataset).__name__}. It must be map-style, with "
            "__len__ and __getitem__. If you have a DataLoader, pass its dataset."
        )
    return len(dataset)


def whole_number(where: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadInput(f"{where} is {value!r}. It must be a whole number.") from None


def _move(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _move(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [_move(value, device) for value in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch
