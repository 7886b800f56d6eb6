"""The base of what `run.data` returns: the source of each step's micro-batches."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from regrow.core.common.errors import BadInput
from regrow.core.data.sampling import step_seed
from regrow.core.data.streams import StreamPositions
from regrow.training.data import checksum
from regrow.training.state.snapshot import SnapshotMetadata
from regrow.training.util import input_tracker


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The arguments of `run.data`."""

    global_batch: int
    micro_batch: int
    own_micro_batch: int  # the script's, before `elastic.scale_config`
    collate: Callable[[list[Any]], Any]
    device: torch.device
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    num_workers: int = 0
    prefetch_factor: int = 2
    pin_memory: bool = False
    group: torch.distributed.ProcessGroup | None = None


class LoadPlan(NamedTuple):
    """What the loop is going to ask a data source for, so that it can prefetch."""

    last_step: int
    own_indices: Callable[[int], list[int | None]]  # this rank's micro-batches, given their count
    while_waiting: Callable[[], None]  # raises to give up


class LoadedBatch(NamedTuple):
    """A loaded micro-batch, with its number of samples and, for a stream, the read's outcome."""

    batch: Any
    samples: int
    outcome: int = 0


class DataSource(ABC):
    """Loads any micro-batch of a step, the same on whichever rank asks for it."""

    needs_outcomes = False  # whether `end_step` needs the outcome of each micro-batch's read
    positions: StreamPositions | None = None  # None if the step's number is the whole position
    layout: dict[str, Any]  # all that decides which samples a step has

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.device = options.device

    def __iter__(self) -> NoReturn:
        raise TypeError("Pass run.data(...) to run.steps, and loop over step.micro_batches().")

    def seed_for(self, step: int, part: int | str) -> int:
        """Return the seed for a micro-batch's index, or for a named part of the step."""
        return step_seed(self.options.seed, step, part)

    def start(self, plan: LoadPlan) -> None:
        """Prepare for a loop, and check that the data is the same as when the run began."""
        self._load_plan = plan
        self._require_unchanged()

    def _require_unchanged(self, dataset: Any = None) -> None:
        if input_tracker.watched:
            input_tracker.watched.check(
                partial(checksum.checksum, dataset), plain=checksum.is_plain(dataset)
            )

    def resume(self, metadata: SnapshotMetadata) -> None:  # noqa: B027 - most data has nothing to restore
        """Continue after the step of a snapshot."""

    def end_step(self, step: int, outcomes: list[int]) -> None:  # noqa: B027
        """Move past the step. Every rank calls this once the gradients are reduced."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the steps in one epoch, as `len` of a `DataLoader` does."""

    @abstractmethod
    def epoch(self, step: int) -> int:
        """Return the epoch of the step that comes next."""

    @abstractmethod
    def count(self, step: int) -> int:
        """Return the number of micro-batches in the step, on all ranks together."""

    @abstractmethod
    def draw(self, step: int, index: int) -> LoadedBatch:
        """Load one micro-batch onto the device."""

    @abstractmethod
    def padding(self, step: int) -> Any:
        """Return a batch that will count for nothing. It is the same on every rank."""

    def _deliver(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        return _move(batch, self.device, pin=self.options.pin_memory)


def whole_number(where: str, value: Any, least: int | None = None) -> int:
    """Return an argument as an integer, or raise BadInput that names it by `where`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BadInput(f"{where} is {value!r}. It must be a whole number.") from None
    if least is not None and number < least:
        rule = f"be at least {least}" if least else "not be negative"
        raise BadInput(f"{where} is {number}. It must {rule}.")
    return number


def _move(batch: Any, device: torch.device, *, pin: bool) -> Any:
    if isinstance(batch, torch.Tensor):
        pin = pin and batch.is_cpu and not batch.is_sparse
        return batch.pin_memory().to(device, non_blocking=True) if pin else batch.to(device)
    if hasattr(batch, "to"):
        return (batch.pin_memory() if pin and hasattr(batch, "pin_memory") else batch).to(device)
    if isinstance(batch, Mapping):
        return {key: _move(value, device, pin=pin) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [_move(value, device, pin=pin) for value in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch
