"""Saves and restores the variables of the functions that are inside a `guard.loop`.

Discovery tracks what lasts through the whole loop. These are saved by value, as many are made anew
in each epoch.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from regrow.core.common.errors import BadInput
from regrow.core.reproducibility import liveness
from regrow.training import torch_compat
from regrow.training.discovery import frames
from regrow.training.discovery.change_codec import generator_state, set_generator_state
from regrow.training.discovery.introspection import GENERATORS, members, names_used
from regrow.training.discovery.search import StateSearch
from regrow.training.discovery.trackers import MODULE_INTERNALS, SCALARS
from regrow.training.protection.large_values import LargeValues
from regrow.training.runtime.run_state import fill
from regrow.training.state import numerics
from regrow.training.state.encoding import decode, encode
from regrow.training.state.flat_values import Values

_MAX_BYTES = 2**18
_MAX_NUMBERS = 2**17
_MAX_ITEMS = 2**12  # of a container that holds more than numbers
_SAMPLES = 1024
_OF_THEIR_OWN = (Optimizer, LRScheduler, Dataset, torch.amp.GradScaler, nn.Parameter)
_Encoder = Callable[[str, Any], Any]


class _TooLarge(Exception):
    pass


class Variables:
    """The script's variables that have changed since its first loop began, and are still needed."""

    def __init__(self, search: StateSearch) -> None:
        self._search = search
        # The line from which a function's assignments count. For any other, all of them do.
        self._first_lines: dict[CodeType, int] = {}
        self._names: dict[tuple[CodeType, int], tuple[list[str], frozenset[str]]] = {}
        self._tensors: dict[str, tuple[int, int, Any]] = {}  # the id, version and entry
        self._large = LargeValues()
        for frame in reversed(list(script_frames())):
            scope = frames.scope_of(frame)
            loop_line = scope and liveness.at_line(scope, frame.f_lineno).loop_line
            self._first_lines[frame.f_code] = loop_line or frame.f_lineno
            if loop_line:  # so the functions inside are called again
                break

    def encode(self, *, with_discovered: bool) -> Values:
        """Return the variables by "function/name"."""
        found: Values = {}
        for frame in script_frames():
            code, scope = frame.f_code, None if with_discovered else frames.scope_of(frame)
            accumulated = liveness.accumulated_at(scope, frame.f_lineno) if scope else ()
            for name, value in frames.read(frame, self._wanted(frame)[0]).items():
                if with_discovered or not self._search.restores(code, name, value):
                    key = f"{code.co_name}/{name}"
                    is_needed = name in accumulated and not self._search.tracks(value)
                    if (entry := self._entry(key, value, is_needed=is_needed)) is not None:
                        found.setdefault(key, entry)
        return found

    def restore(self, saved: Mapping[str, Any], *, is_edited: bool, checks: bool = True) -> None:
        """Assign the saved values. An edited script keeps those that no loop has changed.

        With `checks`, what was too large to save must have been made again as it was.
        """
        for frame in script_frames():
            prefix = f"{frame.f_code.co_name}/"
            own = {k.removeprefix(prefix): one for k, one in saved.items() if k.startswith(prefix)}
            if is_edited:
                own = {name: own[name] for name in own.keys() & self._wanted(frame)[1]}
            bound = frames.read(frame, own)
            for name, entry in own.items():
                _restore(frame, name, bound.get(name), entry, checks=checks and not is_edited)

    def watch_modules(self) -> None:
        """Have discovery save the modules that the script has made since its first loop began."""
        for frame in script_frames():
            for name, value in frames.read(frame, self._wanted(frame)[0]).items():
                if _has_weights(value) and id(value) not in self._search.paths:
                    self._search.watch(frame.f_code, name)

    def _wanted(self, frame: FrameType) -> tuple[list[str], frozenset[str]]:
        """The names to save at the frame's line, and those that a loop around it changes."""
        code = frame.f_code
        if (key := (code, frame.f_lineno)) in self._names:
            return self._names[key]
        names, carried = frozenset[str](), frozenset[str]()
        if scope := frames.scope_of(frame):
            live, carried, _ = liveness.at_line(scope, frame.f_lineno)
            live |= (
                names_used(code, "LOAD_GLOBAL") if frames.is_module(code) else {*code.co_cellvars}
            )
            first = self._first_lines.get(code, 0)
            arguments = (
                () if first else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            )
            names = live & (liveness.changed_from(scope, first) | {*arguments})
        self._names[key] = sorted(names), carried
        return self._names[key]

    def _entry(self, key: str, value: Any, *, is_needed: bool) -> Any:
        """`is_needed` says that the next step goes on from the value, so it may not be left out."""
        if isinstance(value, _OF_THEIR_OWN) or _has_weights(value):
            return None
        if is_needed:
            return _entry(key, value, self._large.encode)
        if not isinstance(value, torch.Tensor):
            return _entry(key, value)
        identity = id(value), torch_compat.version_of(value)
        # Only a large one is cached, as the id of a tensor that each step makes anew comes again.
        if value.nbytes <= _MAX_BYTES or self._tensors.get(key, ())[:2] != identity:
            self._tensors[key] = (*identity, _entry(key, value))
        return self._tensors[key][2]


