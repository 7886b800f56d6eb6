"""Searches the model and the loop's variables for state that `run.steps` was not given."""

import argparse
import dis
import functools
import inspect
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility.dataflow import Role
from regrow.core.reproducibility.method_attributes import attribute_use
from regrow.training import torch_compat
from regrow.training.discovery import frames, trackers
from regrow.training.discovery.introspection import (
    DICTS,
    GENERATORS,
    SEQUENCES,
    cells_of,
    data_attributes,
    members,
    names_used,
    trained_names,
)
from regrow.training.discovery.trackers import SCALARS, Tracker
from regrow.training.distributed import zero
from regrow.training.state import shards

_MAX_DEPTH = 6
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")
# More tensors than these in one container are taken for samples, unless they are like the model's.
_MAX_SEARCHED = 16
_MAX_ARRAY_BYTES = 2**16
_OPTIMIZER_INTERNALS = ("state", "param_groups", "defaults", "step", torch_compat.OPTIMIZER_CALLED)


class StateSearch:
    """Walks the script's objects, and makes a tracker for each that may hold training state.

    Each object is visited once, under the first path that leads to it.
    """

    def __init__(self, model: nn.Module, listed: Mapping[str, Any]) -> None:
        self.model = model
        self.trackers: list[Tracker] = []
        self.contents = trackers.Contents()
        self.generators: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}  # optimizers, schedulers and scalers
        self._modules: dict[str, nn.Module] = {}
        self.inner: set[str] = set()  # those of the parts that an optimizer wraps
        self.objects: dict[str, Any] = {}  # what a variable may be set to, by path
        self.paths: dict[int, str] = {}
        self.weights: set[str] = set()  # tensors that every rank must have alike
        self.takes_parts = True
        self._in_the_loop = False  # what is found now is not part of a listed object
        self._visited: dict[int, tuple[Role, Any]] = {}
        self._variables: dict[tuple[CodeType, str], Tracker] = {}
        self._listed = {id(one) for one in listed.values()}
        trained = [one for one in model.parameters() if one.requires_grad]
        self._shapes, self._trained = {one.shape for one in model.parameters()}, len(trained)
        modules = {name: one for name, one in listed.items() if isinstance(one, nn.Module)}
        self._saved = {
            _storage(tensor)
            for one in modules.values()
            for tensor in one.state_dict(keep_vars=True).values()
            if _is_plain(tensor)
        }
        for name, one in (modules | dict(listed)).items():
            self._visit(one, name, Role.INVOLVED)
        self.contents.record_fingerprints()

    def add_wrappers(self, wrappers: Iterable[nn.Module]) -> None:
        """Register DDP and `torch.compile` wrappers under paths of their own.

        A script may use them in one run and not the next, which must not change the model's paths.
        """
        for number, wrapper in enumerate(wrappers):
            self._visit_module(wrapper, f"wrapper{number}", 0)

    def ignore(self, aliases: Iterable[Any]) -> None:
        """Pass over these objects, wherever the search meets them."""
        for number, one in enumerate(aliases):
            self._listed.add(id(one))
            self._is_new(one, f"alias{number}")

    def scan_loop(self) -> None:
        """Search the variables of the script's running loop. A second call adds what is new."""
        self._in_the_loop = True
        for frame in frames.loop_frames():
            self._scan_frame(frame)
        self.contents.record_fingerprints()

    def scan_phase(self, *, follows_training: bool) -> None:
        """Search the variables of one of several loops, each of which begins a phase.

        A module that was made after earlier steps could not be made again, so it is always saved.
        """
        known, self.takes_parts = set(self.contents.groups), False
        self.scan_loop()
        if follows_training:
            self.contents.kept |= (self.contents.groups.keys() - known) & self._modules.keys()

    def watch(self, code: CodeType, name: str) -> None:
        """Save and restore a variable of a running function, whatever it comes to hold."""
        self._watch_variable(code, name, Role.DRIVING)

    def restores(self, code: CodeType, name: str, value: Any) -> bool:
        """Tell whether each rank's own value of a variable is restored by a tracker."""
        if variable := self._variables.get((code, name)):
            return type(value) in SCALARS or variable.role == Role.DRIVING
        if isinstance(value, torch.Tensor):
            return value.dim() > 1 and self.paths.get(id(value)) in self.contents.tensors
        return id(value) in self._listed or (self.tracks(value) and type(value) not in SEQUENCES)

    def tracks(self, value: Any) -> bool:
        """Tell whether changes inside an object or a container are saved."""
        return self._visited.get(id(value), (Role.USED,))[0] > Role.USED

    def take_trained_modules(self, optimizers: Iterable[Optimizer]) -> dict[str, nn.Module]:
        """Return the modules that an optimizer updates, which the caller saves whole."""
        updated = {id(p) for one in optimizers for g in one.param_groups for p in g["params"]}
        trained = {
            path: module
            for path, module in self._modules.items()
            if any(id(one) in updated for one in module.parameters())
        }
        for path in trained:
            self.contents.drop(path)
        return trained

    def are_weights(self, values: Iterable[Any]) -> bool:
        """Tell whether these have the shapes of most of the model's weights, as an EMA has."""
        alike = [v for v in values if isinstance(v, torch.Tensor) and v.shape in self._shapes]
        return 2 * len(alike) > self._trained and any(one.dim() > 1 for one in alike)

    def _scan_frame(self, frame: FrameType) -> None:
        code = frame.f_code
        if flow := frames.flow_of(frame):
            values = frames.read(frame, flow.used)
            roles = flow.roles(*trained_names(values))
            # Other functions can read these, which the analysis cannot see.
            shared = values.keys() - (set(code.co_varnames) - set(code.co_cellvars))
            shared &= names_used(code, "LOAD_GLOBAL") if frames.is_module(code) else shared
            carried = flow.assigned & (flow.read_first | shared | (flow.read_after & values.keys()))
            # A table that the loop only reads is not worth an exchange between the ranks.
            roles |= {
                name: min(roles[name], Role.INVOLVED)
                for name in values.keys() - flow.changed
                if type(values[name]) in (*DICTS, *SEQUENCES, np.ndarray)
            }
            roles |= {name: max(roles[name], Role.INVOLVED) for name in carried & shared}
        elif not frames.has_source(frame):
            values = frames.read(frame, frames.own_names(code) | set(code.co_names))
            roles = dict.fromkeys(values, Role.INVOLVED)
            carried = frozenset(
                one.argval
                for one in dis.get_instructions(code)
                if one.opname in _STORES and one.offset > frame.f_lasti
                if type(values.get(one.argval)) in (bool, int, float)
            )
        else:
            return
        restored = {name for name in values if (code, name) in self._variables}
        for name in sorted(carried):
            # One that is not yet bound may be, between `run.steps` and the loop.
            if roles[name] > Role.USED and (name in values or not self.takes_parts):
                self._watch_variable(code, name, roles[name])
        for name in sorted(values.keys() - restored, key=lambda name: (-roles[name], name)):
            self._visit(values[name], name, roles[name])

    def _watch_variable(self, code: CodeType, name: str, role: Role) -> None:
        if (code, name) not in self._variables:
            self._variables[code, name] = trackers.Variable(code, name, role)
            self.trackers.append(self._variables[code, name])

    def _visit(self, value: Any, path: str, role: Role, depth: int = 0, group: str = "") -> None:
        if type(value) in SCALARS or depth > _MAX_DEPTH:
            return
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value, path, role, group)
        elif isinstance(value, GENERATORS):
            if _is_own_generator(value) and self._is_new(value, path):
                self.generators[path] = value
        elif isinstance(value, nn.Module):
            if role > Role.USED or next(_tensors_of(value), None) is not None:
                self._visit_module(value, path, depth)
        else:
            self._visit_other(value, path, role, depth)

    def _visit_other(self, value: Any, path: str, role: Role, depth: int) -> None:
        if isinstance(value, np.ndarray):
            small = value.nbytes <= _MAX_ARRAY_BYTES and value.dtype.kind in "biuf"
            if role > Role.USED and small and value.flags.writeable and self._is_new(value, path):
                self.trackers.append(trackers.Items(path, role, value))
            return
        if isinstance(value, Optimizer | LRScheduler | torch.amp.GradScaler) and (
            self.takes_parts or id(value) in self.paths or isinstance(value, Optimizer)
        ):
            self._visit_part(value, path, depth)
        elif id(value) in self._listed:
            self._is_new(value, path)
        elif (inside := members(value)) is not None:
            self._visit_inside(value, inside, path, role, depth)
        elif role > Role.USED:
            self._visit_library_object(value, path, role, depth)

    def _visit_library_object(self, value: Any, path: str, role: Role, depth: int) -> None:
        data = data_attributes(value, drives=role == Role.DRIVING)
        if data is None or not self._is_new(value, path):
            return
        self.trackers.append(trackers.LibraryData(path, role, vars(value), data))
        self.trackers[-1].by_rank = self._in_the_loop
        for key, one in data.items():
            self._visit(one, f"{path}.{key}", role, depth + 1)

    def _visit_inside(
        self, value: Any, inside: dict[Any, Any], path: str, role: Role, depth: int
    ) -> None:
        weights = self.are_weights(inside.values())
        if weights or _is_stateful(value):
            role = max(role, Role.INVOLVED)
        before = self._visited.get(id(value))
        if before and (before[0] > Role.USED or role == Role.USED):
            return
        self._visited[id(value)] = role, value
        is_container = type(value) in (*DICTS, *SEQUENCES)
        if not is_container:
            self._is_new(value, path)
        if role > Role.USED:
            for tracker in _trackers_of(value, inside, path, role):
                tracker.by_rank = self._in_the_loop and not _is_settings(value)
                self.trackers.append(tracker)
        if role == Role.DRIVING and not is_container:
            self._visit_carried(value, path, depth)
        # An object's attributes are many, and the analysis cannot tell which of them drive.
        role = role if is_container else min(role, Role.INVOLVED)
        is_data = is_container and not weights and len(inside) > _MAX_SEARCHED
        for key, one in inside.items():
            if is_data and isinstance(one, (torch.Tensor, np.ndarray, *DICTS, *SEQUENCES)):
                continue
            self._visit(one, f"{path}.{key}", role, depth + 1, path if weights else "")

    def _visit_tensor(self, tensor: torch.Tensor, path: str, role: Role, group: str) -> None:
        if role == Role.USED and not (_is_plain(tensor) and tensor.shape in self._shapes):
            return
        if not self._is_new(tensor, path) or not _is_plain(tensor):
            return
        if _storage(tensor) in self._saved:
            return
        self.contents.add(path, tensor, group or path)
        if group or role == Role.DRIVING or isinstance(tensor, nn.Parameter):
            self.weights.add(path)
        if isinstance(tensor, nn.Parameter) and not group:
            self.trackers.append(trackers.Trainable(path, {"": tensor}))

    def _visit_module(self, root: nn.Module, path: str, depth: int) -> None:
        if id(root) in self.paths:
            return
        parameters = {
            plain_name(name): one
            for name, one in root.named_parameters()
            if id(one) not in self.paths
        }
        if id(root) not in self._listed and len(parameters) == len(list(root.parameters())):
            self._modules[path] = root
        self.trackers.append(trackers.Trainable(path, parameters))
        for name, parameter in parameters.items():
            self._visit_tensor(parameter, f"{path}.{name}", Role.INVOLVED, path)
        found: list[Tracker] = []
        owners: list[tuple[nn.Module, str]] = []
        for name, module in root.named_modules():
            own = plain_name(f"{path}.{name}.").rstrip(".")
            if _is_wrapper(module):
                self._is_new(module, f"{own}.wrapper")
                self.trackers.append(
                    trackers.Entries(
                        f"{own}.wrapper", Role.INVOLVED, vars(module), only=["training"]
                    )
                )
            elif self._is_new(module, own):
                found.append(trackers.Attributes(own, module))
                self._visit_buffers(module, own, path)
                found[-1].by_rank = bool(_carried_by(module)[0])
                owners.append((module, own))
        self.trackers += found
        for module, own in owners:
            self._visit_carried(module, own, depth)
        for tracker in found:
            for key, one in tracker.first.items():
                self._visit(one, tracker.name(key), Role.INVOLVED, depth + 1)

    def _visit_carried(self, owner: Any, path: str, depth: int) -> None:
        """A running mean, a pool of samples or a hidden state, as opposed to a cache."""
        own, (carried, recurrent) = getattr(owner, "__dict__", {}), _carried_by(owner)
        names = [
            name
            for name in sorted(carried & own.keys())
            if type(one := own[name]) in (float, list, deque)
            or (type(one) is torch.Tensor and one.dim() < 2)
            or (name in recurrent and type(one) in (torch.Tensor, tuple, type(None)))
        ]
        if names:
            self.trackers.append(trackers.Carried(path, Role.DRIVING, own, only=names))
        for name in names:
            if type(own[name]) in (list, deque) or name in recurrent:
                self._visit(own[name], f"{path}.{name}", Role.DRIVING, depth + 1)

    def _visit_buffers(self, module: nn.Module, path: str, group: str) -> None:
        for key, buffer in torch_compat.own_buffers(module).items():
            if buffer is not None and key not in torch_compat.non_persistent_buffers(module):
                self._visit_tensor(buffer, f"{path}.{key}", Role.INVOLVED, group)
                self.weights.discard(f"{path}.{key}")  # statistics may be a rank's own

    def _visit_part(self, part: Any, path: str, depth: int) -> None:
        if not self._is_new(part, path):
            return
        if id(part) not in self._listed:
            if not self.takes_parts:
                raise BadInput(
                    f"`{path}` is an optimizer that run.steps did not see, so it could not be "
                    "restored. Make it before run.steps, and pass it in `state`."
                )
            self.parts[path] = part
        if isinstance(part, LRScheduler):  # its `state_dict` has all but what its functions use
            for number, inner in enumerate(torch_compat.inner_schedulers(part)):
                self._listed.add(id(inner))
                self._visit(inner, f"{path}.part{number}", Role.INVOLVED, depth + 1)
            for number, function in enumerate(getattr(part, "lr_lambdas", ())):
                if isinstance(function, FunctionType):
                    self._visit(function, f"{path}.{number}", Role.INVOLVED, depth + 1)
            self._visit(getattr(part, "optimizer", None), f"{path}.optimizer", Role.INVOLVED)
        if isinstance(part, Optimizer):
            self._visit_optimizer(part, path, depth)

    def _visit_optimizer(self, optimizer: Optimizer, path: str, depth: int) -> None:
        for one in (optimizer.param_groups, *optimizer.param_groups, optimizer.state):
            self._visited[id(one)] = Role.DRIVING, one  # they are in its `state_dict`
        if zero.is_partitioned(optimizer):
            return
        own = [
            key for key in vars(optimizer) if key.startswith(torch_compat.OPTIMIZER_HOOKS_PREFIX)
        ]
        tracker = trackers.Entries(
            path, Role.INVOLVED, vars(optimizer), without=[*own, *_OPTIMIZER_INTERNALS]
        )
        self.trackers.append(tracker)
        for key, one in tracker.first.items():
            if isinstance(one, Optimizer) and id(one) not in self.paths:
                self.inner.add(tracker.name(key))
            self._visit(one, tracker.name(key), Role.INVOLVED, depth + 1)

    def _is_new(self, value: Any, path: str) -> bool:
        if id(value) in self.paths:
            return False
        self.paths[id(value)], self.objects[path] = path, value
        self._visited.setdefault(id(value), (Role.USED, value))  # so that its id stays its own
        return True


