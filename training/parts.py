"""The objects that make up a replica: model, optimizer, scaler and the user's `state`."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.boxes import Box
from regrow.core.errors import BadInput
from regrow.training import settings, shards, torch_compat, zero
from regrow.training.encoding import Tensors, decode, describe, dtype_named, encode
from regrow.training.search import Search
from regrow.training.search import plain_name as plain_name
from regrow.training.snapshot import FOUND, Head
from regrow.training.unlisted import Unlisted

# The part that holds what set-up gave, and what the loop has changed outside the listed objects.
_SCRIPT, _SCRIPT_FORMAT = "script", 1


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
    inner = torch_compat.submodules(model).get(torch_compat.COMPILED_MODULE, inner)
    return [model] if inner is None else [model, *wrappers(inner)]


class Parts:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler | None,
        state: Mapping[str, Stateful],
        *,
        in_loop: bool = False,
    ) -> None:
        """`in_loop` if the caller is the script, whose loop may use more than it has listed."""
        self.module = wrappers(model)[-1]
        self.optimizers = [optimizer, *(o for o in state.values() if isinstance(o, Optimizer))]
        self._others: dict[str, Stateful] = {f"state.{name}": one for name, one in state.items()}
        if scaler is not None:
            self._others["scaler"] = scaler
        search = Search(self.module, {"model": self.module, "optimizer": optimizer, **self._others})
        search.pass_over(wrappers(model)[:-1])
        if in_loop:
            search.look_at_the_loop()
        self.unlisted = Unlisted(search)
        self._others |= {f"{FOUND}{path}": one for path, one in search.parts.items()}
        self.optimizers += [
            one
            for path, one in search.parts.items()
            if isinstance(one, Optimizer) and path not in search.inner
        ]
        trained = search.take_trained_modules(self.optimizers)
        self._others |= {f"{FOUND}{path}": one for path, one in trained.items()}
        self._objects: dict[str, Any] = {"optimizer": optimizer, **self._others}
        self._optimizers = {n: o for n, o in self._objects.items() if isinstance(o, Optimizer)}
        self.partitions = {
            name: zero.Partition(one)
            for name, one in self._optimizers.items()
            if zero.is_partitioned(one)
        }
        self.elsewhere: dict[str, shards.Shard] = {}  # of the last capture, on another rank
        # Optimizers and schedulers take one another's state without a word, and fail later.
        self._types = {
            name: type(one).__name__
            for name, one in {"optimizer": optimizer, **self._others}.items()
            if isinstance(one, Optimizer | LRScheduler)
        }
        for name, partition in self.partitions.items():
            self._types[name] += f" of {type(partition.local).__name__}"
        self._names = {id(p): plain_name(name) for name, p in self.module.named_parameters()}
        for owner, one in self._others.items():
            for name, parameter in one.named_parameters() if isinstance(one, nn.Module) else ():
                self._names.setdefault(id(parameter), f"{owner}.{name}")
        for bare in self._parameters():  # one in no module, such as a learned temperature
            if (path := search.paths.get(id(bare), "")) in search.contents.tensors:
                self._names.setdefault(id(bare), f"{FOUND}{path}")
        self._sharded_state: set[str] | None = None
        self._parameter_names()  # refuses one that has none
        self._all_names = search.paths | self._names
        self._by_name: Tensors = {
            self._all_names[id(one)]: one
            for one in search.objects.values()
            if isinstance(one, nn.Parameter)
        }
        self._by_name |= {self._names[id(one)]: one for one in self._parameters()}
        self._settings = settings.given(self._objects)
        self._given: dict[str, Any] = {
            "settings": encode(self._settings, _SCRIPT, None),
            "groups": {name: _digest(self._groups(one)) for name, one in self._optimizers.items()},
        }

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
            parts[name] = encode(self.partitions.get(name, one).state_dict(), name, tensors)
            if not isinstance(one, Optimizer):
                tensors |= {path: tensors[path].clone() for path in list(tensors)[known:]}
        parts[_SCRIPT] = {
            "format": _SCRIPT_FORMAT,
            "given": self._given,
            "groups": {n: self._groups(o) for n, o in self._optimizers.items() if n != "optimizer"},
            **self.unlisted.capture(tensors),
        }
        if self.partitions:
            self._leave_out_what_is_elsewhere(tensors)
        return parts, tensors

    def _leave_out_what_is_elsewhere(self, tensors: Tensors) -> None:
        self.elsewhere = {}
        for path, one in tensors.items():
            if one.is_meta:
                nothing = (0,) * one.dim()
                self.elsewhere[path] = shards.Shard(Box(nothing, nothing), tuple(one.shape))
                tensors[path] = torch.empty(nothing, dtype=one.dtype, device="cpu")

    def mark_as_partitioned(self, tensors: Tensors) -> dict[str, shards.Shard]:
        """Adds a cell for each rank, so that their snapshots differ even before there is state."""
        path, box = "partition", Box((dist.get_rank(),), (1,))
        tensors[path] = torch.zeros(1, device="cpu")
        return self.elsewhere | {path: shards.Shard(box, (dist.get_world_size(),))}

    def check_fit(self, head: Head) -> None:
        """Before any memory is spent on the saved tensors."""
        if (version := head.parts.get(_SCRIPT, {}).get("format", 0)) > _SCRIPT_FORMAT:
            raise BadInput(
                f"The saved state has script format {version}, and this release reads up to "
                f"{_SCRIPT_FORMAT}. Upgrade Regrow."
            )
        _require_same(
            "part", _listed(head.parts), _listed(["model", "optimizer", "types", *self._others])
        )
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
        self._expect(head)
        own, forms = self.capture()[1], _forms(head)
        places = {
            p: own[p] for p, form in forms.items() if p in own and describe(own[p]) == form[1:]
        }
        for name, one in self._optimizers.items():
            states = decode(head.parts[name], forms)["state"] if name in head.parts else {}
            owned = self.partitions[name].owned() if name in self.partitions else None
            for key, values in states.items():
                parameter = self._parameter_for(one, key)
                if owned is not None and id(parameter) not in owned:
                    places |= _on_no_device(values)
                for form in values.values() if shards.is_sharded(parameter) else ():
                    if isinstance(form, _Form) and form.shape == list(parameter.shape):
                        kind = dtype_named(form.dtype)
                        places[form.path] = torch.empty_like(parameter.detach(), dtype=kind)
        return {
            path: places[path] if path in places else torch.empty(shape, dtype=dtype_named(dtype))
            for path, dtype, shape in forms.values()
        }

    def load(self, head: Head, tensors: Tensors, *, new_run: bool = False) -> list[str]:
        """With `new_run` the script's new settings win, and it returns what to tell the user."""
        self._expect(head)
        script, said = head.parts.get(_SCRIPT), []
        saved = {name: decode(p, tensors) for name, p in head.parts.items() if name != _SCRIPT}
        self._load_model(saved["model"])
        if script:  # first, as a schedule's function may read a variable
            said += self.unlisted.load(script, tensors, new_run=new_run)
        if script and new_run:
            before = decode(script["given"]["settings"], {})
            said += settings.apply(before, self._settings, self._objects, saved)
        elif script:
            self._given = script["given"]
        elif new_run:
            said += settings.unapplied(self.optimizers[0], saved["optimizer"]["param_groups"])
        self._load_optimizer(saved["optimizer"])
        for name, one in self._others.items():
            if name not in saved:
                said += [f"`{name.removeprefix(FOUND)}` was not saved, so it starts anew"] * new_run
                continue
            try:
                self._load_into(name, one, saved[name])
            except (RuntimeError, KeyError, ValueError) as error:
                raise Misfit(f"`{name}` does not take its saved state ({error})") from error
        return said

    def _load_into(self, name: str, one: Any, saved: Any) -> None:
        """torch makes new groups, and the script or another optimizer may hold the old ones."""
        if name in self.partitions:
            self.partitions[name].load_state_dict(saved)
            return
        groups = vars(one).get("param_groups") if isinstance(one, Optimizer) else None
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

    def _expect(self, head: Head) -> None:
        """Gives the optimizers the parameter groups that the loop had added or changed."""
        if not (script := head.parts.get(_SCRIPT)):
            return
        self.unlisted.expect(script)
        for name, one in self._optimizers.items():
            if name not in head.parts:
                continue
            [entries] = head.parts[name].values()
            tensors: dict[str, Any] = defaultdict(lambda: _Form("", "", []))
            groups = decode(dict(entries)["param_groups"], tensors)
            names = script["groups"].get(name) or [group["params"] for group in groups]
            own, first = self._groups(one), script["given"]["groups"].get(name)
            from_set_up = _digest(own) == first or own == names[: len(own)]
            known = all(key in self._by_name for keys in names for key in keys)
            if own != names and _digest(names) != first and from_set_up and known:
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

    def require_reshardable(self, tensors: Tensors) -> None:
        """After a recovery, only the script's new objects can say how each tensor is sharded.

        So the first call is for the objects as the script has made them.
        """
        owners = tuple(f"{n}." for n in _listed(self._others) if n not in self._optimizers)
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
                "run.steps: the optimizer has a parameter that is not in `model` and that the loop "
                "does not use. Put it in the model, and build the optimizer last."
            ) from None

    def _optimizer_state(self) -> dict[str, Any]:
        """Keyed by name, as positions would pair the wrong tensors after an edit to the model."""
        names = self._parameter_names()
        state = (self.partitions.get("optimizer") or self.optimizers[0]).state_dict()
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
        torch_compat.copy_format_versions(own, weights)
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
        self._load_into("optimizer", optimizer, saved)
        optimizer = (
            self.partitions["optimizer"].local if "optimizer" in self.partitions else optimizer
        )
        for name, parameter in zip(self._parameter_names(), self._parameters(), strict=True):
            for key, value in saved["state"].get(name, {}).items():
                if isinstance(value, torch.Tensor) and parameter in optimizer.state:
                    loaded = optimizer.state[parameter][key]
                    optimizer.state[parameter][key] = _as_it_was(value, loaded, parameter)


