"""The default process group of one generation: forming it, disconnecting it and destroying it."""

import atexit
import json
import math
import os
import socket
import sys
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from regrow.core.protocol.messages import ARRIVED_KEY, Address
from regrow.training.distributed import nccl, transfer
from regrow.training.distributed.control_group import FOREVER
from regrow.training.util import sockets

_STORE_TIMEOUT = timedelta(seconds=20)
_GIVE_UP_SECONDS = 0.5

_releasing: list[threading.Thread] = []


@dataclass(frozen=True)
class RankInfo:
    """A worker's rank, the world size and the worker's device."""

    rank: int
    world_size: int
    device: torch.device

    @property
    def comm_device(self) -> torch.device:
        """The device that a tensor must be on for a collective."""
        return self.device if nccl.is_in_use() else torch.device("cpu")


@dataclass(frozen=True)
class Rendezvous:
    """What the ranks learn of each other through the c10d store, before they have a group."""

    store: dist.Store
    held_steps: list[int | None]
    own_gpus: bool  # each rank has a GPU to itself, as NCCL requires


def start_unsupervised(device: torch.device) -> None:
    """Initialize the default process group under torchrun or plain Python."""
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        distinct = device.type == "cuda" and local <= torch.cuda.device_count()
        dist.init_process_group(nccl.BACKEND if distinct else "gloo")
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one rank needs no outside port
        _start_alone(nccl.BACKEND if device.type == "cuda" else "gloo")


def _start_alone(backend: str) -> None:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


class GenerationGroup:
    """One generation's process group. Any thread may call `disconnect` and `abort`, at any time."""

    def __init__(self, store: Address) -> None:
        self._store = store
        self._earlier_sockets = sockets.open_sockets()
        self._lock = threading.Lock()
        self._closed = False
        self._disconnected_at = math.inf
        self.communicators: nccl.Communicators | None = None  # None over gloo alone
        self.barrier = transfer.StepBarrier()

    @property
    def aborted(self) -> bool:
        return self.communicators is not None and self.communicators.aborted

    def form(self, rank_info: RankInfo, held_step: int | None) -> Rendezvous:
        """Meet the other ranks, and initialize the default process group.

        A peer that dies while the ranks connect leaves no socket to shut down. So they connect in a
        thread, which is abandoned if `disconnect` does not end it.
        """
        formed: Future[Rendezvous] = Future()

        def connect() -> None:
            try:
                formed.set_result(self._connect(rank_info, held_step))
            except Exception as error:  # noqa: BLE001 - raised again below
                formed.set_exception(error)

        hook = sys.excepthook  # torch wraps it once more on every call
        threading.Thread(target=connect, name="regrow-connect", daemon=True).start()
        while not wait([formed], _GIVE_UP_SECONDS / 10).done:
            if time.monotonic() > self._disconnected_at + _GIVE_UP_SECONDS:
                raise dist.DistNetworkError("a peer was lost while the ranks were connecting")
        sys.excepthook = hook
        return formed.result()

    def _connect(self, rank_info: RankInfo, held_step: int | None) -> Rendezvous:
        host, port = self._store.host, self._store.port
        try:  # torch would keep trying a store that has died
            socket.create_connection((host, port), _STORE_TIMEOUT.total_seconds()).close()
        except OSError as error:
            raise dist.DistNetworkError(f"the store at {host}:{port} is gone: {error}") from None
        store = dist.TCPStore(host, port, is_master=False, timeout=_STORE_TIMEOUT)
        store.set_timeout(FOREVER)
        self._require_connected()  # by now the port may be another store's
        rendezvous = _rendezvous(store, rank_info, held_step)
        self.communicators = nccl.Communicators(rank_info.device) if rendezvous.own_gpus else None
        self._require_connected()
        dist.init_process_group(
            nccl.BACKEND if self.communicators else "gloo",
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=FOREVER,
        )
        if self.communicators:
            self._require_connected()
            self.communicators.start()
        return rendezvous

    def _require_connected(self) -> None:
        if self._disconnected_at < math.inf:
            raise dist.DistNetworkError("the generation ended before it had formed")

    def disconnect(self) -> None:
        """Shut down the group's sockets, which frees any thread that is blocked in gloo."""
        with self._lock:
            self._disconnected_at = min(self._disconnected_at, time.monotonic())
            if not self._closed:
                sockets.disconnect_group(self._earlier_sockets, self._store.port)

    def abort(self) -> None:
        """Abort the NCCL communicators, if there are any."""
        with self._lock:
            if self.communicators and not self._closed:
                self.communicators.abort()

    def close(self) -> bool:
        """Destroy the group. False if NCCL stays stuck, so that this process can form no other."""
        self.disconnect()
        self.abort()
        if self.aborted and self.communicators and not self.communicators.wait_for_abort():
            return False
        with self._lock:
            self._closed = True
            if self.communicators:
                self.communicators.close()
        self.barrier.close()
        if not dist.is_initialized():
            # A start that failed has used up the group's name, which newcomers will look for.
            # Only destroying a default group makes torch count from zero again.
            hook = sys.excepthook
            _start_alone("gloo")
            sys.excepthook = hook
        # One that still waits for a half-sent message never ends, so there is at most one.
        in_background = not self.communicators and not _is_releasing()
        last_reference = [dist.group.WORLD] if in_background else []
        dist.destroy_process_group()
        if in_background:
            # gloo's destructor sleeps until its poll times out, and a recovery need not wait.
            _releasing[:] = [threading.Thread(target=last_reference.clear, daemon=True)]
            _releasing[0].start()
        return True


def _is_releasing() -> bool:
    return any(thread.is_alive() for thread in _releasing)


@atexit.register
def _wait_for_release() -> None:
    """A thread that asks for the GIL once the interpreter is ending aborts the process."""
    for thread in _releasing:
        thread.join(_GIVE_UP_SECONDS)


def _rendezvous(store: dist.Store, rank_info: RankInfo, held_step: int | None) -> Rendezvous:
    """Wait until every rank has arrived at the store."""
    store.append("regrow/held", f"{json.dumps([rank_info.rank, held_step])}\n")  # type: ignore[attr-defined]
    if (gpu := nccl.gpu_id(rank_info.device)) and store.add(f"regrow/gpu/{gpu}", 1) == 1:
        store.add("regrow/gpus", 1)
    if store.add(ARRIVED_KEY, 1) == rank_info.world_size:
        store.set("regrow/complete", "")
    store.wait(["regrow/complete"])
    held = dict(map(json.loads, store.get("regrow/held").splitlines()))
    own_gpus = gpu is not None and store.add("regrow/gpus", 0) == rank_info.world_size
    return Rendezvous(store, [held[rank] for rank in range(rank_info.world_size)], own_gpus)
