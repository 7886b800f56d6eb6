"""Passes batches from loader processes to their worker, reading tensors' bytes in place."""

import io
import pickle
from typing import Any

import torch

_LENGTH_BYTES = 8


def send(file: io.BufferedIOBase, value: Any) -> None:
    """Write a value, or nothing at all if it cannot be pickled."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not _is_plain(one):
                return None
            # A copy has no gaps, and keeps a layout such as channels_last.
            tensors.append(one if one.is_contiguous() else one.clone())
            return len(tensors) - 1

    Pickler(body := io.BytesIO()).dump(value)
    shapes = [(tuple(one.shape), one.stride(), one.dtype) for one in tensors]
    header = pickle.dumps((shapes, body.getvalue()))
    file.write(len(header).to_bytes(_LENGTH_BYTES) + header)
    for tensor in tensors:
        file.write(_memory(tensor))
    file.flush()


def receive(file: io.BufferedIOBase, pinned_for: torch.device | None = None) -> Any:
    """Read a value, with its tensors in pinned memory if a device is given."""
    length = int.from_bytes(_fill(file, memoryview(bytearray(_LENGTH_BYTES))))
    shapes, body = pickle.loads(_fill(file, memoryview(bytearray(length))))
    if pinned_for:
        torch.cuda.set_device(pinned_for)  # or this thread would open the first GPU
    tensors = [
        torch.empty_strided(shape, stride, dtype=dtype, device="cpu", pin_memory=bool(pinned_for))
        for shape, stride, dtype in shapes
    ]
    for tensor in tensors:
        _fill(file, _memory(tensor))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Any:
            return tensors[number]

    return Unpickler(io.BytesIO(body)).load()


def survives(value: Any) -> bool:
    """Whether the value can be pickled and unpickled."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # noqa: BLE001 - a class can fail at this in any way
        return False
    return True


def _is_plain(one: Any) -> bool:
    if type(one) is not torch.Tensor or one.layout != torch.strided or not one.is_cpu:
        return False
    odd = one.requires_grad or one.is_quantized or one.is_nested or one.is_conj() or one.is_neg()
    return not odd and one.numel() > 0


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _fill(file: io.BufferedIOBase, memory: memoryview) -> memoryview:
    if file.readinto(memory) < len(memory):
        raise EOFError
    return memory
