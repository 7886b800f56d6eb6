"""Keeps the Trainer's global batch when the job's world size changes."""

import math
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from regrow.core.common.errors import BadInput
from regrow.core.recovery.accumulation import Accumulation
from regrow.training.cursors.cursor import Cursor


class GlobalBatch:
    """The batch size and the accumulation with which the job began, and what they are now."""

    def __init__(
        self, args: Any, world_size: int, saved: Mapping[str, Any] | None, *, is_new_run: bool
    ) -> None:
        """A later run whose script gives other values than before trains with those."""
        self._given = [args.per_device_train_batch_size, args.gradient_accumulation_steps]
        self._world_size = world_size
        self.per_device: int = args.per_device_train_batch_size
        self.first = Accumulation(world_size, args.gradient_accumulation_steps)
        if saved and not (is_new_run and saved["given"] != self._given):
            self.per_device, self.first = saved["per_device"], Accumulation(*saved["first"])
        if (batches := math.prod(self.first)) % world_size:
            raise BadInput(
                f"The job's steps have {batches} batches of {self.per_device} samples, which "
                f"{world_size} ranks cannot share evenly. Resume with a number of ranks that "
                f"divides {batches}, or start over with --fresh."
            )
        self.accumulation = self.first.at(world_size)
        self.samples = batches * self.per_device

    def max_world_size(self, loader: Any) -> int | None:
        """The size whose divisors give the same steps from a loader that the Trainer has made."""
        if isinstance(loader.dataset, IterableDataset):
            return None
        cursor = Cursor(loader, world_size=self._world_size)  # Accelerate's loaders start lazily
        cursor.close()
        sampler = loader.batch_sampler
        if not cursor.is_resizable:
            return None
        largest = math.prod(self.first)
        if sampler.drop_last:
            # Batches that do not fill a round of all ranks are dropped too.
            largest = math.gcd(largest, len(getattr(sampler, "batch_sampler", sampler)))
        return None if largest % self._world_size else largest

    def save(self) -> dict[str, Any]:
        """Return what a later start takes as `saved`."""
        return {
            "given": self._given,
            "per_device": self.per_device,
            "first": list(self.first),
            "samples": self.samples,
        }
