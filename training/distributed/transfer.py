"""Sends snapshots and small JSON values from rank to rank.

A rank whose stack is in this file counts as waiting for its peers, and not as hung.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist

from regrow.core.checkpoint import chunking, peer_transfer
from regrow.training import torch_compat
from regrow.training.distributed import control_group
from regrow.training.state.encoding import as_bytes
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata
from regrow.training.util import memory_pages

_SMALL_BYTES = 64 * 2**10
_STORE_VALUE_BYTES = 4 * 2**20
_FAN_OUT = 8
_VALUES_TAG = 0x52620000  # far from a script's, and below Regrow's others
_STEP_END_TAG = 0x52650000
_GATHER_TAG = 0x52650100
_GATHER_BYTES, _LENGTH_BYTES = 2**16, 8
_POLL_SECONDS = 0.05
_REPLICATED = ("model.", "optimizer.")


class StoreExchange:
    """Exchanges text through the generation's c10d store, which needs no process group.

    Every rank makes the same calls.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self.rank = rank
        self._store = store
        self._world_size = world_size
        self._keys = (f"regrow/exchange/{number}" for number in itertools.count())

    def from_rank(self, source: int, text: str | None) -> bytes:
        """Return the text of rank `source`."""
        key = next(self._keys)
        if self.rank == source:
            assert text is not None
            self._set(key, text.encode())
        return self._get(key)

    def from_all(self, line: str) -> list[bytes]:
        """Return each rank's line, in the order of the ranks."""
        key = next(self._keys)
        self._set(f"{key}/{self.rank}", line.encode())
        ranks = range(self._world_size) if self.rank == 0 else ()
        joined = b"\n".join(self._get(f"{key}/{rank}") for rank in ranks)
        return self.from_rank(0, joined.decode()).splitlines()

    def _set(self, key: str, data: bytes) -> None:
        """The store takes no value above 8 MB."""
        starts = range(0, len(data), _STORE_VALUE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}:{number}", data[start : start + _STORE_VALUE_BYTES])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))

    def _get(self, key: str) -> bytes:
        pieces = range(int(self._store.get(key)))
        return b"".join([self._store.get(f"{key}:{number}") for number in pieces])


def from_rank_zero(value: Any) -> Any:
    """Return rank 0's JSON value, on every rank."""
    return from_all(None if control_group.rank() else value)[0]


def from_all(value: Any) -> list[Any]:
    """Return each rank's JSON value, in the order of the ranks.

    Not an all-gather, which would mix with the collectives of a script's thread, as in async_save.
    """
    rank, payload = control_group.rank(), _tensor_of(json.dumps(value))
    own = torch.zeros(control_group.size(), dtype=torch.int64, device="cpu")
    own[rank] = len(payload)
    sizes = tree_sum(own, _VALUES_TAG).tolist()
    row = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
    row.narrow(0, sum(sizes[:rank]), len(payload)).copy_(payload)
    texts = tree_sum(row, _VALUES_TAG).numpy().tobytes()
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [json.loads(texts[start:end]) for start, end in bounds]


def tree_sum(row: torch.Tensor, tag: int, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Sum a small tensor up a wide tree and down again. gloo's ring takes longer at this size.

    Tagged messages cannot get out of order with collectives, so any thread may send them.
    """
    rank, size = (group.rank(), group.size()) if group else _rank_and_size()
    children = range(size)[rank * _FAN_OUT + 1 :][:_FAN_OUT]
    parts = {child: torch.empty_like(row) for child in children}
    wait_for([control_group.irecv(part, child, tag, group) for child, part in parts.items()])
    total = sum(parts.values(), row)
    if rank:
        parent, part, total = (rank - 1) // _FAN_OUT, total, torch.empty_like(row)
        answer = control_group.irecv(total, parent, tag, group)
        wait_for([answer, control_group.isend(part, parent, tag, group)])
    wait_for([control_group.isend(total, child, tag, group) for child in children])
    return total


class StepBarrier:
    """The barrier at the end of each step, at which the ranks exchange a small value each.

    gloo sends nothing until the receiver asks. So a small group asks as the step begins, and each
    rank sends to every other. A rank that is lost once it has arrived then holds up nobody, and the
    step need not be repeated. A large group uses the tree, which takes fewer messages.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}  # by peer
        self._receives: list[dist.Work | None] = []
        self._sends: list[dist.Work | None] = []

    def expect(self) -> None:
        """Ask for the other ranks' next values, unless that is done."""
        rank, size = _rank_and_size()
        if self._receives or size > _FAN_OUT:
            return
        self._buffers = self._buffers or {
            peer: _empty(_GATHER_BYTES) for peer in range(size) if peer != rank
        }
        self._receives = [
            control_group.irecv(buffer, peer, _GATHER_TAG) for peer, buffer in self._buffers.items()
        ]

    def gather(self, value: Any) -> list[Any]:
        """Return the values in the order of the ranks, once every rank has called."""
        rank, size = _rank_and_size()
        if size > _FAN_OUT:
            return from_all(value)
        self.expect()
        text = json.dumps(value).encode()
        own = torch.frombuffer(
            bytearray(len(text).to_bytes(_LENGTH_BYTES) + text), dtype=torch.uint8
        )
        pieces = [own[:_GATHER_BYTES], own[_GATHER_BYTES:]] if len(own) > _GATHER_BYTES else [own]
        # gloo never fails a send to a connection that has just closed. So a send is waited for only
        # in the next step, once its receiver has answered.
        earlier = self._sends
        self._sends = [
            control_group.isend(piece, peer, _GATHER_TAG + number)
            for peer in self._buffers
            for number, piece in enumerate(pieces)
        ]
        receives, self._receives = self._receives, []
        wait_for(receives + earlier)
        return [json.loads(text if peer == rank else self._read(peer)) for peer in range(size)]

    def sum(self, *numbers: int) -> list[int]:
        """Return each number's sum over the ranks, once every rank has called."""
        if _rank_and_size()[1] > _FAN_OUT:
            own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            return tree_sum(own, _STEP_END_TAG).tolist()
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def close(self) -> None:
        """Drop the pending messages, which would keep a destroyed group's connections open."""
        self._buffers, self._receives, self._sends = {}, [], []

    def flush(self) -> None:
        """Wait until this rank's last value is on its way, so that the process may exit."""
        sends, self._sends = self._sends, []
        wait_for(sends)

    def _read(self, peer: int) -> bytes:
        received = self._buffers[peer].numpy()
        end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES].tobytes())
        text = received[_LENGTH_BYTES:end].tobytes()
        if end <= _GATHER_BYTES:
            return text
        rest = _empty(end - _GATHER_BYTES)
        wait_for([control_group.irecv(rest, peer, _GATHER_TAG + 1)])
        return text + rest.numpy().tobytes()


