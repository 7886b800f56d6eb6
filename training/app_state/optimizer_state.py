"""Saves and loads the script's optimizers, with their parameters identified by name."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from regrow.core.common.errors import BadInput
from regrow.training.app_state.validation import StateMismatch, TensorSpec, specs_of
from regrow.training.discovery.search import StateSearch, plain_name
from regrow.training.distributed import zero
from regrow.training.state import shards
from regrow.training.state.encoding import Tensors, decode, dtype_named
from regrow.training.state.snapshot import FOUND, SnapshotMetadata


class OptimizerStates:
    """The script's optimizers by name. The main one, given to `run.steps`, is "optimizer"."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        model: nn.Module,
        others: Mapping[str, object],
        search: StateSearch,
    ) -> None:
        self._optimizers = optimizers
        self._main = optimizers["optimizer"]
        self.partitions = {
            name: zero.ZeroPartition(one)
            for name, one in optimizers.items()
            if zero.is_partitioned(one)
        }
        self._names = {id(p): plain_name(name) for name, p in model.named_parameters()}
        for owner, one in others.items():
            for name, parameter in one.named_parameters() if isinstance(one, nn.Module) else ():
                self._names.setdefault(id(parameter), f"{owner}.{name}")
        for bare in self._parameters():  # one in no module, such as a learned temperature
            if (path := search.paths.get(id(bare), "")) in search.contents.tensors:
                self._names.setdefault(id(bare), f"{FOUND}{path}")
        self._parameter_names()  # refuses one that has none
        self._all_names = search.paths | self._names
        self._by_name: Tensors = {
            self._all_names[id(one)]: one
            for one in search.objects.values()
            if isinstance(one, nn.Parameter)
        }
        self._by_name |= {self._names[id(one)]: one for one in self._parameters()}

    def __contains__(self, name: str) -> bool:
        return name in self._optimizers

    def group_digests(self) -> dict[str, str]:
        """Returns a checksum of each optimizer's parameter groups."""
        return {name: _digest(self._groups(one)) for name, one in self._optimizers.items()}

    def other_groups(self) -> dict[str, list[list[str]]]:
        """Returns the parameters' names by group, for the optimizers that save only positions."""
        return {n: self._groups(o) for n, o in self._optimizers.items() if n != "optimizer"}

    def main_state(self) -> dict[str, Any]:
        """Returns the main optimizer's state, keyed by the parameters' names.

        Positions would pair the wrong tensors after an edit to the model.
        """
        names = self._parameter_names()
        state = (self.partitions.get("optimizer") or self._main).state_dict()
        return {
            **state,
            "state": {names[index]: values for index, values in state["state"].items()},
            "param_groups": [
                {**group, "params": [names[index] for index in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def targets_for(self, metadata: SnapshotMetadata) -> Tensors:
        """Returns tensors to read saved state into, where that is sharded or another rank's."""
        targets: Tensors = {}
        specs = specs_of(metadata)
        for name, one in self._optimizers.items():
            states = decode(metadata.parts[name], specs)["state"] if name in metadata.parts else {}
            owned = self.partitions[name].owned() if name in self.partitions else None
            for key, values in states.items():
                parameter = self._parameter_for(one, key)
                if owned is not None and id(parameter) not in owned:
                    targets |= _meta_tensors(values)
                for spec in values.values() if shards.is_sharded(parameter) else ():
                    if isinstance(spec, TensorSpec) and spec.shape == list(parameter.shape):
                        kind = dtype_named(spec.dtype)
                        targets[spec.path] = torch.empty_like(parameter.detach(), dtype=kind)
        return targets

    def load_main(self, saved: dict[str, Any]) -> None:
        """Loads what `main_state` returned. Refuses groups that hold other parameters."""
        optimizer, own = self._main, self.main_state()
        groups = [group["params"] for group in own["param_groups"]]
        saved["state"] = {plain_name(name): values for name, values in saved["state"].items()}
        was = [set(map(plain_name, group["params"])) for group in saved["param_groups"]]
        if was != list(map(set, groups)):
            pairs = zip_longest(was, map(set, groups), fillvalue=set[str]())
            first = min((name for there, here in pairs for name in there ^ here), default="")
            raise StateMismatch(
                f"the optimizer's parameter groups hold other parameters, such as `{first}`"
            )
        for group, names in zip(saved["param_groups"], groups, strict=True):
            group["params"] = names
        self.load("optimizer", saved)
        optimizer = (
            self.partitions["optimizer"].local if "optimizer" in self.partitions else optimizer
        )
        for name, parameter in zip(self._parameter_names(), self._parameters(), strict=True):
            for key, value in saved["state"].get(name, {}).items():
                if isinstance(value, torch.Tensor) and parameter in optimizer.state:
                    loaded = optimizer.state[parameter][key]
                    optimizer.state[parameter][key] = _with_saved_layout(value, loaded, parameter)

    def load(self, name: str, saved: Any) -> None:
        """Loads one optimizer, and keeps its group objects.

        torch makes new groups, and the script or another optimizer may hold the old ones.
        """
        one = self._optimizers[name]
        if name in self.partitions:
            self.partitions[name].load_state_dict(saved)
            return
        groups = vars(one).get("param_groups")
        one.load_state_dict(saved)
        if groups is not None and groups is not one.param_groups:
            for old, new in zip(groups, one.param_groups, strict=True):
                values = dict(new)
                old.clear()
                old.update(values)
            for sharing in self._optimizers.values():
                if sharing is not one and sharing.param_groups is one.param_groups:
                    sharing.param_groups = groups
            one.param_groups = groups

    def restore_groups(self, metadata: SnapshotMetadata, script: dict[str, Any]) -> None:
        """Gives the optimizers the parameter groups that the loop had added or changed."""
        for name, one in self._optimizers.items():
            if name not in metadata.parts:
                continue
            [entries] = metadata.parts[name].values()
            tensors: dict[str, Any] = defaultdict(lambda: TensorSpec("", "", []))
            groups = decode(dict(entries)["param_groups"], tensors)
            names = script["groups"].get(name) or [group["params"] for group in groups]
            own, first = self._groups(one), script["given"]["groups"].get(name)
            from_setup = _digest(own) == first or own == names[: len(own)]
            known = all(key in self._by_name for keys in names for key in keys)
            if own != names and _digest(names) != first and from_setup and known:
                _regroup(one, [[self._by_name[key] for key in keys] for keys in names], groups)

    def _groups(self, optimizer: Optimizer) -> list[list[str]]:
        names = self._all_names
        return [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]

    def _parameter_for(self, optimizer: Any, key: str | int) -> torch.Tensor:
        """One that is not there is reported when the optimizer is loaded."""
        if isinstance(key, str):
            return self._by_name.get(plain_name(key), torch.empty(0))
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        return parameters[key] if key < len(parameters) else torch.empty(0)

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self._main.param_groups for p in group["params"]]

    def _parameter_names(self) -> list[str]:
        try:
            return [self._names[id(parameter)] for parameter in self._parameters()]
        except KeyError:
            raise BadInput(
                "run.steps: the optimizer has a parameter that is not in `model` and that the loop "
                "does not use. Put it in the model, and build the optimizer last."
            ) from None


def require_sharded_like_parameters(optimizers: Iterable[Optimizer]) -> None:
    """Refuses sharded optimizer state whose layout could not be told from its parameter's."""
    for optimizer in optimizers:
        for parameter, values in optimizer.state.items():
            for key, value in values.items():
                if shards.is_sharded(value) and not _is_laid_out_like(parameter, value):
                    raise BadInput(
                        f"run.steps: {type(optimizer).__name__} keeps `{key}` in a DTensor "
                        "that is not shaped and sharded like its parameter, so Regrow could "
                        "not reshard it. Use another optimizer, such as AdamW or SGD."
                    )


def _digest(groups: list[list[str]]) -> str:
    return hashlib.sha256(repr(list(map(sorted, groups))).encode()).hexdigest()[:16]


def _regroup(
    optimizer: Optimizer, parameters: list[list[Any]], saved: list[dict[str, Any]]
) -> None:
    del optimizer.param_groups[len(parameters) :]
    for group, own in zip(optimizer.param_groups, parameters, strict=False):
        group["params"] = own
    for own, group in list(zip(parameters, saved, strict=True))[len(optimizer.param_groups) :]:
        plain = {key: one for key, one in group.items() if not isinstance(one, TensorSpec)}
        optimizer.add_param_group(plain | {"params": own})


def _meta_tensors(values: Any) -> Tensors:
    if isinstance(values, TensorSpec):
        kind = dtype_named(values.dtype)
        return {values.path: torch.empty(values.shape, dtype=kind, device="meta")}
    inner = values.values() if isinstance(values, dict) else values
    nested = inner if isinstance(values, dict | list | tuple) else ()
    return {path: one for value in nested for path, one in _meta_tensors(value).items()}


def _is_laid_out_like(parameter: Any, value: Any) -> bool:
    return (value.shape, value.placements) == (parameter.shape, parameter.placements)


def _with_saved_layout(
    saved: torch.Tensor, loaded: torch.Tensor, parameter: torch.Tensor
) -> torch.Tensor:
    """torch casts state to the parameter's type on loading, and the trip loses its layout."""
    if saved.shape == parameter.shape and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=saved.dtype, device=loaded.device).copy_(saved)
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
