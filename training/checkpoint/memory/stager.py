"""Writes a rank's snapshots to its node's snapshot store. Only the copy holds up a step."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import torch

from regrow.core.checkpoint import snapshot_protocol
from regrow.core.protocol.messages import SnapshotAddress
from regrow.training.checkpoint.memory.client import SnapshotClient, SnapshotConnection
from regrow.training.checkpoint.memory.staging_buffer import StagingBuffer
from regrow.training.util.background_thread import BackgroundThread


class Reservation(NamedTuple):
    """A slot that the snapshot store has reserved, and its buffer in this process."""

    request: snapshot_protocol.Reserve
    id: int
    buffer: StagingBuffer | None  # None if the store has this snapshot already


class Stager:
    """Reserves, fills and commits one snapshot at a time. Requests go in a background thread."""

    def __init__(self, address: SnapshotAddress, key: str, device: torch.device) -> None:
        self._address = address
        self._client = SnapshotClient(key)
        self._connection: SnapshotConnection | None = None
        self._device = device
        self._buffers: dict[int, StagingBuffer] = {}
        self._background = BackgroundThread("regrow-snapshots")
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copied: torch.cuda.Event | None = None
        self._committed: threading.Event | None = None

    def reserve(
        self, request: snapshot_protocol.Reserve, like: Mapping[str, torch.Tensor]
    ) -> Future[Reservation]:
        """Gets a buffer ready for tensors like these, after every commit so far."""

        def work() -> Reservation:
            reply = self._connected().request(request)
            for inode in self._buffers.keys() - set(reply.buffers):
                self._buffers.pop(inode).close()
            if not reply.path:
                return Reservation(request, reply.id, None)
            if reply.inode not in self._buffers:
                self._buffers[reply.inode] = StagingBuffer(reply.path, self._device)
            self._buffers[reply.inode].prepare(like)
            return Reservation(request, reply.id, self._buffers[reply.inode])

        return self._background.run(work)

    def fill(
        self, reservation: Reservation, tensors: Mapping[str, torch.Tensor], *, overlap: bool
    ) -> None:
        """Copies the tensors into the buffer.

        With `overlap`, a GPU does so during the next step.
        """
        assert reservation.buffer
        self._copied = reservation.buffer.fill(tensors, self._side if overlap else None)

    def before_update(self) -> None:
        """Keeps the GPU from changing a weight that the side stream has yet to read."""
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)

    def commit(
        self, reservation: Reservation, describe: Callable[[], str], buddy: SnapshotAddress | None
    ) -> Future[float]:
        """Commits the snapshot. The result is the CPU time that took, here and in the agents."""
        copied, committed = self._copied, threading.Event()
        self._committed = committed

        def work() -> float:
            began = time.thread_time()
            try:
                if copied:
                    copied.synchronize()
                reply = self._connected().request(
                    snapshot_protocol.Commit(id=reservation.id, manifest=describe(), buddy=buddy)
                )
            finally:
                committed.set()
            reply = self._connected().read_reply() if buddy else reply
            return reply.cpu_seconds + time.thread_time() - began

        return self._background.run(work)

    def close(self) -> None:
        """Waits for the last commit. The agent goes on sending that snapshot to the buddy."""
        if self._committed:
            self._committed.wait()
        self._client.close()
        self._background.close()
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _connected(self) -> SnapshotConnection:
        self._connection = self._connection or self._client.connect(self._address)
        return self._connection
