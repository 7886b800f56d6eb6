"""Sorts the objects that a script lists into a model, an optimizer and the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from regrow.core.common.errors import BadInput
from regrow.training.app_state.objects import AppState, wrappers
from regrow.training.discovery.change_codec import generator_state, set_generator_state
from regrow.training.discovery.introspection import GENERATORS

_WRAPPING_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# Where those packages' wrappers of a module, an optimizer and a scheduler keep the script's own.
_WRAPPED = {
    "_FabricModule": "_forward_module",
    "_FabricOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}


class _GeneratorState:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": generator_state(self._generator)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        set_generator_state(self._generator, saved["state"])


class ListedObjects:
    """What `regrow.protect` or a framework's adapter was given, without libraries' wrappers."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        # A loader's place is kept by the loop that draws from it.
        given = {
            n: o for n, o in objects.items() if o is not None and not isinstance(o, DataLoader)
        }
        self._given = list(given.values())
        self.generators = {n: one for n, one in given.items() if isinstance(one, GENERATORS)}
        self.others = {name: _stateful(name, _unwrapped(one)) for name, one in given.items()}
        for scaler in map(_scaler_of, self._given):
            if scaler is not None and not any(scaler is one for one in self.others.values()):
                self.others["wrapper_scaler"] = scaler
        self.model: nn.Module = self._take("model", nn.Module)
        self.optimizer: Optimizer = self._take("optimizer", Optimizer)
        # The model with its wrappers, and the other modules with theirs.
        self.modules = [self.model, *(o for o in self.others.values() if isinstance(o, nn.Module))]

    @property
    def depends_on_size(self) -> bool:
        """Whether a scheduler steps once for each rank, as Accelerate's does."""
        return any(
            _kind(one) == "AcceleratedScheduler"
            and one.step_with_optimizer
            and not one.split_batches
            for one in self._given
        )

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.optimizer, *(o for o in self.others.values() if isinstance(o, Optimizer))]

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        scalers = (one for one in self.others.values() if isinstance(one, torch.amp.GradScaler))
        return next((one for one in scalers if one.is_enabled()), None)

    def app_state(self, *, in_loop: bool) -> AppState:
        """Make the `AppState`. With `in_loop`, the script's own variables are searched too."""
        state = {
            name: wrappers(one)[-1] if isinstance(one, nn.Module) else one
            for name, one in self.others.items()
        }
        aliases = [one for one in self._given if _kind(one)]
        return AppState(self.model, self.optimizer, None, state, in_loop=in_loop, aliases=aliases)

    def _take(self, name: str, kind: type) -> Any:
        names = [key for key, one in self.others.items() if isinstance(one, kind)]
        if not names:
            raise BadInput(f"run.steps: no {kind.__name__} is listed. Pass one, as {name}=...")
        return self.others.pop(name if name in names else names[0])


def _kind(value: Any) -> str | None:
    """The name of the wrapper class that a value is of, if it is of one."""
    bases = (k for k in type(value).__mro__ if k.__module__.partition(".")[0] in _WRAPPING_PACKAGES)
    return next((one.__name__ for one in bases if one.__name__ in _WRAPPED), None)


def _unwrapped(value: Any) -> Any:
    return _unwrapped(getattr(value, _WRAPPED[kind])) if (kind := _kind(value)) else value


def _scaler_of(value: Any) -> Any:
    """The gradient scaler that Accelerate or Fabric has made for an optimizer."""
    if _kind(value) == "_FabricOptimizer":
        return getattr(value._strategy.precision, "scaler", None)
    return value.scaler if _kind(value) == "AcceleratedOptimizer" else None


def _stateful(name: str, value: Any) -> Any:
    if isinstance(value, GENERATORS):
        return _GeneratorState(value)
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise BadInput(
            f"run.steps: `{name}` is a {type(value).__name__}. It must be a random generator, or "
            "have state_dict and load_state_dict. Keep plain values in run.state."
        )
    return value
