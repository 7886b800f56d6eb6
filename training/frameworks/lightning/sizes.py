"""Fits a Lightning trainer to the job's world size, and keeps its global batch in a resize."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.recovery.accumulation import Accumulation
from regrow.training.frameworks.common.position_values import Position

_SETTINGS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")


def fit_devices(trainer: Any) -> str | None:
    """Make a parallel strategy's `devices` and `num_nodes` the job's, and say what has changed."""
    strategy, world_size = trainer.strategy, int(os.environ.get("WORLD_SIZE", "0"))
    devices, nodes = trainer.num_devices, trainer.num_nodes
    if not (world_size and hasattr(strategy, "num_nodes")) or devices * nodes == world_size:
        return None
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    if local != devices:
        accelerator = trainer.accelerator
        strategy.parallel_devices = accelerator.get_parallel_devices(
            accelerator.parse_devices(local)
        )
    strategy.num_nodes = world_size // local
    strategy._configure_launcher()
    return (
        f"Lightning's Trainer has devices={devices} and num_nodes={nodes}, and the job's world "
        f"size is {world_size}, so it uses devices={local} and num_nodes={strategy.num_nodes}."
    )


class BatchCounts:
    """The trainer's settings that count one rank's batches, and so change with the world size."""

    def __init__(self, trainer: Any, world_size: int) -> None:
        self._trainer, self._world_size = trainer, world_size
        self._given = {name: getattr(trainer, name) for name in _SETTINGS}
        self._first = Accumulation(world_size, trainer.accumulate_grad_batches)
        self._counts: dict[str, int] | None = None  # by setting, at the first size
        self._batch_size: int | None = None
        self._is_new_run = False
        self._scheduled: int | None = None

    def load(self, position: Mapping[str, Any], *, is_new_run: bool) -> None:
        """Scale the settings from the job's first size, before Lightning reads any of them."""
        trainer, saved, self._is_new_run = self._trainer, position["sizes"], is_new_run
        if saved["parallel"] and not hasattr(trainer.strategy, "num_nodes"):
            # Left with one rank, `strategy="auto"` would drop the sampler whose order has begun.
            connector = trainer._accelerator_connector
            connector._strategy_flag = "ddp"
            connector._init_strategy()
            connector._lazy_init_strategy()
        first = Accumulation(*saved["first"])
        self._scheduled = saved["scheduled"]
        if first.world_size == self._world_size or (is_new_run and saved["given"] != self._given):
            return
        self._first, self._counts, self._batch_size = first, saved["counts"], saved["batch_size"]
        trainer.accumulate_grad_batches = first.at(self._world_size)
        for name, count in saved["counts"].items():
            setattr(trainer, name, first.scaled(count, self._world_size))

    def resume(self) -> None:
        """Set the accumulation that a hook had chosen, as Lightning's scheduler of it does."""
        if self._scheduled:
            self._trainer.accumulate_grad_batches = self._scheduled

    def on_loader(self, request: Callable[[], Any]) -> Any:
        """Fetch the script's loader. If the script has resized its batch, its settings stand."""
        loader, trainer, was = request(), self._trainer, self._batch_size
        self._batch_size = size = getattr(loader, "batch_size", None)
        if was and size and was != size and self._first.world_size != self._world_size:
            before = math.prod(self._first) * was
            self._first = Accumulation(self._world_size, self._given["accumulate_grad_batches"])
            self._counts = None
            for name, value in self._given.items():
                setattr(trainer, name, value)
            if (now := math.prod(self._first) * size) != before and not self._is_new_run:
                raise BadInput(
                    f"With {self._world_size} ranks, the script's steps have {now} samples, and "
                    f"the job began with {before}. A resize must keep that number. Give the "
                    "DataLoader the same batch_size at every size, or divide it exactly."
                )
        return loader

    def max_world_size(self, loaders: list[Any]) -> int | None:
        """The size whose divisors keep the steps as they are, once the data is set up."""
        trainer = self._trainer
        if self._counts is None:
            self._counts = {}
            is_limited = repr(trainer.limit_train_batches) != "1.0"
            is_cut = is_limited or any(getattr(one, "drop_last", False) for one in loaders)
            if is_cut and isinstance(trainer.num_training_batches, int):
                self._counts["limit_train_batches"] = trainer.num_training_batches
            if repr(trainer.val_check_interval) != "1.0" and trainer.val_check_batch:
                self._counts["val_check_interval"] = trainer.val_check_batch
        counts_batches = any(
            one.interval == "step" and one.frequency != 1 for one in trainer.lr_scheduler_configs
        )
        if (
            counts_batches
            or self._scheduled
            or len(loaders) > 1
            or self._counts.get("val_check_interval") == trainer.num_training_batches
            or not trainer.lightning_module.automatic_optimization
            or trainer.reload_dataloaders_every_n_epochs
            or any(hasattr(one, "get_accumulate_grad_batches") for one in trainer.callbacks)
        ):
            return None
        return self._first.max_world_size(self._counts.values())

    def save(self) -> Position:
        """Return the entry from which a trainer of another size takes its settings."""
        batches = self._trainer.accumulate_grad_batches
        return {
            "sizes": {
                "first": list(self._first),
                "given": self._given,
                "scheduled": None if batches == self._first.at(self._world_size) else batches,
                "counts": self._counts,
                "batch_size": self._batch_size,
                "parallel": hasattr(self._trainer.strategy, "num_nodes"),
            }
        }
