"""A job's checkpoints as the controller sees them before a run: whose they are, and which exist."""

import contextlib
import shutil
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import ValidationError

from regrow.core import checkpoint as layout
from regrow.core.fields import is_s3
from regrow.core.model import read_versioned
from regrow.core.spec import JobSpec
from regrow.infra.home import JobFolder, make_folder
from regrow.infra.shelf import FolderShelf


class Contents(NamedTuple):
    places: dict[int, str]  # by step, the oldest first
    job: str | None = None
    epoch: int = 0
    owner: layout.Owner | None = None  # None in the job's own folder, where the journal tells


class Catalog(Protocol):
    def read(self) -> Contents: ...

    def prepare(self) -> None:
        """Refuse a store that cannot be written to."""

    def set_aside(self, stamp: str) -> str | None:
        """All of them. Returns where they are now."""

    def take(self, owner: layout.Owner, epoch: int) -> None: ...


def open_catalog(spec: JobSpec) -> Catalog:
    assert spec.checkpoints.path
    if spec.provider.traits.private_mounts and not is_s3(spec.checkpoints.path):
        from regrow.infra.kubernetes.storage import VolumeCatalog

        return VolumeCatalog(Path(spec.checkpoints.path))
    if not is_s3(spec.checkpoints.path):
        return FolderCatalog(Path(spec.checkpoints.path))
    from regrow.infra.aws.catalog import S3Catalog

    return S3Catalog(spec)


def marker_of(checkpoint: Path) -> layout.Marker | None:
    with contextlib.suppress(OSError, ValidationError):
        return layout.read_marker((checkpoint / layout.MARKER).read_bytes(), str(checkpoint))
    return None


def prune_runs(shelf: Path, job: str) -> None:
    """Of the job's folders that `--fresh` has moved to the home's `shelf`."""
    with contextlib.suppress(OSError):  # the next time tries again
        changed = {path.name: path.stat().st_mtime for path in shelf.iterdir()}
        for name in layout.expired_runs(changed, f"{job}-"):
            shutil.rmtree(shelf / name)


class FolderCatalog:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self) -> Contents:
        found = {layout.step_of(path.name): path for path in sorted(self._root.glob("step-*"))}
        places = {step: str(path) for step, path in found.items() if step is not None}
        markers = [marker for place in places.values() if (marker := marker_of(Path(place)))]
        fence = layout.Fence()
        with contextlib.suppress(OSError, ValidationError):
            fence = layout.Fence.model_validate_json((self._root / layout.FENCE).read_bytes())
        owner, path = None, self._root / layout.FOLDER_OWNER
        with contextlib.suppress(OSError, ValidationError):
            owner = read_versioned(layout.Owner, path.read_bytes(), str(path), "checkpoint")
        return Contents(places, markers[-1].job if markers else None, fence.epoch, owner)

    def prepare(self) -> None:
        make_folder(self._root, "checkpoints.path")

    def set_aside(self, stamp: str) -> str | None:
        if not (places := self.read().places):
            return None
        shelf = make_folder(self._root / layout.SET_ASIDE / stamp, "checkpoints.path")
        for place in map(Path, places.values()):
            place.rename(shelf / place.name)
        return str(shelf)

    def take(self, owner: layout.Owner, epoch: int) -> None:
        """Rank 0 raises a folder's fence."""
        if not self._root.is_relative_to(JobFolder(owner.job).path):
            shelf = FolderShelf(self._root)
            with shelf.as_bad_input("checkpoints.path"):
                shelf.write(layout.FOLDER_OWNER, owner.model_dump_json().encode())
