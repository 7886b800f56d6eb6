"""Saves a `ZeroRedundancyOptimizer`'s state on the ranks that hold it, with no consolidation.

Each rank describes all of the state, with tensors on the meta device for what another rank holds.
"""

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.distributed import transfer
from regrow.training.state.encoding import Tensors, decode, describe, dtype_named, encode

_LAYOUT_TAG = 0x52630000
_SCALAR = "scalar"


def is_partitioned(optimizer: object) -> bool:
    """Whether this is a `ZeroRedundancyOptimizer`. It does not import that module."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


class ZeroPartition:
    """This rank's part of a `ZeroRedundancyOptimizer`, with a state dict that describes all."""

    def __init__(self, optimizer: Any) -> None:
        if torch_compat.overlaps_with_ddp(optimizer):
            raise BadInput(
                "run.steps: the ZeroRedundancyOptimizer has overlap_with_ddp=True, so it would "
                "update the weights before a step's gradients are weighted and checked. Leave it "
                "out, and call optimizer.step()."
            )
        self.optimizer = optimizer
        self._announced: Any = None
        self._remote: dict[int, Any] = {}

    @property
    def local(self) -> Optimizer:
        local: Optimizer = self.optimizer.optim
        return local

    def owned(self) -> set[int]:
        """Returns the `id` of each parameter whose state this rank holds."""
        return {id(one) for group in self.local.param_groups for one in group["params"]}

    def announce_layout(self) -> None:
        """Tells all ranks which state this one holds. It is a collective, after each update.

        A parameter gets its state with its first gradient.
        """
        tensors: Tensors = {}
        own = [encode(self._own(), "", tensors), {p: describe(t) for p, t in tensors.items()}]
        changed = torch.tensor([int(own != self._announced)], device="cpu")
        if transfer.tree_sum(changed, _LAYOUT_TAG).item():
            self._announced = own
            for state, specs in transfer.from_all(own):
                placeholders = {
                    path: torch.empty(shape, dtype=dtype_named(dtype), device="meta")
                    for path, (dtype, shape) in specs.items()
                }
                self._remote |= decode(state, placeholders)

    def state_dict(self) -> dict[str, Any]:
        """Returns all of the state, with meta tensors for the other ranks'."""
        state = dict(sorted((self._remote | self._own()).items()))
        return {**Optimizer.state_dict(self.optimizer), "state": state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Loads the state of the parameters that this rank owns at this world size.

        One with no saved state keeps its own.
        """
        groups, state = saved["param_groups"], saved["state"]
        keys = [key for group in groups for key in group["params"]]
        numbers = {id(one): number for number, one in enumerate(self._parameters())}
        own, local = self.local.state_dict(), self.local.param_groups
        for into, group, held in zip(own["param_groups"], groups, local, strict=True):
            into.update(_settings(group))
            for at, parameter in zip(into["params"], held["params"], strict=True):
                if values := state.get(keys[numbers[id(parameter)]]):
                    own["state"][at] = {name: _unwrap_scalar(one) for name, one in values.items()}
        self.local.load_state_dict(own)
        for into, group in zip(self.optimizer.param_groups, groups, strict=True):
            into.update(_settings(group))
        self._remote = {
            number: torch_compat.map_tensors(lambda one: one.to("meta"), state[key])
            for number, key in enumerate(keys)
            if key in state
        }

    def _parameters(self) -> list[torch.Tensor]:
        return [one for group in self.optimizer.param_groups for one in group["params"]]

    def _own(self) -> dict[int, Any]:
        state = self.local.state
        return {
            number: {name: _wrap_scalar(value) for name, value in state[one].items()}
            for number, one in enumerate(self._parameters())
            if state.get(one)
        }


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in group.items() if key != "params"}


def _wrap_scalar(value: Any) -> Any:
    """Gives a scalar an axis, so that a rank can hold none of it."""
    is_scalar = isinstance(value, torch.Tensor) and value.dim() == 0
    return {_SCALAR: value.view(1)} if is_scalar else value


def _unwrap_scalar(value: Any) -> Any:
    return value[_SCALAR].view(()) if isinstance(value, dict) and _SCALAR in value else value
