"""The adapter behind `regrow.storage_reader` and `storage_writer`, for a script's own loop."""

import atexit
import functools
import itertools
import threading
import time
from concurrent.futures import Future
from typing import Literal

import torch
import torch.distributed as dist

from regrow.core.checkpoint import snapshot_policy, snapshot_protocol
from regrow.core.checkpoint.layout import is_due_since
from regrow.core.checkpoint.snapshot_policy import SnapshotLabel, SnapshotSetKey
from regrow.core.common.adapters import OWN_LOOP
from regrow.core.common.errors import BadInput
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.training.checkpoint.disk import safe_pickle
from regrow.training.checkpoint.memory.manifest import SnapshotManifest, lay_out
from regrow.training.checkpoint.memory.stager import Stager
from regrow.training.checkpoint.restore_sources import (
    MemorySource,
    RestoreSource,
    snapshot_address_of,
)
from regrow.training.distributed.control_group import FOREVER
from regrow.training.health import watchdog
from regrow.training.runtime.supervised_session import SupervisedSession
from regrow.training.state.encoding import Tensors
from regrow.training.util.agent_link import AgentLink

_POLL_SECONDS = 0.01
_LATE_SECONDS = 30.0


StoredAt = Literal["nowhere", "on its node", "with its buddy"]


