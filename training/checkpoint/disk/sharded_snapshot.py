"""A set of snapshots, spread over the nodes' memory, from which a checkpoint is written."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from regrow.core.checkpoint import snapshot_policy, snapshot_protocol
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy, SnapshotSetKey
from regrow.core.protocol.messages import GenerationPlan, Save, SnapshotAddress
from regrow.training.checkpoint.disk import frozen_weights, shard_writer
from regrow.training.checkpoint.memory import snapshot_reader
from regrow.training.checkpoint.memory.client import SnapshotClient
from regrow.training.state.snapshot import SnapshotMetadata, Targets
from regrow.training.util.threads import map_in_threads

_POLL_SECONDS = 0.02
# A rank may be busy in the script's own code between its update and the end of the step.
_WAIT_SECONDS = 600.0
# Parts that pass through this process: each thread holds one tensor.
_OWN_THREADS = 2


class NonFiniteState(FloatingPointError):
    """Raised for a state that holds NaN or Inf, which must not become a checkpoint."""

    def __init__(self, path: str) -> None:
        super().__init__(f"`{path}` holds NaN or Inf")
        self.path = path


class IncompleteSnapshot(OSError):
    """Raised when a part of the set is in no snapshot store."""


class ShardedSnapshot:
    """One step's snapshots on all nodes, as the contents of a checkpoint.

    Each node writes its own part if it sees the folder. The rest is fetched and written here.
    """

    def __init__(
        self,
        key: SnapshotSetKey,
        snapshot_key: str,
        addresses: Sequence[SnapshotAddress],
        *,
        is_abandoned: Callable[[], bool] = lambda: True,
    ) -> None:
        self.step = key.step
        self.weights: Collection[str] = ()  # the paths of those that must be finite
        self.delegates = True
        self.with_own_disk: set[str] = set()  # nodes that do not see the folder
        self.addresses = addresses
        self.client = SnapshotClient(snapshot_key)
        self.key = key
        self._is_abandoned = is_abandoned
        self._parts: list[shard_writer.ShardFile] = []

    def pin(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Keeps newer snapshots from overwriting this set until `close`."""

        def pin_at(address: SnapshotAddress) -> None:
            with contextlib.suppress(OSError):  # its buddy may do instead
                self.client.connect(address).request(snapshot_protocol.Pin(key=self.key))

        try:
            map_in_threads(pin_at, self.addresses, while_waiting)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Unpins the set."""
        self.client.close()

    @property
    def metadata(self) -> SnapshotMetadata:
        """The set's metadata, with every rank's tensors described."""
        manifests = [part.manifest for part in self._gathered()]
        tensors = {path: spec for one in manifests for path, spec in one.metadata.tensors.items()}
        return manifests[0].metadata.model_copy(update={"tensors": tensors})

    def fill(self, targets: Targets) -> None:
        """Reads chunks of the set into `targets`."""
        snapshot_reader.pull(
            self.client, [part.copies for part in self._gathered()], targets, lambda: None
        )

    def write(self, draft: Path) -> dict[str, str]:
        """Writes DCP's files to `draft`, and returns the checksum of each but the metadata."""
        parts = shard_writer.split(
            self._gathered(), frozen_weights.paths_in(self.metadata, self.weights)
        )
        draft.mkdir()
        found = map_in_threads(lambda part: self._delegate(part, draft), parts)
        files = map_in_threads(
            lambda pair: pair[1] or self._write_here(pair[0], draft),
            zip(parts, found, strict=True),
            threads=_OWN_THREADS,
        )
        for path in filter(None, (one.non_finite for one in files)):
            raise NonFiniteState(path)
        shard_writer.write_metadata(draft, parts, files)
        return {part.name: one.sha256 for part, one in zip(parts, files, strict=True)}

    def _gathered(self) -> list[shard_writer.ShardFile]:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._parts:
            last_attempt = self._is_abandoned() or time.monotonic() > deadline
            copies = [
                c for c in self.client.list_copies([], self.addresses) if c.label.key == self.key
            ]
            if snapshot_policy.is_complete(copies):
                self._parts = shard_writer.plan_files(self.client, copies)
            elif last_attempt:
                raise IncompleteSnapshot("not every rank's snapshot of it was taken")
            else:
                time.sleep(_POLL_SECONDS)
        return self._parts

    def _write_request(
        self, part: shard_writer.ShardFile, source: SnapshotCopy, draft: Path
    ) -> snapshot_protocol.WritePart:
        weights = [path for path in part.paths if path in self.weights]
        return snapshot_protocol.WritePart(
            source=source, paths=part.paths, folder=str(draft), name=part.name, weights=weights
        )

    def _delegate(
        self, part: shard_writer.ShardFile, draft: Path
    ) -> shard_writer.WrittenFile | None:
        """A rank's own node is preferred, or a buddy might have two parts to write."""
        if not self.delegates:
            return None
        node_ranks = {address.node: at for at, address in enumerate(self.addresses)}
        home = part.copies[0].label.part * len(self.addresses) // len(self._parts)
        source = min(
            part.copies, key=lambda one: (node_ranks[one.address.node] - home) % len(node_ranks)
        )
        try:
            reply = self.client.request(source.address, self._write_request(part, source, draft))
        except snapshot_protocol.RequestRefused:
            raise
        except OSError:
            return None
        if reply.written is None:
            self.with_own_disk.add(source.address.node)
            return None
        return shard_writer.WrittenFile.model_validate(reply.written)

    def _write_here(self, part: shard_writer.ShardFile, draft: Path) -> shard_writer.WrittenFile:
        for source in part.copies[:-1]:
            with contextlib.suppress(ConnectionError):
                return shard_writer.write_part(
                    self.client, self._write_request(part, source, draft)
                )
        return shard_writer.write_part(
            self.client, self._write_request(part, part.copies[-1], draft)
        )


def newest_in_memory(plan: GenerationPlan, save: Save) -> ShardedSnapshot | None:
    """Finds and pins the newest complete set, if it is unsaved. It needs no process group."""
    addresses = save.snapshot_addresses or plan.restore.snapshot_addresses
    with SnapshotClient(plan.restore.snapshot_key) as client:
        chosen = snapshot_policy.newest_set(
            client.list_copies([], addresses), plan.restore.trusted_from
        )
    if not chosen or chosen[0].label.key.step <= save.saved_step:
        return None
    snapshot = ShardedSnapshot(chosen[0].label.key, plan.restore.snapshot_key, addresses)
    snapshot.pin()
    return snapshot
