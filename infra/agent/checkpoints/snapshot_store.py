"""A node's snapshots. Each is an anonymous file in memory, which goes when the agent does."""

import itertools
import mmap
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from regrow.core.checkpoint import snapshot_policy
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.checkpoint.snapshot_protocol import Reserve
from regrow.core.common.units import format_bytes
from regrow.infra.agent.workers import oom

_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class MemoryFile:
    """A `memfd`.

    Its memory is freed with the last reference, so a reader may outlast a snapshot.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.file = os.fdopen(os.memfd_create("regrow-snapshot"), "r+b", 0)
        self.inode = os.fstat(self.file.fileno()).st_ino
        self._mapped: mmap.mmap | None = None
        # A lack of memory shows now, and not as a SIGBUS in the worker that writes it.
        os.posix_fallocate(self.file.fileno(), 0, size)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self.file.fileno()}"

    def view(self) -> memoryview:
        """Maps the file into the agent, once, and returns its bytes."""
        if self._mapped is None:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self._mapped = mmap.mmap(self.file.fileno(), self.size, flags)
        return memoryview(self._mapped)


@dataclass(eq=False)
class SnapshotSlot:
    """One snapshot in the store, from its reservation on."""

    id: int
    request: Reserve
    buffer: MemoryFile
    manifest: str | None = None  # once the snapshot is committed
    users: int = 0
    live: bool = False
    in_socket: bool = False  # `sendfile` lends its pages, which a stalled buddy may read much later

    @property
    def label(self) -> SnapshotLabel:
        return self.request.label.model_copy(update={"live": self.live})


class SnapshotStore:
    """Allocates, keeps and reuses the buffers of a node's snapshots. It is thread-safe."""

    def __init__(self, limit_bytes: int | None, warn: Callable[[str], None]) -> None:
        self._limit = limit_bytes
        self._warn = warn
        self._slots: dict[int, SnapshotSlot] = {}
        self._unused: list[
            SnapshotSlot
        ] = []  # whose buffers are written again, which is far quicker
        self._pins: Counter[SnapshotSetKey] = Counter()
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        self._warned: int | None = None  # in which generation
        self.last_pinned: SnapshotSetKey | None = None

    def reserve(self, request: Reserve) -> SnapshotSlot:
        """Returns a slot to write a snapshot to. It has a manifest if that one is here already."""
        label = request.label
        if request.size > _MACHINE_BYTES:  # the kernel would try, and kill to make room
            raise self._full(request, "that is more than the machine has")
        with self._lock:
            for slot in list(self._slots.values()):
                if (slot.request.label.key, slot.request.label.rank) == (label.key, label.rank):
                    if slot.manifest is not None:
                        slot.live |= label.live
                        return slot
                    self._drop(slot)
            keys = [slot.request.label.key for slot in self._slots.values()]
            outdated = snapshot_policy.outdated(keys, label.key, request.keep) - set(+self._pins)
            for slot in [one for one in self._slots.values() if one.request.label.key in outdated]:
                self._drop(slot)
            buffer = self._reuse(request)
            if buffer is None:
                self._require_room(request)
        slot = SnapshotSlot(
            next(self._ids), request, buffer or self._allocate(request), live=label.live
        )
        with self._lock:
            self._slots[slot.id] = slot
        return slot

    def listing(self) -> list[tuple[int, SnapshotLabel]]:
        """Returns the id and label of every committed snapshot."""
        with self._lock:
            return [(one.id, one.label) for one in self._slots.values() if one.manifest is not None]

    def inodes(self) -> list[int]:
        """Returns the inode of every buffer, so that workers can unmap those that are gone."""
        with self._lock:
            return [slot.buffer.inode for slot in (*self._slots.values(), *self._unused)]

    @property
    def is_pinned(self) -> bool:
        with self._lock:
            return self._pins.total() > 0

    @contextmanager
    def using(self, number: int) -> Iterator[SnapshotSlot]:
        """Yields a slot, whose buffer is not reused meanwhile."""
        with self._lock:
            if (slot := self._slots.get(number)) is None:
                raise OSError("a newer snapshot has taken its place")
            slot.users += 1
        try:
            yield slot
        finally:
            with self._lock:
                slot.users -= 1

    @contextmanager
    def pinned(self, key: SnapshotSetKey) -> Iterator[None]:
        """Keeps a set from being overwritten meanwhile."""
        with self._lock:
            self._pins[key] += 1
            self.last_pinned = key
        try:
            yield
        finally:
            with self._lock:
                self._pins -= Counter([key])

    def _drop(self, slot: SnapshotSlot) -> None:
        del self._slots[slot.id]
        if not (slot.users or slot.in_socket):
            self._unused.append(slot)

    def _reuse(self, request: Reserve) -> MemoryFile | None:
        """A rank gets back a buffer that it has had, as its worker has that mapped."""
        rank, generation = request.label.rank, request.label.key.generation
        own = [slot for slot in self._unused if slot.request.label.rank == rank]
        self._unused = [
            slot
            for slot in self._unused
            if slot not in own and slot.request.label.key.generation == generation
        ]
        return next((slot.buffer for slot in own if slot.buffer.size == request.size), None)

    def _require_room(self, request: Reserve) -> None:
        """This memory has no quota of its own, and running out of it would get a worker killed."""
        if not request.optional:
            return
        used = sum(slot.buffer.size for slot in (*self._slots.values(), *self._unused))
        if self._limit is not None and used + request.size > self._limit:
            limit = f"{format_bytes(self._limit)} (checkpoints.snapshot_memory)"
            raise self._full(request, f"{format_bytes(used)} are in use, of {limit}")
        if request.size > (spare := oom.free_bytes()):
            raise self._full(request, f"only {format_bytes(max(spare, 0))} of memory are to spare")

    def _allocate(self, request: Reserve) -> MemoryFile:
        try:
            return MemoryFile(request.size)
        except OSError as error:
            raise self._full(request, str(error.strerror)) from None

    def _full(self, request: Reserve, why: str) -> OSError:
        problem = f"has no room for a snapshot of {format_bytes(request.size)}: {why}"
        if self._warned != request.label.key.generation:
            self._warned = request.label.key.generation
            self._warn(f"{problem}. What it holds is kept, and training goes on")
        return OSError(problem)
