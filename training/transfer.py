"""Snapshots and small JSON values, from rank to rank."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from regrow.core import healing
from regrow.training.encoding import as_bytes
from regrow.training.snapshot import Head, Snapshot

_CHUNK_BYTES = 32 * 2**20


def gather_steps(step: int | None) -> list[int | None]:
    steps = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    steps[dist.get_rank()] = 0 if step is None else step + 1
    dist.all_reduce(steps)
    return [number - 1 if number else None for number in steps.tolist()]


def from_rank_zero(value: Any) -> Any:
    payload = _tensor_of(json.dumps(value))
    size = torch.tensor([len(payload)])
    dist.broadcast(size, 0)
    if dist.get_rank() != 0:
        payload = torch.empty(int(size), dtype=torch.uint8)
    dist.broadcast(payload, 0)
    return json.loads(payload.numpy().tobytes())


def spread(snapshot: Snapshot | None, holders: Iterable[int]) -> Snapshot:
    """Give every rank the holders' snapshot. What the others pass in is ignored."""
    rank = dist.get_rank()
    for sender, receiver in healing.handovers(holders, dist.get_world_size()):
        if rank == receiver:
            snapshot = _receive(sender)
        elif rank == sender:
            assert snapshot
            _send(snapshot, receiver)
    assert snapshot
    return snapshot


def _send(snapshot: Snapshot, receiver: int) -> None:
    head = _tensor_of(snapshot.described().model_dump_json())
    dist.send(torch.tensor([len(head)]), receiver)
    dist.send(head, receiver)
    for chunk in _chunks(snapshot):
        pieces = [as_bytes(tensor) for tensor in chunk]
        dist.send(torch.cat(pieces) if len(pieces) > 1 else pieces[0], receiver)


def _receive(sender: int) -> Snapshot:
    size = torch.tensor([0])
    dist.recv(size, sender)
    head = torch.empty(int(size), dtype=torch.uint8)
    dist.recv(head, sender)
    snapshot = Snapshot.allocate(Head.model_validate_json(head.numpy().tobytes()))
    for chunk in _chunks(snapshot):
        pieces = [as_bytes(tensor) for tensor in chunk]
        if len(pieces) == 1:
            dist.recv(pieces[0], sender)
            continue
        sizes = [len(piece) for piece in pieces]
        packed = torch.empty(sum(sizes), dtype=torch.uint8)
        dist.recv(packed, sender)
        torch._foreach_copy_(pieces, packed.split(sizes))
    return snapshot


def _chunks(snapshot: Snapshot) -> Iterator[list[torch.Tensor]]:
    """Each message costs a round trip, so small tensors travel together."""
    chunk: list[torch.Tensor] = []
    size = 0
    for tensor in snapshot.tensors.values():
        if chunk and size + tensor.nbytes > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        if tensor.nbytes:
            chunk.append(tensor)
            size += tensor.nbytes
    if chunk:
        yield chunk


def _tensor_of(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
