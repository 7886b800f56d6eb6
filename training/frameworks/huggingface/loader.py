"""Stands in for the Trainer's training loader, so that each epoch is read through a cursor."""

from collections.abc import Callable, Mapping
from typing import Any

from regrow.training.cursors.cursor import Cursor
from regrow.training.state.flat_values import prefixed, under


class ResumableLoader:
    """A loader that knows its place, and can begin at the place of an earlier process."""

    def __init__(self, loader: Any, world_size: int, skip: Callable[[Any, int], Any]) -> None:
        """`skip` is the Trainer's way to leave out an epoch's first batches."""
        self.whole = self._loader = loader
        self._world_size, self._skip = world_size, skip
        self._cursor: Cursor | None = None
        self._saved: tuple[dict[str, Any], int] | None = None  # and its world size
        self._done = 0  # of the cursor's batches
        self._skipped = 0  # before the cursor's, by the Trainer, for a checkpoint of the script's
        self.epoch = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Cursor:
        (saved, saved_size), self._saved = self._saved or (None, self._world_size), None
        self._cursor = Cursor(self._loader, saved, saved_size, self._world_size)
        self._done = self._cursor.taken
        return self._cursor

    def set_epoch(self, epoch: int) -> None:
        """Note the epoch that is about to begin, and tell the loader."""
        self.epoch = epoch
        # Release 4 calls this before `end_epoch` has dropped the last epoch's shortened loader.
        for loader in (self.whole, self._loader):
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)

    def skip(self, batches: int) -> None:
        """Leave out the first batches of the coming epoch, as the Trainer's own resume does."""
        self._loader, self._skipped = self._skip(self.whole, batches), batches

    def note_step(self) -> None:
        """Count the batches that were fetched so far as trained on."""
        assert self._cursor is not None
        self._done = self._cursor.taken

    def end_epoch(self) -> None:
        """Let go of this epoch's iterator and its processes."""
        if self._cursor is not None:
            self._cursor.close()
        self._loader, self._skipped, self._cursor = self.whole, 0, None

    def save(self, *, length: int | None) -> dict[str, Any]:
        """Return the place as entries of a position. An epoch has `length` batches, if known."""
        assert self._cursor is not None
        done = self._skipped + self._done
        if length is not None and done >= length:
            return {"place": {"epoch": self.epoch + 1, "batches": 0, "has_begun": False}}
        place = {"epoch": self.epoch, "batches": done, "skipped": self._skipped, "has_begun": True}
        return {"place": place} | prefixed("cursor", self._cursor.state(self._done))

    def load(self, position: Mapping[str, Any], saved_world_size: int, batches: int) -> None:
        """Begin the next epoch at a saved place, which is after `batches` at the present size."""
        place = position["place"]
        if not place["has_begun"]:
            return
        if place["skipped"] and (
            batches != place["batches"] or saved_world_size != self._world_size
        ):
            self.skip(batches)  # a cursor cannot divide the Trainer's shortened loader anew
            return
        if place["skipped"]:
            self.skip(place["skipped"])
        self._saved = under("cursor", position), saved_world_size
