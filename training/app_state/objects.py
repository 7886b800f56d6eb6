"""The objects whose state is saved: the model, optimizers, scaler and the user's `state`."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.checkpoint.chunking import Chunk
from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.app_state.optimizer_state import (
    OptimizerStates,
    require_sharded_like_parameters,
)
from regrow.training.app_state.validation import (
    StateMismatch,
    require_same_model,
    require_same_names,
    specs_of,
)
from regrow.training.discovery.search import StateSearch
from regrow.training.discovery.unlisted_state import UnlistedState
from regrow.training.state import overrides, shards
from regrow.training.state.encoding import Tensors, decode, describe, dtype_named, encode
from regrow.training.state.snapshot import FOUND, SnapshotMetadata

# The part that holds the setup's values, and what the loop has changed outside the listed objects.
_SCRIPT, _SCRIPT_FORMAT = "script", 1


class Stateful(Protocol):
    """An object with `state_dict` and `load_state_dict`."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def wrappers(model: nn.Module) -> list[nn.Module]:
    """Returns `model`, then each module that DDP and `torch.compile` wrap, down to the user's."""
    inner = model.module if isinstance(model, DistributedDataParallel) else None
    inner = torch_compat.submodules(model).get(torch_compat.COMPILED_MODULE, inner)
    return [model] if inner is None else [model, *wrappers(inner)]


