"""The objects that a session saves and restores: capturing their state, and loading it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from regrow.training.app_state.objects import AppState
from regrow.training.checkpoint.restore_sources import ReplicaSource, RestoreSource
from regrow.training.data.base import DataSource
from regrow.training.discovery.search import plain_name
from regrow.training.distributed import transfer
from regrow.training.distributed.mesh import Mesh
from regrow.training.runtime.reporter import SessionReporter
from regrow.training.runtime.run_state import RunState
from regrow.training.state import numerics, shards
from regrow.training.state.encoding import Tensors
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata
from regrow.training.util.memory_pages import with_huge_pages

Collective = Callable[[], AbstractContextManager[None]]


@dataclass
class RegisteredState:
    """The script's model, optimizers and other state, as given to `Session.register_state`."""

    app_state: AppState
    mesh: Mesh
    values: RunState
    data: DataSource | None  # None if the script decides the order of its samples
    run_label: str
    reporter: SessionReporter

    def __post_init__(self) -> None:
        # ZeRO shards the optimizer's state, though every rank has the whole model.
        sharded = self.mesh.layout.sharded or bool(self.app_state.partitions)
        self.layout = replace(self.mesh.layout, sharded=sharded)
        self.finite_weights: frozenset[str] = frozenset()  # the paths of those that must stay so
        if sharded:
            self.app_state.require_reshardable(self.app_state.capture()[1])

    def capture(self, step: int) -> Snapshot:
        """Return this rank's state as of `step`. It shares its large tensors with the model."""
        self.mesh.reshard()
        parts, tensors = self.app_state.capture()
        if not self.layout.sharded:
            return Snapshot(self._metadata(step, parts), tensors)
        self.app_state.require_reshardable(tensors)
        wrappers = list(filter(shards.is_sharded, tensors.values()))
        local, chunks = shards.split(tensors)
        chunks |= self.app_state.mark_as_partitioned(local) if self.app_state.partitions else {}
        return Snapshot(self._metadata(step, parts), local, chunks, wrappers)

    def broadcast_initial(self, step: int, collective: Collective) -> RestoreSource:
        """Return a new job's state. Whatever is replicated comes from the first rank with it."""
        with collective():
            self.app_state.unlisted.sync_initial_weights()
        parts, tensors = self.app_state.capture()
        sharded = {path: one for path, one in tensors.items() if shards.is_sharded(one)}
        replicated = {path: one for path, one in tensors.items() if path not in sharded}
        with collective(), torch.no_grad():
            first = transfer.broadcast_snapshot(
                Snapshot(self._metadata(step, parts), replicated), [0]
            )
            for tensor in sharded.values():
                self.mesh.equalize(tensor)
        return ReplicaSource(Snapshot(first.metadata, first.tensors | sharded))

    def read(
        self, start: RestoreSource, while_waiting: Callable[[], None], *, is_new: bool
    ) -> Tensors:
        """Read the saved tensors, or this rank's shards of them. Every rank calls."""
        self.app_state.require_compatible(start.metadata)
        if whole := start.whole() if is_new or not self.layout.sharded else None:
            return whole.tensors
        tensors = self.app_state.targets_for(start.metadata)
        targets = {
            path: (shards.chunk_of(one, path), with_huge_pages(shards.local(one)))
            for path, one in tensors.items()
            if not one.is_meta
        }
        start.fill(targets, while_waiting)
        return tensors

    def load(self, metadata: SnapshotMetadata, tensors: Tensors, *, new_run: bool) -> list[str]:
        """Load what `read` returned. Returns notices of the settings that the script changed."""
        changes = self.app_state.load(metadata, tensors, new_run=new_run)
        self.values.load(metadata.values.now)
        return changes

    def find_finite_weights(self, collective: Collective) -> None:
        """Note which weights to check for NaN. A script may mask some with Inf, for good."""
        named = {plain_name(name): one for name, one in self.app_state.module.named_parameters()}
        masked = {
            name
            for name, one in named.items()
            if not numerics.are_finite([one]) and not shards.local(one).isnan().any()
        }
        if any(map(shards.is_sharded, named.values())):
            with collective():
                masked = masked.union(*transfer.from_all(sorted(masked)))
        self.finite_weights = frozenset(f"model.{name}" for name in named.keys() - masked)

    def _metadata(self, step: int, parts: dict[str, Any]) -> SnapshotMetadata:
        return SnapshotMetadata(
            step=step,
            run=self.run_label,
            schedule=self.data.layout if self.data is not None else {},
            positions=self.data.positions if self.data is not None else None,
            parts=parts,
            values=self.values.capture(),
            logged=self.reporter.logged_up_to(step),
        )