def _listed(names: Iterable[str]) -> list[str]:
    """What was found may come and go with an edit, and older checkpoints have none of it."""
    return [name for name in names if name != _SCRIPT and not name.startswith(FOUND)]


def _digest(groups: list[list[str]]) -> str:
    return hashlib.sha256(repr(list(map(sorted, groups))).encode()).hexdigest()[:16]


def _regroup(
    optimizer: Optimizer, parameters: list[list[Any]], saved: list[dict[str, Any]]
) -> None:
    del optimizer.param_groups[len(parameters) :]
    for group, own in zip(optimizer.param_groups, parameters, strict=False):
        group["params"] = own
    for own, group in list(zip(parameters, saved, strict=True))[len(optimizer.param_groups) :]:
        plain = {key: one for key, one in group.items() if not isinstance(one, _Form)}
        optimizer.add_param_group(plain | {"params": own})


def _on_no_device(values: Any) -> Tensors:
    if isinstance(values, _Form):
        kind = dtype_named(values.dtype)
        return {values.path: torch.empty(values.shape, dtype=kind, device="meta")}
    inner = values.values() if isinstance(values, dict) else values
    nested = inner if isinstance(values, dict | list | tuple) else ()
    return {path: one for value in nested for path, one in _on_no_device(value).items()}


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