class DcpAdapter:
    """Saves and restores DCP state dicts through a session, which lasts as long as the process.

    The ranks coordinate through DCP's own planning, as the script has its own process group.
    """

    def __init__(self, link: AgentLink) -> None:
        joined: Future[msg.Join] = Future()
        link.listen(
            lambda command: joined.set_result(command) if isinstance(command, msg.Join) else None
        )
        self._link = link
        self._session = session = SupervisedSession(joined.result(), link, OWN_LOOP)
        self.plan, self.rank = session.plan, session.rank
        rendezvous = self.plan.rendezvous
        self.world_size = rendezvous.nodes * rendezvous.procs_per_node
        self._c10d = dist.TCPStore(
            rendezvous.store.host, rendezvous.store.port, is_master=False, timeout=FOREVER
        )
        self._stager: Stager | None = None
        self._save_lock = threading.Lock()
        self._calls = itertools.count()
        self._checked_values: set[str] = set()
        self._newest: SnapshotSetKey | None = None  # known to rank 0 alone
        self._replicated: SnapshotSetKey | None = None  # the newest that the buddies have too
        self._start_step = 0
        self._last_step: int | None = None
        self._stored_step = self.plan.checkpoint.latest_step
        self._rolling_back = self.plan.restore.start_from is not None
        atexit.register(self._finish)

    def find_state(self) -> RestoreSource | None:
        """Return the newest complete save, or None in a new job. Every rank calls."""
        self._wait_for_all_ranks()
        start = self._session.find_state(self._c10d)
        if isinstance(start, MemorySource):
            key = start.copies[0].label.key
            self._replicated, self._newest = key, key if self.rank == 0 else None
        self._last_step = start.step if start else None
        if start:
            self._start_step = start.step
            self._session.report_restored(start.step, ParallelLayout(data_size=self.world_size))
        return start

    @property
    def keep(self) -> list[SnapshotSetKey] | None:
        """The snapshots that the next save must not replace."""
        return [key for key in (self._replicated, self._newest) if key] or None

    def begin_save(self, step: int) -> None:
        """Refuse a step that is earlier than the last one saved."""
        last, self._last_step = self._last_step, step
        if last is not None and step < last:
            raise BadInput(
                f"regrow.storage_writer: step is {step}, but step {last} has been saved. It must "
                "rise, also across restarts. Keep it in the state that you load."
            )
        if step == last:
            self._session.notice(
                f"step {step} is saved a second time, and only the first save of a step is kept"
            )

    def _is_due_on_disk(self, step: int) -> bool:
        if self.plan.checkpoint.spec.snapshot_every == "never" or self._rolling_back:
            return True
        passed = is_due_since(self.plan.checkpoint.spec, self._stored_step, step)
        return passed or self._session.writer.is_due(step)

    def store_snapshot(
        self, tensors: Tensors, manifest: SnapshotManifest, keep: list[SnapshotSetKey] | None
    ) -> StoredAt:
        """Copy this rank's shards to its node's snapshot store and its buddy's."""
        plan, key = self.plan, SnapshotSetKey(self.plan.generation, manifest.metadata.step)
        self._warn_of_unloadable(tensors, manifest)
        label = SnapshotLabel(
            key=key, rank=self.rank, part=self.rank, parts=self.world_size, sharded=True
        )
        request = snapshot_protocol.Reserve(
            label=label, size=lay_out(tensors)[1], keep=keep, optional=False
        )
        buddy = snapshot_policy.buddy_of(
            self.rank // plan.rendezvous.procs_per_node, plan.rendezvous.nodes
        )
        device = next((one.device for one in tensors.values() if one.is_cuda), torch.device("cpu"))
        with self._save_lock, watchdog.long_section():
            address = snapshot_address_of(plan, self.rank)
            stager = self._stager = self._stager or Stager(
                address, plan.restore.snapshot_key, device
            )
            try:
                reservation = stager.reserve(request, tensors).result()
            except OSError:
                return "nowhere"
            try:
                if reservation.buffer:
                    stager.fill(reservation, tensors, overlap=False)
                    buddy_address = (
                        None if buddy is None else plan.restore.snapshot_addresses[buddy]
                    )
                    stager.commit(reservation, manifest.model_dump_json, buddy_address).result()
            except OSError:
                return "on its node"
        return "with its buddy"

    def _warn_of_unloadable(self, tensors: Tensors, manifest: SnapshotManifest) -> None:
        """Warn at the first save of a value that could not be loaded, not when it is needed."""
        for path in sorted(set(manifest.blobs) - self._checked_values):
            self._checked_values.add(path)
            try:
                safe_pickle.load_value(tensors[path].numpy().tobytes(), path)
            except safe_pickle.UnsafePickle as refusal:
                self._link.send(ev.Notice(reason=str(refusal).removesuffix(".")))

    def finish_save(self, step: int, outcomes: set[StoredAt]) -> None:
        """On rank 0, once every rank has stored its shards: write a checkpoint if one is due."""
        if "nowhere" in outcomes:
            self._link.send(ev.CheckpointFailed(step=step, error="a node has no memory for it"))
            return
        self._newest = key = SnapshotSetKey(self.plan.generation, step)
        self._replicated = key if outcomes == {"with its buddy"} else self._replicated
        if self._is_due_on_disk(step):
            self._store(key)

    def _store(self, key: SnapshotSetKey) -> None:
        plan = self.plan
        if self._rolling_back:
            first = min(self._start_step + 1, key.step)
            self._session.storage.undo(
                first, "is undone by --from", plan.restore.start_from, self._link.send
            )
        self._rolling_back, self._stored_step = False, key.step
        self._session.save_snapshots(key)

    def _finish(self) -> None:
        """Write the last save to disk.

        It may be the job's result, and memory goes with the nodes.
        """
        if self._newest and self._newest.step > self._stored_step:
            self._store(self._newest)
        self._session.close()
        if self._stager:
            self._stager.close()

    def _wait_for_all_ranks(self) -> None:
        call, since = next(self._calls), time.monotonic()
        keys = [f"regrow/reader/{call}/{rank}" for rank in range(self.world_size)]
        self._c10d.set(keys[self.rank], "")
        while not self._c10d.check(keys) and time.monotonic() < since + _LATE_SECONDS:
            time.sleep(_POLL_SECONDS)
        arrived = [self._c10d.check([key]) for key in keys] if not self._c10d.check(keys) else []
        if arrived and not all(arrived) and arrived.index(True) == self.rank:
            waiting = (
                f"rank {self.rank} waits in regrow.storage_reader for rank {arrived.index(False)}"
            )
            self._link.send(ev.Notice(reason=f"{waiting}. Every rank must call it"))


@functools.cache
def current_adapter() -> DcpAdapter | None:
    """Return this process's adapter, or None outside `regrow run`."""
    if watchdog.status.looping is not None:
        raise BadInput(
            "regrow.storage_writer and storage_reader are for unprotected scripts. With "
            "run.steps or regrow.protect, Regrow saves and restores the state. Remove the call."
        )
    link = AgentLink.inherited()
    return DcpAdapter(link) if link else None
