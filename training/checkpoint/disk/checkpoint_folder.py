"""Checkpoints on disk: DCP files with checksums, in a folder that appears atomically."""

import contextlib
import re
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from pydantic import ValidationError

from regrow.core.checkpoint import layout
from regrow.core.checkpoint.integrity import find_damage
from regrow.core.common.errors import BadInput
from regrow.core.config.spec import CheckpointSpec
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint.disk import frozen_weights, safe_pickle
from regrow.training.checkpoint.disk.sharded_snapshot import ShardedSnapshot
from regrow.training.state.encoding import Tensors
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata
from regrow.training.util.files import atomic_write, fsync, sha256_of, write_synced
from regrow.training.util.threads import map_in_threads

_PARTIAL = ".partial-"
_HASHING_THREADS = 8

Saveable = Snapshot | ShardedSnapshot

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class DamagedCheckpoint(Exception):
    """Raised for a checkpoint that fails verification. The message says what is wrong."""


class CheckpointFolder:
    """The folder that holds a job's checkpoints, as the one writer saves to and prunes it."""

    @classmethod
    def of(cls, plan: GenerationPlan) -> "CheckpointFolder":
        """Returns the folder that a generation saves to."""
        return cls(
            plan.checkpoint.spec,
            plan.job,
            plan.run_id,
            is_uploaded=plan.checkpoint.upload_to is not None,
        )

    def __init__(
        self, policy: CheckpointSpec, job: str, run_id: str = "", *, is_uploaded: bool = False
    ) -> None:
        """With `is_uploaded`, S3 keeps the history, so the disk needs only the newest steps."""
        assert policy.path
        self.root = Path(policy.path)
        self.policy = policy
        self.weights: Collection[str] = ()  # the paths of the model's parameters
        self._job = job
        self._run_id = run_id
        self._retention = CheckpointSpec(keep=min(policy.keep, 2)) if is_uploaded else policy

    def folders(self) -> dict[int, Path]:
        """Returns each checkpoint's folder by step, the newest first."""
        paths = self.root.iterdir() if self.root.is_dir() else ()
        found = {step: p for p in paths if (step := layout.step_of(p.name)) is not None}
        return dict(sorted(found.items(), reverse=True))

    def raise_fence(self, own: layout.Fence) -> None:
        """Locks out older writers. Raises `Fenced` if a newer one has been here."""
        self.root.mkdir(parents=True, exist_ok=True)
        path, seen = self.root / layout.FENCE, layout.Fence()
        with contextlib.suppress(FileNotFoundError, ValidationError):
            seen = layout.Fence.model_validate_json(path.read_bytes())
        if seen.is_after(own):
            raise layout.Fenced(seen)
        if own.is_after(seen):
            with atomic_write(path, self._partial()) as draft:
                draft.write_text(own.model_dump_json(), encoding="utf-8")

    def save(self, snapshot: Saveable, writer: Callable[[], layout.Fence]) -> Path:
        """Writes and commits a checkpoint, prunes the old ones, and returns its folder.

        `writer` is called again at the commit, as a write can outlast its generation.
        """
        self.raise_fence(writer())
        target, draft = self.root / layout.folder_name(snapshot.step), self._partial()
        for leftover in self.root.glob(f"{_PARTIAL}*"):
            _remove(leftover)
        if target.exists() and _holds(target, snapshot.metadata):
            return target
        try:
            self._write_draft(snapshot, draft, writer())
            self.raise_fence(writer())
            if target.exists():
                self.archive(target)
            draft.rename(target)
            fsync(self.root)
        finally:
            _remove(draft)
        self._prune(snapshot.step)
        return target

    def archive(self, folder: Path) -> Path:
        """Takes a checkpoint out of resuming and retention, and returns its new path."""
        target = self.root / layout.ARCHIVE / f"{folder.name}-{time.time_ns()}{layout.EXPIRES}"
        target.parent.mkdir(exist_ok=True)
        return folder.rename(target)

    def archive_other_runs(self) -> Iterator[tuple[Path, Path]]:
        """Archives other runs' checkpoints, and yields each one's old and new path.

        `--fresh` has done so already, unless this disk is the node's own.
        """
        for folder in self.folders().values():
            if (marker := marker_if_any(folder)) and marker.run_id not in ("", self._run_id):
                (self.root / layout.FENCE).unlink(missing_ok=True)  # a fresh job counts anew
                yield folder, self.archive(folder)

    def _partial(self) -> Path:
        return self.root / f"{_PARTIAL}{uuid.uuid4().hex}"

    def _write_draft(self, snapshot: Saveable, draft: Path, fence: layout.Fence) -> None:
        if isinstance(snapshot, ShardedSnapshot):
            known, metadata = snapshot.write(draft), snapshot.metadata
        else:
            known, metadata, tensors = {}, snapshot.described(), _nested(snapshot.tensors)
            files = frozen_weights.SplittingWriter(
                draft, frozen_weights.paths_in(metadata, self.weights)
            )
            _call_dcp(lambda: dcp.save(tensors, storage_writer=files, no_dist=True))
        write_synced(draft / layout.STATE_FILE, metadata.model_dump_json(exclude={"logged"}))
        others = {path.name: sha256_of(path) for path in draft.iterdir() if path.name not in known}
        marker = layout.CheckpointMarker(
            job=self._job,
            run_id=self._run_id,
            step=snapshot.step,
            time=time.time(),
            epoch=fence.epoch,
            generation=fence.generation,
            sha256=dict(sorted((known | others).items())),
        )
        self._share_frozen(draft, marker)
        write_synced(draft / layout.MARKER, marker.model_dump_json(indent=2))
        fsync(draft)

    def _share_frozen(self, draft: Path, marker: layout.CheckpointMarker) -> None:
        """The earlier file is read again, so that damage to it spreads to no new checkpoint."""
        names = [name for name in marker.sha256 if name.startswith(frozen_weights.PREFIX)]
        if not (names and (earlier := next(iter(self.folders().values()), None))):
            return

        def share(name: str) -> None:
            with contextlib.suppress(OSError):  # it has no such file, or links are not supported
                if sha256_of(earlier / name) == marker.sha256[name]:
                    (link := draft / f"{name}.link").hardlink_to(earlier / name)
                    link.replace(draft / name)

        map_in_threads(share, names, threads=_HASHING_THREADS)

    def _prune(self, newest: int) -> None:
        folders, times = self.folders(), {}
        for step, folder in folders.items():
            if step <= newest and (marker := marker_if_any(folder)):
                times[step] = marker.time
        for step in layout.expired(self._retention, times):
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            _remove(folders[step].rename(self._partial()))
        with contextlib.suppress(OSError):  # the next save tries again
            self._prune_archive()

    def _prune_archive(self) -> None:
        """Runs only after a save, as the job may have started from an archived checkpoint."""
        archive = self.root / layout.ARCHIVE
        changed = {path.name: path.stat().st_mtime for path in archive.iterdir()}
        names = (re.fullmatch(r"step-\d+-(\d{19})\.\w+", name) for name in changed)
        moved = {name[0]: int(name[1]) / 1e9 for name in names if name}
        for name in layout.expired_archives(moved) + layout.expired_runs(changed):
            _remove((archive / name).rename(self._partial()))