def _empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def broadcast_snapshot(snapshot: Snapshot | None, holders: Iterable[int]) -> Snapshot:
    """Give every rank the holders' snapshot. What the others pass in is ignored."""
    rank, size = _rank_and_size()
    for senders, receiver in peer_transfer.plan_transfers(holders, size):
        if rank == receiver:
            snapshot = _receive(senders)
        elif rank in senders:
            assert snapshot
            _send(snapshot.on_host(copy=False), senders, receiver)
    assert snapshot
    return snapshot


def _send(snapshot: Snapshot, senders: list[int], receiver: int) -> None:
    position = senders.index(control_group.rank())
    if position == 0:
        metadata = _tensor_of(snapshot.described().model_dump_json())
        wait_for([control_group.isend(torch.tensor([len(metadata)]), receiver)])
        wait_for([control_group.isend(metadata, receiver)])
    small, large = _pieces(snapshot, len(senders))
    own = [torch.cat(small), *large[0]] if position == 0 else large[position]
    wait_for([control_group.isend(piece, receiver) for piece in own])


def _receive(senders: list[int]) -> Snapshot:
    size = torch.tensor([0])
    wait_for([control_group.irecv(size, senders[0])])
    metadata = torch.empty(int(size), dtype=torch.uint8)
    wait_for([control_group.irecv(metadata, senders[0])])
    snapshot = Snapshot.allocate(SnapshotMetadata.model_validate_json(metadata.numpy().tobytes()))
    small, large = _pieces(snapshot, len(senders))
    packed = torch.cat(small)
    large[0].insert(0, packed)
    works = [
        control_group.irecv(one, by) for by, own in zip(senders, large, strict=True) for one in own
    ]
    for piece in large[0][1:] if len(senders) == 1 else ():  # gloo has one thread to a sender
        memory_pages.prefault(piece)
    wait_for(works)
    torch_compat.copy_all(small, packed.split([len(piece) for piece in small]))
    return snapshot


def _pieces(
    snapshot: Snapshot, senders: int
) -> tuple[list[torch.Tensor], list[list[torch.Tensor]]]:
    """Return the small tensors, which share one message, and each sender's large ones.

    The shared message is never empty, and large tensors go without a copy. The model's and the
    optimizer's are divided among the senders. Anything else may differ from rank to rank, and so
    comes from the first.
    """
    pieces = {path: as_bytes(tensor) for path, tensor in snapshot.tensors.items()}
    small = [piece for piece in pieces.values() if len(piece) < _SMALL_BYTES]
    sizes = {path: len(piece) for path, piece in pieces.items() if len(piece) >= _SMALL_BYTES}
    replicated = {path: size for path, size in sizes.items() if path.startswith(_REPLICATED)}
    useful_senders = min(
        max(sum(replicated.values()) // peer_transfer.MIN_BYTES_PER_SENDER, 1), senders
    )
    assigned = chunking.balance(replicated, useful_senders) + [
        [] for _ in range(senders - useful_senders)
    ]
    assigned[0] += [path for path in sizes if path not in replicated]
    return [torch.zeros(1, dtype=torch.uint8), *small], [
        [pieces[p] for p in own] for own in assigned
    ]


def wait_for(works: Iterable[dist.Work | None]) -> None:
    """Wait for gloo's messages."""
    for work in works:
        assert work
        work.wait()


def wait_for_thread(messages: Future[Any], while_waiting: Callable[[], None]) -> None:
    """Wait for messages that another thread sends. `while_waiting` may raise, to give up."""
    while not wait([messages], _POLL_SECONDS).done:
        while_waiting()
    messages.result()


def _rank_and_size() -> tuple[int, int]:
    return control_group.rank(), control_group.size()


def _tensor_of(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
