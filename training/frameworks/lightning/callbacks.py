"""Saves the state of a Lightning script's callbacks and datamodule, and of its checkpoint hooks."""

import contextlib
import copy
import importlib
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from regrow.core.common.errors import BadInput
from regrow.training.discovery.trackers import MODULE_INTERNALS
from regrow.training.frameworks.common.changed_attributes import ChangedAttributes, is_data
from regrow.training.frameworks.common.held_objects import LargeAttributes
from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.position_values import Position
from regrow.training.frameworks.common.records import is_the_scripts
from regrow.training.frameworks.common.script_globals import PREFIX, track_globals
from regrow.training.state.encoding import Tensors, decode, encode

_MAX_ATTRIBUTE_BYTES = 2**20
_MAX_RANK_BYTES = 2**16
# Their attributes are a terminal's state and this machine's clock.
_OF_THE_PROCESS = ("ProgressBar", "Timer", "ThroughputMonitor")


def is_a(value: object, *names: str) -> bool:
    """Whether a value is of one of Lightning's classes, from either of its packages."""
    kinds = type(value).__mro__
    return any(one.__name__ in names and "lightning" in one.__module__ for one in kinds)


def _named(trainer: Any) -> dict[str, Any]:
    """The callbacks and the datamodule, by names that outlast the addition of a callback."""
    named, counts = {}, Counter[str]()
    for callback in trainer.callbacks:
        counts[kind := type(callback).__name__] += 1
        named[kind + (f"#{counts[kind]}" if counts[kind] > 1 else "")] = callback
    return named | ({} if trainer.datamodule is None else {"datamodule": trainer.datamodule})


class HookOwners:
    """The plain attributes of the objects whose hooks Lightning calls, for each rank."""

    def __init__(self, trainer: Any, package: str) -> None:
        """Call it after the `setup` hooks, and before Lightning loads a checkpoint."""
        self._trainer, module = trainer, trainer.lightning_module
        self.named = _named(trainer) | {"module": module}
        self.attributes = ChangedAttributes("attributes", _MAX_ATTRIBUTE_BYTES, self._are_weights)
        self._opened: set[str] = set()
        lightning = importlib.import_module(package)
        self._own = {*vars(lightning.LightningModule()), *MODULE_INTERNALS, "training"}
        for name, one in self.named.items():
            if one is module:
                self.attributes.track(name, one, self._own.__contains__)
            elif not is_a(one, *_OF_THE_PROCESS):
                self.attributes.track(name, one, {"_last_time_checked", "trainer"}.__contains__)
        self._globals = track_globals(self.attributes, [*self.named.values(), *module.modules()])

    def large_globals(self) -> LargeAttributes:
        """The script's global variables that are too large to keep for each rank."""
        device = self._trainer.strategy.root_device
        return LargeAttributes(self._globals, lambda: self.attributes.too_large, device)

    def warnings(self) -> set[str]:
        """Name the attributes that have changed, and are not saved."""
        return self.attributes.warnings(lambda path: path.startswith(PREFIX))

    def modules(self) -> dict[str, nn.Module]:
        """The model, and the modules that callbacks hold."""
        module = self._trainer.lightning_module
        return {"module": module} | {
            f"{name}.{key}": value
            for name, one in _named(self._trainer).items()
            for key, value in vars(one).items()
            if isinstance(value, nn.Module) and value is not module
        }

    def holder(self) -> nn.Module:
        """A module whose attributes are the callbacks, in which the protector finds weights."""
        holder = nn.Module()
        for name, one in self.named.items():
            has_modules = any(isinstance(value, nn.Module) for value in vars(one).values())
            is_plain = is_a(one, "Callback") and not is_a(one, *_OF_THE_PROCESS, "Checkpoint")
            if is_plain and (has_modules or is_the_scripts(type(one))):
                vars(holder)[name] = one
        return holder

    @contextlib.contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Note who opens something that cannot be saved, such as a file, as an epoch starts."""
        before = {name: dict(vars(one)) for name, one in self.named.items()}
        yield
        self._opened |= {
            name
            for name, one in self.named.items()
            for key, value in vars(one).items()
            if value is not before[name].get(key) and not is_data(value)
        }

    def start_epoch_again(self, position: Mapping[str, Any]) -> None:
        """Call `on_train_epoch_start` where it makes what cannot be restored, and nowhere else."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._opened = set(position["opened"])
        with Patches() as patches:
            patches.set(module, "_current_fx_name", "on_train_epoch_start")
            for name, one in self.named.items():
                if one is module and name in self._opened:
                    module.on_train_epoch_start()
                elif name in self._opened or is_a(one, "ProgressBar"):
                    getattr(one, "on_train_epoch_start", lambda *_: None)(trainer, module)

    def save(self) -> Position:
        """Return this rank's entries."""
        return self.attributes.save() | {"opened": sorted(self._opened)}

    def _are_weights(self, path: str, value: Any) -> bool:
        """The protector finds these in the model and the callbacks, and keeps one copy for all."""
        if path.startswith(PREFIX):
            return False
        items = list(value.values()) if isinstance(value, dict) else value
        if not isinstance(items, list | tuple) or not any(map(torch.is_tensor, items[:1])):
            return False
        parameters = list(self._trainer.lightning_module.parameters())
        if len(items) > 16 * len(parameters):
            return False
        shapes = {one.shape for one in parameters}
        alike = [one for one in items if torch.is_tensor(one) and one.shape in shapes]
        trained = sum(one.requires_grad for one in parameters)
        return 2 * len(alike) > trained and any(one.dim() > 1 for one in alike)


