"""Keeps the last complete step while the next one updates the weights in place.

A step counts only once every rank has left its body. If a rank is lost between the update and then,
the survivors need the state from before it.
"""

from collections.abc import Sequence

import psutil
import torch
from torch.optim import Optimizer

from regrow.core.common.parallel_layout import ParallelLayout
from regrow.training import torch_compat
from regrow.training.state import shards
from regrow.training.state.encoding import Tensors
from regrow.training.state.snapshot import Snapshot, SnapshotRef, paths_of_part

# So many times the copy's size must be free, which leaves room for the optimizer's temporaries.
_HEADROOM = 3


class UndoCopy:
    """This rank's copy of the tensors that the optimizer is about to overwrite."""

    def __init__(self, layout: ParallelLayout, device: torch.device) -> None:
        self.layout = layout
        self._device = device
        self._of: SnapshotRef | None = None
        self._copies: Tensors = {}
        self._chosen_for: object = None
        self._own: list[str] = []
        self._updated: list[str] = []

    @property
    def is_partial(self) -> bool:
        """Whether other ranks hold the other parts of this rank's state."""
        return not self.layout.sharded and self.layout.parts > 1

    def take(self, ref: SnapshotRef, optimizers: Sequence[Optimizer]) -> None:
        """Makes the copy, before the step's first update. It is skipped if memory is short."""
        if ref is self._of or ref.is_invalid:
            return
        tensors = ref.captured.tensors
        self._choose(tensors, optimizers)
        sources = [tensors[path] for path in self._updated]
        if not self._copies and _HEADROOM * sum(one.nbytes for one in sources) < self._free_bytes():
            self._copies = {path: torch.empty_like(tensors[path]) for path in self._updated}
        if self._copies:
            torch_compat.copy_all(list(self._copies.values()), sources)
            self._of = ref

    def release(self) -> None:
        """Drops the copy, and on a GPU frees its memory for the activations.

        On a CPU, new pages would cost more than the copy.
        """
        self._of = None
        if self._device.type != "cpu":
            self._copies = {}

    def snapshot(self, ref: SnapshotRef) -> Snapshot | None:
        """Returns the state of `ref`'s step. If `is_partial`, only this rank's part is of it."""
        return ref.with_copies(self._copies, self._own) if ref is self._of else None

    def _choose(self, tensors: Tensors, optimizers: Sequence[Optimizer]) -> None:
        """Frozen weights stay as they are, and the ref has its own copies of the rest."""
        trained = [
            one
            for optimizer in optimizers
            for group in optimizer.param_groups
            for one in group["params"]
            if one.requires_grad or one in optimizer.state  # a GAN freezes its parts in turn
        ]
        if (
            signature := (len(trained), [(p, one.nbytes) for p, one in tensors.items()])
        ) == self._chosen_for:
            return
        own = (
            paths_of_part(tensors, self.layout.part, self.layout.parts)
            if self.is_partial
            else tensors
        )
        states = [one for o in optimizers for values in o.state.values() for one in values.values()]
        live = {_address(one) for one in (*trained, *states) if isinstance(one, torch.Tensor)}
        self._chosen_for, self._own, self._copies = signature, list(own), {}
        self._updated = [path for path in own if _address(tensors[path]) in live]

    def _free_bytes(self) -> int:
        if self._device.type == "cpu":
            return psutil.virtual_memory().available
        total = torch.cuda.get_device_properties(self._device).total_memory
        # Against the peak, as an evaluation or another pass may follow the update.
        return int(0.9 * total) - torch.cuda.max_memory_allocated(self._device)


def _address(tensor: torch.Tensor) -> int:
    return shards.local(tensor).data_ptr()