def load(folder: Path) -> Snapshot:
    """Verifies a checkpoint and reads all of it."""
    verify(folder)
    return read(folder)


def read(folder: Path) -> Snapshot:
    """Reads all of a checkpoint that has been verified."""
    snapshot, files = (
        Snapshot.allocate(read_snapshot_metadata(folder)),
        safe_pickle.SafeFolderReader(folder),
    )
    try:
        files.read_metadata()  # torch 2.11 would not say what is wrong with it
    except safe_pickle.UnsafePickle as refusal:
        raise OSError(str(refusal)) from None
    _call_dcp(lambda: dcp.load(_nested(snapshot.tensors), storage_reader=files, no_dist=True))
    return snapshot


def _call_dcp(call: Callable[[], object]) -> None:
    try:
        call()
    except dcp.CheckpointException as error:  # not an Exception
        [(cause, _)] = error.failures.values()
        raise OSError(str(cause.__context__ or cause)) from error  # torch.save hides a full disk


def _nested(tensors: Tensors) -> dict[str, Tensors]:
    """Returns `{"model": ..., "optimizer": ...}`, as torch's own tools expect."""
    nested: dict[str, Tensors] = {}
    for path, tensor in tensors.items():
        part, _, name = path.partition(".")
        nested.setdefault(part, {})[name] = tensor
    return nested


def marker_if_any(folder: Path) -> layout.CheckpointMarker | None:
    """Returns a checkpoint's marker, or None if that is missing or damaged."""
    try:
        return layout.read_marker((folder / layout.MARKER).read_bytes(), str(folder))
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def read_snapshot_metadata(folder: Path) -> SnapshotMetadata:
    """Reads a checkpoint's `state.json`."""
    return SnapshotMetadata.model_validate_json((folder / layout.STATE_FILE).read_bytes())


def verify(folder: Path) -> layout.CheckpointMarker:
    """Checks every file of a checkpoint and returns its marker, or raises `DamagedCheckpoint`."""
    marker = marker_if_any(folder)
    files = (
        [p for p in folder.iterdir() if p.name in marker.sha256 and p.is_file()] if marker else []
    )
    digests = map_in_threads(sha256_of, files, threads=_HASHING_THREADS)
    if damage := find_damage(marker, dict(zip((p.name for p in files), digests, strict=True)).get):
        raise DamagedCheckpoint(damage)
    assert marker
    try:
        safe_pickle.SafeFolderReader(folder).read_metadata()
    except safe_pickle.UnsafePickle as refusal:
        raise DamagedCheckpoint(str(refusal)) from None
    return marker


def _holds(folder: Path, metadata: SnapshotMetadata) -> bool:
    """Whether an earlier pass has saved this step already."""
    try:
        verify(folder)
    except (DamagedCheckpoint, BadInput):
        return False
    return read_snapshot_metadata(folder).schedule == metadata.schedule


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