def plain_name(name: str) -> str:
    """Return a name as `state_dict` has it, with or without activation checkpointing."""
    return name.replace(f"{torch_compat.CHECKPOINTED_MODULE}.", "")


def _is_settings(value: Any) -> bool:
    """Nearly every loop names such an object, and few change it. It is not worth an exchange."""
    kind = type(value)
    is_shared = issubclass(kind, type | ModuleType | argparse.Namespace)
    return is_shared or kind.__name__.endswith(("Config", "Options", "Args", "Arguments"))


def _trackers_of(value: Any, inside: dict[Any, Any], path: str, role: Role) -> list[Tracker]:
    if isinstance(value, tuple | MethodType | functools.partial):
        return []
    if isinstance(value, FunctionType):
        code, found = value.__code__, list[Tracker]()
        if names := names_used(code, "STORE_GLOBAL"):
            found.append(trackers.Entries(path, role, value.__globals__, only=names, always=names))
        if names := names_used(code, "STORE_DEREF") & set(code.co_freevars):
            cells = {name: cell for name, cell in cells_of(value).items() if name in names}
            found.append(trackers.Cells(path, role, cells, names))
        return [] if frames.is_library(code.co_filename) else found
    if type(value) in DICTS and len(inside) == len(value):
        return [trackers.Entries(path, role, value)]
    if type(value) in (*DICTS, *SEQUENCES):
        return [trackers.Items(path, role, value)]
    is_plain = type(getattr(value, "__dict__", None)) is dict and not isinstance(value, ModuleType)
    entries = vars(value) if is_plain else trackers.Fields(value, inside)
    return [trackers.Entries(path, Role.INVOLVED, entries)]


