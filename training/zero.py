"""`ZeroRedundancyOptimizer`, whose state is saved where it lies, with no consolidation.

Each rank describes all of the state, with tensors on the meta device for what another rank holds.
"""

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from regrow.core.errors import BadInput
from regrow.training import torch_compat, transfer
from regrow.training.encoding import Tensors, decode, describe, dtype_named, encode

_LAYOUT_TAG = 0x52630000
_SCALAR = "scalar"


def is_partitioned(optimizer: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


class Partition:
    def __init__(self, optimizer: Any) -> None:
        if torch_compat.overlaps_with_ddp(optimizer):
            raise BadInput(
                "run.steps: the ZeroRedundancyOptimizer has overlap_with_ddp=True, so it would "
                "update the weights before a step's gradients are weighted and checked. Leave it "
                "out, and call optimizer.step()."
            )
        self.optimizer = optimizer
        self._told: Any = None
        self._elsewhere: dict[int, Any] = {}

    @property
    def local(self) -> Optimizer:
        local: Optimizer = self.optimizer.optim
        return local

    def owned(self) -> set[int]:
        return {id(one) for group in self.local.param_groups for one in group["params"]}

    def tell_layout(self) -> None:
        """A collective, after each update. A parameter gets its state with its first gradient."""
        tensors: Tensors = {}
        own = [encode(self._own(), "", tensors), {p: describe(t) for p, t in tensors.items()}]
        changed = torch.tensor([int(own != self._told)], device="cpu")
        if transfer.tree_sum(changed, _LAYOUT_TAG).item():
            self._told = own
            for state, forms in transfer.from_all(own):
                standing_in = {
                    path: torch.empty(shape, dtype=dtype_named(dtype), device="meta")
                    for path, (dtype, shape) in forms.items()
                }
                self._elsewhere |= decode(state, standing_in)

    def state_dict(self) -> dict[str, Any]:
        state = dict(sorted((self._elsewhere | self._own()).items()))
        return {**Optimizer.state_dict(self.optimizer), "state": state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Each world size deals the parameters out anew. One with none saved keeps its state."""
        groups, state = saved["param_groups"], saved["state"]
        keys = [key for group in groups for key in group["params"]]
        numbers = {id(one): number for number, one in enumerate(self._parameters())}
        own, local = self.local.state_dict(), self.local.param_groups
        for into, group, held in zip(own["param_groups"], groups, local, strict=True):
            into.update(_settings(group))
            for at, parameter in zip(into["params"], held["params"], strict=True):
                if values := state.get(keys[numbers[id(parameter)]]):
                    own["state"][at] = {name: _unboxed(one) for name, one in values.items()}
        self.local.load_state_dict(own)
        for into, group in zip(self.optimizer.param_groups, groups, strict=True):
            into.update(_settings(group))
        self._elsewhere = {
            number: torch_compat.map_tensors(lambda one: one.to("meta"), state[key])
            for number, key in enumerate(keys)
            if key in state
        }

    def _parameters(self) -> list[torch.Tensor]:
        return [one for group in self.optimizer.param_groups for one in group["params"]]

    def _own(self) -> dict[int, Any]:
        state = self.local.state
        return {
            number: {name: _boxed(value) for name, value in state[one].items()}
            for number, one in enumerate(self._parameters())
            if state.get(one)
        }


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in group.items() if key != "params"}


def _boxed(value: Any) -> Any:
    """A tensor needs an axis, for a rank to hold none of it."""
    is_scalar = isinstance(value, torch.Tensor) and value.dim() == 0
    return {_SCALAR: value.view(1)} if is_scalar else value


def _unboxed(value: Any) -> Any:
    return value[_SCALAR].view(()) if isinstance(value, dict) and _SCALAR in value else value