def _entry(name: str, value: Any, large: _Encoder | None = None) -> Any:
    """A list stands for itself, so that a step sends only what it has appended."""
    if type(value) is list and len(value) <= _MAX_NUMBERS and _are_numbers(value):
        return value.copy()
    if isinstance(value, GENERATORS):
        return {"generator": encode(generator_state(value), name, None)}
    try:
        return {"value": _encoded(name, value)}
    except _TooLarge:
        if large and (node := large(name, value)) is not None:
            return node if type(value) is list else {"value": node}
        return {"checksum": _checksum(value)} if _is_array(value) else None
    except (BadInput, RuntimeError):
        pass
    if callable(value) and not isinstance(value, nn.Module):
        return None
    attributes = _attributes_of(name, value, large)
    return {"attributes": attributes} if attributes else None


def _attributes_of(name: str, value: Any, large: _Encoder | None) -> Values:
    attributes = {}
    for key, one in (members(value) or {}).items() if hasattr(value, "__dict__") else ():
        if key not in MODULE_INTERNALS:
            try:
                attributes[key] = _encoded(name, one)
            except _TooLarge:
                # Any other large attribute is taken for a table that the object only reads.
                if large and type(one) is list and (node := large(f"{name}.{key}", one)):
                    attributes[key] = node
            except (BadInput, RuntimeError):
                continue
    return attributes


def _encoded(name: str, value: Any) -> Any:
    if type(value) not in SCALARS and _size(value) > _MAX_BYTES:
        raise _TooLarge
    return encode(value, name, None)


def _size(value: Any) -> int:
    if _is_array(value):
        return int(value.nbytes)
    if not isinstance(value, list | tuple | set | deque | dict):
        return 1
    if len(value) > _MAX_ITEMS:
        raise _TooLarge
    return sum(map(_size, value.values() if isinstance(value, dict) else value))


def _restore(frame: FrameType, name: str, old: Any, entry: Any, *, checks: bool) -> None:
    [(kind, body)] = entry.items() if isinstance(entry, dict) else [("value", entry)]
    if kind == "value":
        value = decode(body, {})
        # In place, as something else may hold it. A tensor may be a view of the data, though.
        if _is_array(old) or type(old) is not type(value) or not fill(old, value, set()):
            frames.write(frame, name, value)
    elif kind == "generator" and isinstance(old, GENERATORS):
        set_generator_state(old, decode(body, {}))
    elif kind == "attributes" and hasattr(old, "__dict__"):
        vars(old).update({key: decode(one, {}) for key, one in body.items()})
    elif kind == "checksum" and _is_array(old) and checks and _checksum(old) != body:
        raise BadInput(
            f"guard.loop: `{name}` is too large to save with each step, and has come out otherwise "
            "when the script made it again. Keep it in an object with state_dict and "
            "load_state_dict, list that in regrow.protect, and run again with --fresh."
        )


def _checksum(value: Any) -> str:
    flat = value.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1]
    if isinstance(sample, np.ndarray):
        sample = torch.frombuffer(bytearray(sample.tobytes()), dtype=torch.uint8)
    return numerics.checksum([sample])


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _are_numbers(values: list[Any]) -> bool:
    return set(map(type, values)) <= {int, float} and math.isfinite(sum(values))


def _has_weights(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def script_variables() -> dict[str, Any]:
    """Return every variable of the script's functions around the loop, and of their modules."""
    found: dict[str, Any] = {}
    for frame in script_frames():
        names = frames.own_names(frame.f_code) | frame.f_globals.keys()
        for name, value in frames.read(frame, names).items():
            if not name.startswith("__"):
                found.setdefault(f"{frame.f_code.co_name} {name}", value)
    return found


def script_frames() -> Iterator[FrameType]:
    """Yield the loop's frame and the script's frames that have called it, the innermost first."""
    inner = list(frames.loop_frames())
    yield from inner
    frame = inner[-1] if inner else None
    folder = str(Path(frame.f_code.co_filename).parent) if frame else ""
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        if not frames.is_library(file) or (folder != "." and file.startswith(folder)):
            yield frame
