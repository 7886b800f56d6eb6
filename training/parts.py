"""The objects that make up a replica: model, optimizer, scaler and the user's `state`."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.errors import BadInput
from regrow.training import shards
from regrow.training.encoding import Tensors, decode, describe, dtype_named, encode
from regrow.training.snapshot import Head


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class _Form(NamedTuple):
    """Stands in for a saved tensor."""

    path: str
    dtype: str
    shape: list[int]


class Misfit(BadInput):
    """Saved state that belongs to another script."""


def wrappers(model: nn.Module) -> list[nn.Module]:
    """`model`, then what it wraps by way of DDP and `torch.compile`, down to the user's module."""
    inner = model.module if isinstance(model, DistributedDataParallel) else None
    inner = model._modules.get("_orig_mod", inner)
    return [model] if inner is None else [model, *wrappers(inner)]


def plain_name(name: str) -> str:
    """As `state_dict` has it, so that activation checkpointing can be turned on in mid-run."""
    return name.replace("_checkpoint_wrapped_module.", "")


class Parts:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler | None,
        state: Mapping[str, Stateful],
    ) -> None:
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
        self._names = {id(p): plain_name(name) for name, p in self.module.named_parameters()}
        for owner, one in self._others.items():
            for name, parameter in one.named_parameters() if isinstance(one, nn.Module) else ():
                self._names.setdefault(id(parameter), f"{owner}.{name}")
        self._sharded_state: set[str] | None = None
        self._by_name = dict(zip(self._parameter_names(), self._parameters(), strict=True))

    @property
    def modules(self) -> list[nn.Module]:
        """The model first."""
        return [self.module, *(one for one in self._others.values() if isinstance(one, nn.Module))]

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

    def check_fit(self, head: Head) -> None:
        """Before any memory is spent on the saved tensors."""
        _require_same("part", head.parts, ["model", "optimizer", "types", *self._others])
        types = decode(head.parts["types"], {})
        for name, kind in self._types.items():
            if types.get(name, kind) != kind:
                raise Misfit(f"`{name}` is {types[name]} there and {kind} here")
        saved, own = (
            decode(head.parts["model"], _forms(head)),
            self.module.state_dict(keep_vars=True),
        )
        _require_same("model entry", saved, own)
        for name, one in own.items():
            if isinstance(one, nn.Parameter) and describe(one) != saved[name][1:]:
                was, now = saved[name], describe(one)
                raise Misfit(
                    f"`{name}` is {was.shape} {was.dtype} there and {now[1]} {now[0]} here"
                )

    def places_for(self, head: Head) -> Tensors:
        """Where each saved tensor goes, sharded as it is here. A weight is filled where it is."""
        own, forms = self.capture()[1], _forms(head)
        places = {
            p: own[p] for p, form in forms.items() if p in own and describe(own[p]) == form[1:]
        }
        owners = {"optimizer": self.optimizers[0], **self._others}
        for name, one in owners.items():
            states = decode(head.parts[name], forms)["state"] if isinstance(one, Optimizer) else {}
            for key, values in states.items():
                parameter = self._parameter_for(one, key)
                for form in values.values() if shards.is_sharded(parameter) else ():
                    if isinstance(form, _Form) and form.shape == list(parameter.shape):
                        kind = dtype_named(form.dtype)
                        places[form.path] = torch.empty_like(parameter.detach(), dtype=kind)
        return {
            path: places[path] if path in places else torch.empty(shape, dtype=dtype_named(dtype))
            for path, dtype, shape in forms.values()
        }

    def load(self, head: Head, tensors: Tensors) -> None:
        saved = {name: decode(part, tensors) for name, part in head.parts.items()}
        self._load_model(saved["model"])
        self._load_optimizer(saved["optimizer"])
        for name, one in self._others.items():
            try:
                one.load_state_dict(saved[name])
            except (RuntimeError, KeyError, ValueError) as error:
                raise Misfit(f"`{name}` does not take its saved state ({error})") from error

    def _parameter_for(self, optimizer: Any, key: str | int) -> torch.Tensor:
        """One that is not there is reported when the optimizer is loaded."""
        if isinstance(key, str):
            return self._by_name.get(plain_name(key), torch.empty(0))
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        return parameters[key] if key < len(parameters) else torch.empty(0)

    def require_reshardable(self, tensors: Tensors) -> None:
        """After a recovery, only the script's new objects can say how each tensor is sharded.

        So the first call is for the objects as the script has made them.
        """
        owners = tuple(f"{n}." for n, one in self._others.items() if not isinstance(one, Optimizer))
        found = {p for p, one in tensors.items() if p.startswith(owners) and shards.is_sharded(one)}
        self._sharded_state = found if self._sharded_state is None else self._sharded_state
        if late := found - self._sharded_state:
            raise BadInput(
                f"run.steps: `{min(late)}` is a DTensor that was not there when the loop began, so "
                "Regrow could not reshard it. Make it before run.steps."
            )
        for optimizer in self.optimizers:
            for parameter, values in optimizer.state.items():
                for key, value in values.items():
                    if shards.is_sharded(value) and not _is_laid_out_like(parameter, value):
                        raise BadInput(
                            f"run.steps: {type(optimizer).__name__} keeps `{key}` in a DTensor "
                            "that is not shaped and sharded like its parameter, so Regrow could "
                            "not reshard it. Use another optimizer, such as AdamW or SGD."
                        )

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
        weights: Any = OrderedDict(saved)
        weights._metadata = getattr(own, "_metadata", None)  # or modules take it for an old format
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise Misfit(" ".join(str(error).split())) from error

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        optimizer, own = self.optimizers[0], self._optimizer_state()
        groups = [group["params"] for group in own["param_groups"]]
        saved["state"] = {plain_name(name): values for name, values in saved["state"].items()}
        was = [set(map(plain_name, group["params"])) for group in saved["param_groups"]]
        if was != list(map(set, groups)):
            pairs = zip_longest(was, map(set, groups), fillvalue=set[str]())
            first = min((name for there, here in pairs for name in there ^ here), default="")
            raise Misfit(
                f"the optimizer's parameter groups hold other parameters, such as `{first}`"
            )
        for group, names in zip(saved["param_groups"], groups, strict=True):
            group["params"] = names
        optimizer.load_state_dict(saved)
        for name, parameter in zip(self._parameter_names(), self._parameters(), strict=True):
            for key, value in saved["state"].get(name, {}).items():
                if isinstance(value, torch.Tensor):
                    loaded = optimizer.state[parameter][key]
                    optimizer.state[parameter][key] = _as_it_was(value, loaded, parameter)


def _forms(head: Head) -> dict[str, Any]:
    return {path: _Form(path, *form) for path, form in head.tensors.items()}


def _is_laid_out_like(parameter: Any, value: Any) -> bool:
    return (value.shape, value.placements) == (parameter.shape, parameter.placements)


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


def check_types(model: object, optimizer: object, state: object) -> None:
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
