"""The interface to stored checkpoints, which a folder and an S3 prefix both implement."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from regrow.core.checkpoint import layout


class StoreContents(NamedTuple):
    """What a checkpoint store holds before a run starts, and whose it is."""

    locations: dict[int, str]  # by step, the oldest first
    job: str | None = None
    epoch: int = 0
    owner: layout.CheckpointOwner | None = (
        None  # None in the job's own folder, where the journal tells
    )


class StoredCheckpoint(Protocol):
    """One checkpoint in a store. Its job may delete it at any moment."""

    location: str

    def marker(self) -> layout.CheckpointMarker | None:
        """Returns the checkpoint's marker, or None if that is missing or damaged."""

    def sizes(self) -> dict[str, int]:
        """Returns each file's size in bytes, by name."""

    def digest(self, name: str) -> str | None:
        """Returns a file's SHA-256, or None if there is no such file."""

    def fetch(self, name: str, target: Path) -> None:
        """Makes a file readable at `target`, if there is such a file."""

    def is_gone(self) -> bool:
        """Whether the checkpoint has been deleted or replaced since it was opened."""


class CheckpointStore(Protocol):
    """The checkpoints at one location, as the controller and the commands see them."""

    location: str

    def checkpoints(self) -> dict[int, str]:
        """Returns each checkpoint's location by step, the oldest first.

        A store whose location is itself a checkpoint lists that one.
        """

    def open(self, location: str) -> StoredCheckpoint:
        """Opens one of the listed checkpoints."""

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Turns a failure to reach a remote store, while listing or reading, into `BadInput`."""

    def is_checkpoint(self) -> bool:
        """Whether the location is itself a checkpoint, as `--from` requires."""

    def contents(self) -> StoreContents:
        """Returns the job's checkpoints, their owner and the highest run epoch seen here."""

    def require_writable(self) -> None:
        """Raises `BadInput` if the store cannot be written to."""

    def archive_all(self, stamp: str) -> str | None:
        """Moves every checkpoint out of the way of a fresh run, and returns where to."""

    def set_owner(self, owner: layout.CheckpointOwner, epoch: int) -> None:
        """Records which run writes here from now on."""


def step_at(location: str, marker: layout.CheckpointMarker | None) -> int:
    """Returns the step of a single checkpoint, whose folder may have been given any name."""
    return marker.step if marker else layout.step_of(location.rpartition("/")[2]) or 0
