"""How fast a state moves to one rank: from live replicas, from snapshots, and as one raw send."""

import ctypes
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import large_workload
import torch
import torch.distributed as dist

from regrow.core.checkpoint import snapshot_protocol as vm
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.protocol.messages import SnapshotAddress
from regrow.infra.agent.checkpoints.snapshot_server import SnapshotServer
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotStore
from regrow.training.checkpoint.memory import snapshot_reader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.checkpoint.memory.manifest import SnapshotManifest, entries_of, lay_out
from regrow.training.checkpoint.memory.stager import Stager
from regrow.training.distributed import transfer
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

RAW = "Raw gloo send, into memory in use"
RANKS, ROUNDS, KEY = 3, 9, "benchmark"


def measure() -> dict[str, float]:
    """Bytes a second, as rank 0 receives them."""
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(r, folder, results)) for r in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if results.empty():
        raise SystemExit("The transfer failed.")
    return results.get()


def _make_snapshot() -> Snapshot:
    model = large_workload.make_model("plain", 1, resuming=False)
    tensors = {
        f"{part}.{name}": one.clone()
        for part in ("model", "optimizer.mean", "optimizer.variance")
        for name, one in model.state_dict().items()
    }
    return Snapshot(SnapshotMetadata(step=1, schedule={}, parts={}, values=SavedValues()), tensors)


def _open_store(rank: int, snapshot: Snapshot) -> SnapshotAddress:
    server = SnapshotServer(
        f"node-{rank}", "127.0.0.1", KEY, SnapshotStore(None, print), lambda _: vm.SnapshotReply()
    )
    label = SnapshotLabel(key=SnapshotSetKey(1, 1), rank=rank, part=0, parts=1, sharded=False)
    asked = vm.Reserve(label=label, size=lay_out(snapshot.tensors)[1], keep=None, optional=False)
    stager = Stager(server.address, KEY, torch.device("cpu"))
    room = stager.reserve(asked, snapshot.tensors).result()
    stager.fill(room, snapshot.tensors, overlap=False)
    manifest = SnapshotManifest(
        metadata=snapshot.described(), entries=entries_of(snapshot, snapshot.tensors)
    )
    stager.commit(room, manifest.model_dump_json, None).result()
    return server.address


def _rank(rank: int, folder: str, results: SimpleQueue) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    snapshot = _make_snapshot()
    size = sum(one.nbytes for one in snapshot.tensors.values())
    flat = torch.ones(size, dtype=torch.uint8)
    stores = [
        SnapshotAddress(**one)
        for one in transfer.from_all(_open_store(rank, snapshot).model_dump())
    ]

    def raw(into: Callable[[], torch.Tensor]) -> object:
        if rank == 0:
            dist.recv(target := into(), 1)
            return target
        return dist.send(flat, 0) if rank == 1 else None

    def from_replicas(senders: list[int]) -> object:
        if rank == 0:
            return transfer._receive(senders)
        return transfer._send(snapshot, senders, 0) if rank in senders else None

    def from_stores(count: int) -> object:
        if rank != 0:
            return None
        with SnapshotClient(KEY) as lines:
            new = Snapshot.allocate(snapshot.described())
            targets = {path: (new.chunk(path), one) for path, one in new.tensors.items()}
            snapshot_reader.pull(
                lines, [lines.list_copies(stores[1 : 1 + count], [])], targets, lambda: None
            )
        return new

    cases: dict[str, Callable[[], object]] = {
        RAW: lambda: raw(lambda: flat),
        "Raw gloo send, into new memory": lambda: raw(lambda: torch.empty_like(flat)),
        "From one live replica": lambda: from_replicas([1]),
        "From two live replicas": lambda: from_replicas([1, 2]),
        "From one node's snapshot": lambda: from_stores(1),
        "From two nodes' snapshots": lambda: from_stores(2),
    }
    times: dict[str, list[float]] = {label: [] for label in cases}
    for label, case in [*cases.items()] * ROUNDS:
        _release_free_memory()
        dist.barrier()
        began = time.monotonic()
        received = case()
        times[label].append(time.monotonic() - began)
        del received
    dist.barrier()
    if rank == 0:
        results.put({label: size / statistics.median(some) for label, some in times.items()})


def _release_free_memory() -> None:
    """Or small tensors would land in pages that the last round has left behind."""
    ctypes.CDLL(None).malloc_trim(0)