def _carried_by(owner: Any) -> tuple[frozenset[str], frozenset[str]]:
    kind: Any = type(owner)
    return _carried_in(kind)


@functools.lru_cache(maxsize=1024)
def _carried_in(kind: Any) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that the script's methods change after `__init__`, and that reach a result.

    Then those of them that are surely no cache.
    """
    bases = [one for one in kind.__mro__ if not one.__module__.startswith("torch.nn.")]
    returned, changed, recurrent = set[str](), set[str](), set[str]()
    for name, method in (pair for base in bases for pair in vars(base).items()):
        if name == "__init__" or not isinstance(method, FunctionType):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        trains = {"steps", "micro_batches"} & set(code.co_names)  # what it returns is a log
        if code.co_argcount and not trains and (flow := frames.flow_in(code)):
            use = attribute_use(flow, owner=code.co_varnames[0])
            returned |= use.returned
            changed |= use.changed
            recurrent |= use.recurrent
    return frozenset(returned & changed), frozenset(returned & recurrent)


def _is_stateful(value: Any) -> bool:
    return hasattr(type(value), "load_state_dict")


def _is_own_generator(value: Any) -> bool:
    """The global ones are seeded in every step."""
    shared = (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"])
    return not isinstance(value, random.SystemRandom) and all(value is not one for one in shared)


def _is_wrapper(module: nn.Module) -> bool:
    names = {torch_compat.COMPILED_MODULE, torch_compat.CHECKPOINTED_MODULE}
    return isinstance(module, DistributedDataParallel) or bool(
        names & torch_compat.submodules(module).keys()
    )


def _tensors_of(module: nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    held = shards.local(value)
    if type(held) not in (torch.Tensor, nn.Parameter) or held.layout != torch.strided:
        return False
    unusual = held.is_meta or held.is_quantized or held.is_inference() or held.is_nested
    return not unusual and value.grad_fn is None and value.numel() > 0


def _storage(tensor: torch.Tensor) -> int:
    return shards.local(tensor).untyped_storage().data_ptr() or id(tensor)