class AppState:
    """Captures and loads the state of the script's objects, each a named *part* of a snapshot."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler | None,
        state: Mapping[str, Stateful],
        *,
        in_loop: bool = False,
        aliases: Iterable[Any] = (),
    ) -> None:
        """With `in_loop` the caller is the script, whose loop may use more than it has listed.

        `aliases` are wrappers of the listed objects, with no state of their own.
        """
        self.module = wrappers(model)[-1]
        self.optimizers = [optimizer, *(o for o in state.values() if isinstance(o, Optimizer))]
        self._others: dict[str, Stateful] = {f"state.{name}": one for name, one in state.items()}
        if scaler is not None:
            self._others["scaler"] = scaler
        search = StateSearch(
            self.module, {"model": self.module, "optimizer": optimizer, **self._others}
        )
        search.add_wrappers(wrappers(model)[:-1])
        search.ignore(aliases)
        if in_loop:
            search.scan_loop()
        self.unlisted = UnlistedState(search)
        self._others |= {f"{FOUND}{path}": one for path, one in search.parts.items()}
        self.optimizers += [
            one
            for path, one in search.parts.items()
            if isinstance(one, Optimizer) and path not in search.inner
        ]
        trained = search.take_trained_modules(self.optimizers)
        self._others |= {f"{FOUND}{path}": one for path, one in trained.items()}
        self._objects: dict[str, Any] = {"optimizer": optimizer, **self._others}
        optimizers = {n: o for n, o in self._objects.items() if isinstance(o, Optimizer)}
        self._optimizers = OptimizerStates(optimizers, self.module, self._others, search)
        self.partitions = self._optimizers.partitions
        self._remote_shards: dict[str, shards.Shard] = {}  # of the last capture
        # Optimizers and schedulers silently accept one another's state, and fail later.
        self._types = {
            name: type(one).__name__
            for name, one in {"optimizer": optimizer, **self._others}.items()
            if isinstance(one, Optimizer | LRScheduler)
        }
        for name, partition in self.partitions.items():
            self._types[name] += f" of {type(partition.local).__name__}"
        self._sharded_state: set[str] | None = None
        self._settings = overrides.setup_values(self._objects)
        self._given: dict[str, Any] = {
            "settings": encode(self._settings, _SCRIPT, None),
            "groups": self._optimizers.group_digests(),
        }

    @property
    def modules(self) -> list[nn.Module]:
        """Every module whose state is saved, the model first."""
        return [self.module, *(one for one in self._others.values() if isinstance(one, nn.Module))]

    def with_weights(self, saved: Container[str]) -> dict[str, Stateful]:
        """Returns the model and each of `state` with weights, now or in `saved`, such as an EMA."""
        found: dict[str, Stateful] = {"model": self.module}
        for name, one in self._others.items():
            if name.startswith("state.") and name not in self._types:
                tensors: Tensors = {}
                encode(one.state_dict(), name, tensors)
                found |= {name: one} if tensors or name in saved else {}
        return found

    def capture(self) -> tuple[dict[str, Any], Tensors]:
        """Returns the encoded parts and their tensors.

        Weights and optimizer state are shared with the live objects. What can change before the
        next update is copied.
        """
        tensors: Tensors = {}
        weights = {
            name: one.clone() if _is_buffer(one) else one
            for name, one in self.module.state_dict(keep_vars=True).items()
        }
        parts = {
            "model": encode(weights, "model", tensors),
            "optimizer": encode(self._optimizers.main_state(), "optimizer", tensors),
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
            "groups": self._optimizers.other_groups(),
            **self.unlisted.capture(tensors),
        }
        if self.partitions:
            self._drop_remote_tensors(tensors)
        return parts, tensors

    def _drop_remote_tensors(self, tensors: Tensors) -> None:
        self._remote_shards = {}
        for path, one in tensors.items():
            if one.is_meta:
                nothing = (0,) * one.dim()
                self._remote_shards[path] = shards.Shard(Chunk(nothing, nothing), tuple(one.shape))
                tensors[path] = torch.empty(nothing, dtype=one.dtype, device="cpu")

    def mark_as_partitioned(self, tensors: Tensors) -> dict[str, shards.Shard]:
        """Returns the shards under ZeRO, and adds a tensor with one element for each rank.

        That makes the ranks' snapshots differ even before the optimizer has state.
        """
        path, chunk = "partition", Chunk((dist.get_rank(),), (1,))
        tensors[path] = torch.zeros(1, device="cpu")
        return self._remote_shards | {path: shards.Shard(chunk, (dist.get_world_size(),))}

    def require_compatible(self, metadata: SnapshotMetadata) -> None:
        """Refuses another script's state, before any memory is spent on its tensors."""
        if (version := metadata.parts.get(_SCRIPT, {}).get("format", 0)) > _SCRIPT_FORMAT:
            raise BadInput(
                f"The saved state has script format {version}, and this release reads up to "
                f"{_SCRIPT_FORMAT}. Upgrade Regrow."
            )
        require_same_names(
            "part", _listed(metadata.parts), _listed(["model", "optimizer", "types", *self._others])
        )
        types = decode(metadata.parts["types"], {})
        for name, kind in self._types.items():
            if types.get(name, kind) != kind:
                raise StateMismatch(f"`{name}` is {types[name]} there and {kind} here")
        require_same_model(metadata, self.module)

    def targets_for(self, metadata: SnapshotMetadata) -> Tensors:
        """Returns a tensor to read each saved one into, sharded as it is here.

        A weight is its own target, and so is filled in place.
        """
        self._expect(metadata)
        own, specs = self.capture()[1], specs_of(metadata)
        targets = {
            p: own[p] for p, spec in specs.items() if p in own and describe(own[p]) == spec[1:]
        }
        targets |= self._optimizers.targets_for(metadata)
        return {
            path: targets[path] if path in targets else torch.empty(shape, dtype=dtype_named(dtype))
            for path, dtype, shape in specs.values()
        }

    def load(
        self, metadata: SnapshotMetadata, tensors: Tensors, *, new_run: bool = False
    ) -> list[str]:
        """Loads a saved state, and returns notices for the user.

        With `new_run`, settings that were edited in the script override the saved ones.
        """
        self._expect(metadata)
        script, notices = metadata.parts.get(_SCRIPT), []
        saved = {name: decode(p, tensors) for name, p in metadata.parts.items() if name != _SCRIPT}
        self._load_model(saved["model"])
        if script:  # first, as a schedule's function may read a variable
            notices += self.unlisted.load(script, tensors, new_run=new_run)
        if script and new_run:
            before = decode(script["given"]["settings"], {})
            notices += overrides.apply(before, self._settings, self._objects, saved)
        elif script:
            self._given = script["given"]
        elif new_run:
            notices += overrides.unapplied(self.optimizers[0], saved["optimizer"]["param_groups"])
        self._optimizers.load_main(saved["optimizer"])
        for name, one in self._others.items():
            if name not in saved:
                notices += [
                    f"`{name.removeprefix(FOUND)}` was not saved, so it starts anew"
                ] * new_run
                continue
            try:
                if name in self._optimizers:
                    self._optimizers.load(name, saved[name])
                else:
                    one.load_state_dict(saved[name])
            except (RuntimeError, KeyError, ValueError) as error:
                raise StateMismatch(f"`{name}` does not take its saved state ({error})") from error
        return notices

    def _expect(self, metadata: SnapshotMetadata) -> None:
        """Prepares the objects for what the loop had added to them when the state was saved."""
        if script := metadata.parts.get(_SCRIPT):
            self.unlisted.expect(script)
            self._optimizers.restore_groups(metadata, script)

    def require_reshardable(self, tensors: Tensors) -> None:
        """Refuses DTensors that could not be resharded after a recovery.

        Only the script's new objects can then say how each is sharded, so the first call must be
        for the objects as the script has made them.
        """
        owners = tuple(f"{n}." for n in _listed(self._others) if n not in self._optimizers)
        found = {p for p, one in tensors.items() if p.startswith(owners) and shards.is_sharded(one)}
        self._sharded_state = found if self._sharded_state is None else self._sharded_state
        if late := found - self._sharded_state:
            raise BadInput(
                f"run.steps: `{min(late)}` is a DTensor that was not there when the loop began, so "
                "Regrow could not reshard it. Make it before run.steps."
            )
        require_sharded_like_parameters(self.optimizers)

    def _load_model(self, saved: dict[str, Any]) -> None:
        own = self.module.state_dict(keep_vars=True)
        weights: Any = OrderedDict(saved)
        torch_compat.copy_format_versions(own, weights)
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise StateMismatch(" ".join(str(error).split())) from error


def _listed(names: Iterable[str]) -> list[str]:
    """Leaves out discovered state, which may come and go with an edit.

    Older checkpoints have none.
    """
    return [name for name in names if name != _SCRIPT and not name.startswith(FOUND)]


def _is_buffer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
