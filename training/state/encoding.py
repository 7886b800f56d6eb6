"""Encodes nested state as JSON and a table of tensors, so nothing sent or stored is a pickle."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from regrow.core.common.errors import BadInput

Tensors = dict[str, torch.Tensor]

_MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "dict": dict,
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def encode(value: object, path: str, tensors: Tensors | None) -> Any:
    """Returns `value` as JSON data.

    Tensors go into `tensors` by path, or with None, into the JSON.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, path, tensors)
    if tensors is None and not _keeps_its_type(value):
        return _encode_other(value, path)
    if isinstance(value, Mapping):
        return _encode_mapping(value, path, tensors)
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [encode(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        kinds = [name for name, cls in _COLLECTIONS.items() if isinstance(value, cls)]
        return {kinds[0]: items} if kinds else items
    return _encode_other(value, path)


def _keeps_its_type(value: object) -> bool:
    """A `load_state_dict` can rebuild a subclass. In `run.state` it would come back as its base."""
    if type(value) is defaultdict:
        return value.default_factory in _FACTORIES.values()
    return type(value) in (list, deque, torch.Size, *_MAPPINGS.values(), *_COLLECTIONS.values())


def _encode_mapping(value: Mapping[Any, Any], path: str, tensors: Tensors | None) -> Any:
    items = [
        [encode(key, path, None), encode(item, f"{path}.{key}", tensors)]
        for key, item in value.items()
    ]
    factory = getattr(value, "default_factory", None)
    for name, known in _FACTORIES.items():
        if factory is known:
            return {"defaultdict": [items, name]}
    kind = next((name for name, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
    return {kind: items}


def _encode_tensor(tensor: torch.Tensor, path: str, tensors: Tensors | None) -> Any:
    if tensors is None:
        kind = "cuda" if tensor.is_cuda else "values"
        return {kind: [*describe(tensor), _text(as_bytes(tensor).numpy().tobytes())]}
    while path in tensors:  # the keys 1 and "1" make the same path
        path += "_"
    tensors[path] = tensor.detach()
    return {"tensor": path}


def _encode_other(value: object, path: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), _text(value.tobytes())]}
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value)}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    raise BadInput(
        f"{path} is a {type(value).__name__}, which cannot be saved. State may hold numbers, "
        "text, bytes, paths, tensors and arrays, in plain lists, tuples, sets and dicts. "
        "Convert it."
    )


def decode(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuilds a value from what `encode` returned, and its table of tensors."""
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    [(kind, body)] = node.items()
    if kind == "tensor":
        return tensors[body]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, tensors): decode(item, tensors) for key, item in body})
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(body, tensors))
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[body[1]], decode({"dict": body[0]}, tensors))
    if kind == "deque":
        return deque(decode(body[0], tensors), body[1])
    return _decode_leaf(kind, body)


def _decode_leaf(kind: str, body: Any) -> Any:
    if kind == "cuda":
        return _decode_leaf("values", body).to("cuda" if torch.cuda.is_available() else "cpu")
    if kind in ("values", "array", "scalar"):
        dtype, shape, text = body
        raw = np.frombuffer(base64.b64decode(text), np.uint8).copy()
        if kind == "values":
            return from_bytes(torch.from_numpy(raw), dtype, shape)
        array = raw.view(dtype).reshape(shape)
        return array if kind == "array" else array[()]
    leaves: dict[str, Any] = {
        "float": float,
        "bytes": base64.b64decode,
        "dtype": dtype_named,
        "device": torch.device,
        "path": Path,
    }
    return leaves[kind](body)


def describe(tensor: torch.Tensor) -> tuple[str, list[int]]:
    """Returns a tensor's dtype and shape as JSON data."""
    return str(tensor.dtype), list(tensor.shape)


def dtype_named(name: str) -> torch.dtype:
    """Returns the dtype for a name such as "float32" or "torch.float32"."""
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's bytes as a flat tensor, which is a view if it is contiguous on the CPU."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of one element or none counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def from_bytes(raw: torch.Tensor, dtype: str, shape: list[int]) -> torch.Tensor:
    """Builds a tensor from what `as_bytes` and `describe` returned."""
    tensor = torch.empty(shape, dtype=dtype_named(dtype))
    as_bytes(tensor).copy_(raw)
    return tensor


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
