"""Checksums what a dataset holds in memory, without loading a sample, which may have effects."""

import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_PLAIN = (torch.Tensor, np.ndarray, list, tuple, TensorDataset)
_MOST_PARTS, _MOST_ITEMS, _DEEPEST = 128, 32, 5
# A new worker's first step waits for this, so only small arrays are read whole.
_WHOLE_BYTES, _SAMPLED_NUMBERS = 2**20, 2**12


def is_plain(dataset: Any) -> bool:
    """Whether the dataset is only tensors, arrays or lists, with no code of the user's."""
    if type(dataset) is Subset:
        return is_plain(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(is_plain, dataset.datasets))
    return type(dataset) in _PLAIN


def checksum(dataset: Any) -> str | None:
    """Return a checksum of values sampled across the dataset, or None if none can be seen."""
    parts = list(islice(_parts(dataset, _DEEPEST, is_item=False), _MOST_PARTS))
    total, room = 0, _WHOLE_BYTES
    for part in parts:
        content = part if isinstance(part, bytes) else _numbers(part, max(room, _SAMPLED_NUMBERS))
        total, room = zlib.crc32(content, total), room - len(content)
    return f"{total:08x}" if parts else None


def _parts(value: Any, depth: int, *, is_item: bool) -> Iterator[Any]:
    """Yield the data. An attribute that is one number or string is a setting, and is left out."""
    if type(value) is torch.Tensor or type(value) is np.ndarray:
        yield value
    elif isinstance(value, str | bytes):
        yield from [ascii(value[:_SAMPLED_NUMBERS]).encode()] if is_item else []
    elif isinstance(value, int | float):
        yield from [str(value).encode()] if is_item else []
    elif not depth:
        return
    elif type(value) in (list, tuple):
        for item in value[:: len(value) // _MOST_ITEMS + 1]:
            yield from _parts(item, depth - 1, is_item=True)
    elif type(value) is dict:
        for item in list(islice(value.values(), _MOST_ITEMS)):
            yield from _parts(item, depth - 1, is_item=is_item)
    elif hasattr(type(value), "__getitem__") and hasattr(value, "__dict__"):
        yield from _parts(dict(vars(value)), depth, is_item=False)


def _numbers(array: Any, most: int) -> bytes:
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_meta or array.is_nested or array.is_quantized:
            return b""
        array = array.detach()
    elif array.dtype.hasobject:
        return b""
    # Few rows, as the array may be a view of a file that is not in memory.
    array = array[:: len(array) // _MOST_ITEMS + 1] if array.ndim and array.nbytes > most else array
    for axis in range(1, array.ndim):
        if (size := int(np.prod(array.shape))) > most:
            array = array[(*[slice(None)] * axis, slice(None, None, size // most + 1))]
    if isinstance(array, torch.Tensor):
        array = array.cpu().resolve_conj().resolve_neg()
        array = torch.empty(array.numel(), dtype=array.dtype, device="cpu").copy_(array.flatten())
        array = array.view(torch.uint8).numpy()
    return bytes(array.tobytes())
