"""The objects that make up a replica: model, optimizer, scaler and the user's `state`."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.errors import BadInput
from regrow.training.encoding import Tensors, decode, describe, encode
from regrow.training.snapshot import Snapshot


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Misfit(BadInput):
    """Saved state that belongs to another script."""


def wrappers(model: nn.Module) -> list[nn.Module]:
    """`model`, then what it wraps by way of DDP and `torch.compile`, down to the user's module."""
    inner = model.module if isinstance(model, DistributedDataParallel) else None
    inner = model._modules.get("_orig_mod", inner)
    return [model] if inner is None else [model, *wrappers(inner)]


class Parts:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler | None,
        state: Mapping[str, Stateful],
    ) -> None:
        _check_types(model, optimizer, state)
        self.module = wrappers(model)[-1]
        self.optimizers = [optimizer, *(o for o in state.values() if isinstance(o, Optimizer))]
        self._others: dict[str, Stateful] = {f"state.{name}": one for name, one in state.items()}
        if scaler is not None:
            self._others["scaler"] = scaler
        # Optimizers and schedulers take one another's state without a word, and fail later.
        self._types = {
            name: type(one).__name__
            for name, one in {"optimizer": optimizer, **self._others}.items()
            if isinstance(one, Optimizer | LRScheduler)
        }
        self._names = {id(p): name for name, p in self.module.named_parameters()}
        for owner, one in self._others.items():
            for name, parameter in one.named_parameters() if isinstance(one, nn.Module) else ():
                self._names.setdefault(id(parameter), f"{owner}.{name}")

    def with_weights(self, saved: Container[str]) -> dict[str, Stateful]:
        """The model, and what in `state` has weights of its own, now or in `saved`: an EMA, say."""
        found: dict[str, Stateful] = {"model": self.module}
        for name, one in self._others.items():
            if name.startswith("state.") and name not in self._types:
                tensors: Tensors = {}
                encode(one.state_dict(), name, tensors)
                found |= {name: one} if tensors or name in saved else {}
        return found

    def capture(self) -> tuple[dict[str, Any], Tensors]:
        """Weights and optimizer state are shared. What can move before the optimizer is copied."""
        tensors: Tensors = {}
        weights = {
            name: one.clone() if _is_buffer(one) else one
            for name, one in self.module.state_dict(keep_vars=True).items()
        }
        parts = {
            "model": encode(weights, "model", tensors),
            "optimizer": encode(self._optimizer_state(), "optimizer", tensors),
            "types": encode(self._types, "types", None),
        }
        for name, one in self._others.items():
            known = len(tensors)
            parts[name] = encode(one.state_dict(), name, tensors)
            if not isinstance(one, Optimizer):
                tensors |= {path: tensors[path].clone() for path in list(tensors)[known:]}
        return parts, tensors

    def load(self, snapshot: Snapshot) -> None:
        saved = {name: decode(part, snapshot.tensors) for name, part in snapshot.head.parts.items()}
        _require_same("part", saved, ["model", "optimizer", "types", *self._others])
        for name, kind in self._types.items():
            if saved["types"].get(name, kind) != kind:
                raise Misfit(f"`{name}` is {saved['types'][name]} there and {kind} here")
        self._load_model(saved["model"])
        self._load_optimizer(saved["optimizer"])
        for name, one in self._others.items():
            try:
                one.load_state_dict(saved[name])
            except (RuntimeError, KeyError, ValueError) as error:
                raise Misfit(f"`{name}` does not take its saved state ({error})") from error

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.optimizers[0].param_groups for p in group["params"]]

    def _parameter_names(self) -> list[str]:
        try:
            return [self._names[id(parameter)] for parameter in self._parameters()]
        except KeyError:
            raise BadInput(
                "run.steps: the optimizer has a parameter that is not in `model`, so it would be "
                "neither reduced nor saved. Put it in the model, and build the optimizer last."
            ) from None

    def _optimizer_state(self) -> dict[str, Any]:
        """Keyed by name, as positions would pair the wrong tensors after an edit to the model."""
        names, state = self._parameter_names(), self.optimizers[0].state_dict()
        return {
            **state,
            "state": {names[index]: values for index, values in state["state"].items()},
            "param_groups": [
                {**group, "params": [names[index] for index in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def _load_model(self, saved: dict[str, Any]) -> None:
        own = self.module.state_dict(keep_vars=True)
        _require_same("model entry", saved, own)
        for name, one in own.items():
            if isinstance(one, nn.Parameter) and describe(one) != describe(saved[name]):
                was, now = describe(saved[name]), describe(one)
                raise Misfit(f"`{name}` is {was[1]} {was[0]} there and {now[1]} {now[0]} here")
        weights: Any = OrderedDict(saved)
        weights._metadata = getattr(own, "_metadata", None)  # or modules take it for an old format
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise Misfit(" ".join(str(error).split())) from error

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        optimizer, own = self.optimizers[0], self._optimizer_state()
        groups = [group["params"] for group in own["param_groups"]]
        if [set(group["params"]) for group in saved["param_groups"]] != list(map(set, groups)):
            raise Misfit("the optimizer's parameter groups hold other parameters")
        for group, names in zip(saved["param_groups"], groups, strict=True):
            group["params"] = names
        optimizer.load_state_dict(saved)
        for name, parameter in zip(self._parameter_names(), self._parameters(), strict=True):
            for key, value in saved["state"].get(name, {}).items():
                if isinstance(value, torch.Tensor):
                    loaded = optimizer.state[parameter][key]
                    optimizer.state[parameter][key] = _as_it_was(value, loaded, parameter)


def _as_it_was(saved: torch.Tensor, loaded: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """torch casts state to the parameter's type on loading, and the trip loses its layout."""
    if saved.shape == parameter.shape and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=saved.dtype, device=loaded.device).copy_(saved)
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)


def _is_buffer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)


def _require_same(what: str, saved: Any, own: Any) -> None:
    for names, where in ((set(saved) - set(own), "the script"), (set(own) - set(saved), "it")):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise Misfit(f"{where} has no {what} `{min(names)}`{more}")


def _check_types(model: object, optimizer: object, state: object) -> None:
    wanted = [("model", model, nn.Module), ("optimizer", optimizer, Optimizer)]
    for name, value, kind in [*wanted, ("state", state, Mapping)]:
        if not isinstance(value, kind):
            found = type(value).__name__
            raise BadInput(f"run.steps: {name} is a {found}. It must be one {kind.__name__}.")
    assert isinstance(state, Mapping)
    for name, one in state.items():
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            raise BadInput(
                f"run.steps: state[{name!r}] is a {type(one).__name__}. It must have state_dict "
                "and load_state_dict. Keep plain values in run.state."
            )