class DeclaredState:
    """What the script puts into Lightning's checkpoints: state dicts, and its hooks' entries.

    Small values go into each rank's position. Large ones are this object's own `state_dict`, of
    which the protector keeps one copy for all ranks.
    """

    def __init__(self, trainer: Any, package: str, notice: Callable[[str], None]) -> None:
        self._trainer, self._notice = trainer, notice
        self._version = importlib.import_module(package).__version__
        self._stateful = _named(trainer) | {"precision": trainer.precision_plugin}
        owners = _named(trainer) | {"module": trainer.lightning_module}
        self._hooked = {name: one for name, one in owners.items() if _has_own_hooks(one)}
        self._large: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._large

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._large = state_dict

    def save(self) -> Position:
        """Return this rank's entries, and hold the large values for `state_dict`."""
        position: Position = {}
        self._large = {}
        for kind, owners in (("state", self._stateful), ("hook", self._hooked)):
            for name, owner in list(owners.items()):
                state = owner.state_dict() if kind == "state" else self._hook_entries(owner)
                try:
                    position |= self._split(f"{kind}.{name}", state)
                except BadInput as error:  # Lightning pickles any object, and Regrow does not
                    del owners[name]
                    self._notice(f"{error} Until then, only {name}'s attributes are restored")
                if kind == "hook" and not state:  # the hook has another purpose than saving state
                    del owners[name]
        return position

    def load(self, position: Mapping[str, Any]) -> None:
        """Give the hooks and the owners what `save` has taken from them."""
        for name, owner in self._hooked.items():
            if entries := self._joined(f"hook.{name}", position):
                self._call(owner, "on_load_checkpoint", self._checkpoint() | entries)
        for name, owner in self._stateful.items():
            if state := self._joined(f"state.{name}", position):
                owner.load_state_dict(state)

    def _split(self, key: str, state: Mapping[Any, Any] | None) -> Position:
        small, large = {}, {}
        for name, value in (state or {}).items():
            tensors: Tensors = {}
            node = encode(value, key, tensors)
            if sum(one.nbytes for one in tensors.values()) > _MAX_RANK_BYTES:
                large[name] = value
            else:
                small[name] = [node, {path: encode(t, path, None) for path, t in tensors.items()}]
        self._large |= {key: large} if large else {}
        return {f"declared.{key}": [[encode(k, key, None), *one] for k, one in small.items()]}

    def _joined(self, key: str, position: Mapping[str, Any]) -> dict[Any, Any]:
        small = {
            decode(name, {}): decode(node, {path: decode(t, {}) for path, t in tensors.items()})
            for name, node, tensors in position.get(f"declared.{key}", ())
        }
        # The protector's tensors are its own, and a callback keeps those that it is given.
        large: dict[Any, Any] = copy.deepcopy(self._large.get(key, {}))
        return small | large

    def _hook_entries(self, owner: Any) -> dict[str, Any]:
        checkpoint, before = self._checkpoint(), dict(vars(owner))
        known = set(checkpoint)
        # To the script no checkpoint is saved, so the hook may leave no trace.
        with contextlib.redirect_stdout(io.StringIO()):
            self._call(owner, "on_save_checkpoint", checkpoint)
        vars(owner).update(before)
        return {key: value for key, value in checkpoint.items() if key not in known}

    def _checkpoint(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._version,
            "state_dict": trainer.lightning_module.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},
            "optimizer_states": [Optimizer.state_dict(one) for one in trainer.optimizers],
            "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(trainer.lightning_module.hparams),
        }

    def _call(self, owner: Any, hook: str, checkpoint: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        getattr(owner, hook)(*(() if owner is module else (self._trainer, module)), checkpoint)


def _has_own_hooks(owner: Any) -> bool:
    """Whether the script has written both hooks. One alone cannot carry state across a resume."""
    hooks = ("on_save_checkpoint", "on_load_checkpoint")
    kinds = [one for one in type(owner).__mro__ if is_the_scripts(one)]
    is_called = is_a(owner, "Callback", "LightningModule")
    return is_called and all(any(hook in vars(one) for one in kinds) for hook in hooks)


class CheckpointFiles:
    """Has a repeated step overwrite the checkpoint that it wrote before, and add no `-v1` to it."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer = trainer
        self._callbacks = [one for one in trainer.callbacks if is_a(one, "ModelCheckpoint")]
        self._listed: list[str] | None = None
        self._lost: set[str] = set()
        for callback in self._callbacks:
            patches.wrap(callback, "file_exists", self._exists)

    def save(self) -> Position:
        """Return the entry with the names that were taken when the step ended."""
        if self._listed is None:
            self._listed = sorted(self._list() - self._lost)
        return {"checkpoint_files": self._listed}

    def load(self, position: Mapping[str, Any]) -> None:
        """Count the files that were written since `position` as free names."""
        self._lost = self._list() - set(position["checkpoint_files"])

    def _list(self) -> set[str]:
        callbacks = self._callbacks if self._trainer.is_global_zero else ()
        return {
            f"{one.dirpath}/{path.rpartition('/')[2]}"
            for one in callbacks
            if one._fs.exists(one.dirpath)
            for path in one._fs.ls(one.dirpath, detail=False)
            if path.endswith(one.FILE_EXTENSION)
        }

    def _exists(self, exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        self._listed, is_lost = None, path in self._lost
        self._lost.discard(path)
        # The ranks agree on rank 0's answer, and no file has this name.
        return exists(f"{path}.lost" if is_lost else path, trainer)
