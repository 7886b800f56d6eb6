"""The part of the training state that may differ from rank to rank."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regrow.training.app_state.objects import AppState, wrappers
from regrow.training.protection.listed_objects import ListedObjects
from regrow.training.state import numerics, shards
from regrow.training.state.encoding import Tensors, as_bytes, decode, encode
from regrow.training.state.flat_values import Values, prefixed, under
from regrow.training.state.snapshot import FOUND, Snapshot

# A larger buffer or object must be the same on all ranks, which is checked after the first step.
_MAX_BYTES = 2**16
# Beyond this on all ranks together, only rank 0's buffers are kept, which DDP gives to the rest.
_MAX_BUFFER_BYTES = 2**22
_REPLICATED = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)


class RankState:
    """Encodes and loads a rank's small buffers and listed objects, and what discovery has found."""

    def __init__(self, listed: ListedObjects, app_state: AppState, rank: int, size: int) -> None:
        self._app_state, self._rank, self._size = app_state, rank, size
        self._objects = {n: o for n, o in listed.others.items() if not isinstance(o, _REPLICATED)}
        around = [one for module in listed.modules for one in wrappers(module)]
        self._ddp = [one for one in around if isinstance(one, DistributedDataParallel)]
        self._owners = [
            (owner, name)
            for module in app_state.modules
            for owner in module.modules()
            for name, one in owner.named_buffers(recurse=False)
            if _is_small(one) and name in owner.state_dict(keep_vars=True)
        ]
        is_broadcast = bool(self._ddp) and all(one.broadcast_buffers for one in self._ddp)
        total = size * sum(one.nbytes for one in self._buffers())
        self._own_vectors: set[str] = set()
        self._sends_buffers = rank == 0 or not is_broadcast or total <= _MAX_BUFFER_BYTES

    def encode(self, snapshot: Snapshot) -> Values:
        """Return this rank's values. `snapshot` is of the same moment."""
        values = prefixed("found", self._app_state.unlisted.own_values())
        values["ddp"] = [one.require_forward_param_sync for one in self._ddp]
        if self._sends_buffers and (buffers := self._buffers()):
            joined = torch.cat([one.reshape(-1).view(torch.uint8) for one in buffers]).cpu()
            values["buffers"] = base64.b64encode(joined.numpy().data).decode()
        for name in self._objects:
            tensors = _tensors_of(f"state.{name}", snapshot)
            if sum(one.nbytes for one in tensors.values()) <= _MAX_BYTES:
                inline = {path: encode(one, path, None) for path, one in tensors.items()}
                values[f"objects/{name}"] = [snapshot.metadata.parts[f"state.{name}"], inline]
        for path in self._own_vectors & snapshot.tensors.keys():
            values[f"vectors/{path}"] = encode(snapshot.tensors[path], path, None)
        return values

    def vector_checksums(self, snapshot: Snapshot) -> dict[str, str]:
        """Checksum the small vectors outside the models, such as an EMA's BatchNorm statistics."""
        parts = (FOUND, *(f"state.{name}." for name in self._objects))
        return {
            path: numerics.checksum([one])
            for path, one in snapshot.tensors.items()
            if path.startswith(parts) and path not in snapshot.shards and is_small_vector(one)
        }

    def keep_differing(self, checksums: Sequence[Mapping[str, str]]) -> None:
        """From now on, keep each rank's own copy of the vectors whose checksums differ."""
        paths = checksums[self._rank]
        self._own_vectors |= {p for p in paths if any(one.get(p) != paths[p] for one in checksums)}

    def own_vectors(self, rows: Sequence[Values]) -> Tensors:
        """Return this rank's saved vectors, which take the place of those in the snapshot."""
        saved = under("vectors", own_row(rows, self._rank)) if rows else {}
        self._own_vectors |= saved.keys()
        return {path: decode(node, {}) for path, node in saved.items()}

    def load(self, rows: Sequence[Values]) -> None:
        """Load this rank's values over those of the rank whose snapshot has been loaded."""
        row = own_row(rows, self._rank)
        for ddp, syncs in zip(self._ddp, row["ddp"], strict=False):
            ddp.require_forward_param_sync = syncs or len(rows) != self._size
        if text := row.get("buffers") or rows[0].get("buffers"):
            self._load_buffers(text)
        for name, one in self._objects.items():
            key = f"objects/{name}"
            # What all ranks had alike is loaded already, with a later run's edits applied.
            differs = any(other.get(key) != row.get(key) for other in rows)
            if differs and key in row and self._rank < len(rows):
                part, inline = row[key]
                one.load_state_dict(decode(part, {p: decode(t, {}) for p, t in inline.items()}))

    def replicated(self, snapshot: Snapshot) -> dict[str, list[torch.Tensor]]:
        """Return, by owner, the tensors that are restored from whichever rank survives."""
        found: dict[str, list[torch.Tensor]] = {}
        for number, module in enumerate(self._app_state.modules):
            held = module.state_dict(keep_vars=True).values()
            found[f"{type(module).__name__}#{number}"] = [
                one
                for one in held
                if isinstance(one, nn.Parameter) or (torch.is_tensor(one) and not _is_small(one))
                if not shards.is_sharded(one)
            ]
        for name in self._objects:
            tensors = _tensors_of(f"state.{name}", snapshot).values()
            is_shared = sum(one.nbytes for one in tensors) > _MAX_BYTES
            found[name] = [one for one in tensors if is_shared and not is_small_vector(one)]
        return found

    def _buffers(self) -> list[torch.Tensor]:
        """Looked up each time, as a module may assign a new tensor."""
        found = (getattr(owner, name) for owner, name in self._owners)
        return [one for one in found if one is not None]

    def _load_buffers(self, text: str) -> None:
        raw = torch.from_numpy(np.frombuffer(base64.b64decode(text), np.uint8).copy())
        buffers = self._buffers()
        if len(raw) != sum(one.nbytes for one in buffers):  # the script has been edited
            return
        for one, part in zip(buffers, raw.split([one.nbytes for one in buffers]), strict=True):
            loaded = torch.empty_like(one, device="cpu", memory_format=torch.contiguous_format)
            as_bytes(loaded).copy_(part)
            one.detach().copy_(loaded)


def own_row(rows: Sequence[Values], rank: int) -> Values:
    """Return a rank's saved values. One that a resize has added takes rank 0's."""
    return rows[rank] if rank < len(rows) else rows[0]


def found_by_rank(rows: Sequence[Values]) -> list[Values]:
    """Return each rank's own part of what discovery has found."""
    return [under("found", row) for row in rows]


def is_small_vector(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one that may be kept for each rank, wherever it is."""
    return tensor.dim() <= 1 and _is_small(tensor)


def _is_small(buffer: torch.Tensor) -> bool:
    is_plain = (
        type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    )
    return is_plain and 0 < buffer.nbytes <= _MAX_BYTES


def _tensors_of(part: str, snapshot: Snapshot) -> dict[str, Any]:
    return {p: one for p, one in snapshot.tensors.items() if f"{p}.".startswith(f"{part}.")}
