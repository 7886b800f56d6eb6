"""The checkpoint store for a folder."""

import contextlib
import shutil
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from pydantic import ValidationError

from regrow.core.checkpoint import layout
from regrow.core.common.model import read_versioned
from regrow.infra.state.home import JobFolder, make_folder
from regrow.infra.storage.checkpoint_store import StoreContents, StoredCheckpoint, step_at
from regrow.infra.storage.object_store import FolderObjectStore, file_info
from regrow.infra.system.atomic import sha256_of


class FolderCheckpointStore:
    """The checkpoints in a folder.

    A `pod_volume` is mounted in the pods, and perhaps not here. Each pod checks it as it starts.
    """

    def __init__(self, root: Path, *, pod_volume: bool = False) -> None:
        self.location = str(root)
        self._root = root
        self._files = FolderObjectStore(root)
        self._pod_volume = pod_volume

    def checkpoints(self) -> dict[int, str]:
        with self._files.as_bad_input("Checkpoints"):
            paths = list(self._root.iterdir()) if self._root.exists() else []
        if {layout.MARKER, layout.STATE_FILE} & {path.name for path in paths}:
            return {step_at(self.location, _marker_of(self._root)): self.location}
        return _by_step(paths)

    def open(self, location: str) -> StoredCheckpoint:
        return _Folder(Path(location))

    def explaining_errors(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def is_checkpoint(self) -> bool:
        return _marker_of(self._root) is not None

    def contents(self) -> StoreContents:
        locations = _by_step(self._root.glob("step-*"))
        markers = [marker for one in locations.values() if (marker := _marker_of(Path(one)))]
        epoch, owner, path = 0, None, self._root / layout.FOLDER_OWNER
        with contextlib.suppress(OSError, ValidationError):
            epoch = layout.Fence.model_validate_json((self._root / layout.FENCE).read_bytes()).epoch
        with contextlib.suppress(OSError, ValidationError):
            owner = read_versioned(
                layout.CheckpointOwner, path.read_bytes(), str(path), "checkpoint"
            )
        if self._pod_volume and not epoch:
            # The fence that cannot be read may be of a run whose home is gone. The clock is higher.
            epoch = int(time.time())
        return StoreContents(locations, markers[-1].job if markers else None, epoch, owner)

    def require_writable(self) -> None:
        if not self._pod_volume:
            make_folder(self._root, "checkpoints.path")

    def archive_all(self, stamp: str) -> str | None:
        if not (locations := self.contents().locations):
            return None
        archive = make_folder(self._root / layout.ARCHIVE / stamp, "checkpoints.path")
        for folder in map(Path, locations.values()):
            folder.rename(archive / folder.name)
        return str(archive)

    def set_owner(self, owner: layout.CheckpointOwner, epoch: int) -> None:
        """The epoch is not written, as rank 0 raises a folder's fence."""
        if not (self._pod_volume or self._root.is_relative_to(JobFolder(owner.job).path)):
            with self._files.as_bad_input("checkpoints.path"):
                self._files.write(layout.FOLDER_OWNER, owner.model_dump_json().encode())


def prune_runs(archive: Path, job: str) -> None:
    """Deletes all but the newest of the job's folders that `--fresh` has moved to `archive`."""
    with contextlib.suppress(OSError):  # the next time tries again
        changed = {path.name: path.stat().st_mtime for path in archive.iterdir()}
        for name in layout.expired_runs(changed, f"{job}-"):
            shutil.rmtree(archive / name)


def _by_step(paths: Iterable[Path]) -> dict[int, str]:
    steps = {layout.step_of(path.name): str(path) for path in sorted(paths)}
    return {step: location for step, location in steps.items() if step is not None}


def _marker_of(checkpoint: Path) -> layout.CheckpointMarker | None:
    with contextlib.suppress(OSError):
        return _Folder(checkpoint).marker()
    return None


class _Folder:
    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._path = path
        self._inode = self._read_inode()

    def marker(self) -> layout.CheckpointMarker | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValidationError):
            return layout.read_marker((self._path / layout.MARKER).read_bytes(), self.location)
        return None

    def sizes(self) -> dict[str, int]:
        entries = {path.name: file_info(path) for path in self._path.iterdir()}
        return {name: entry.size for name, entry in entries.items() if entry}

    def digest(self, name: str) -> str | None:
        return sha256_of(self._path / name) if (self._path / name).is_file() else None

    def fetch(self, name: str, target: Path) -> None:
        """A hard link outlives the checkpoint, but needs the same filesystem."""
        try:
            target.hardlink_to((self._path / name).resolve())
        except OSError:
            target.symlink_to(self._path / name)

    def is_gone(self) -> bool:
        """A job renames a folder before it deletes any file in it."""
        return self._inode is None or self._inode != self._read_inode()

    def _read_inode(self) -> int | None:
        try:
            return self._path.lstat().st_ino
        except OSError:
            return None
