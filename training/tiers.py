"""Where rank 0 finds checkpoints: on its disk, and in S3 by way of its agent."""

from collections.abc import Callable
from pathlib import Path

from regrow.core import checkpoint as layout
from regrow.core.errors import StateLost
from regrow.core.fields import is_s3
from regrow.core.messages import StoreReply, StoreRequest
from regrow.training import store
from regrow.training.snapshot import Snapshot


class Tiers:
    """A checkpoint is named by its place: a folder or an S3 URL."""

    def __init__(
        self, disk: store.Store, behind: str | None, ask: Callable[[StoreRequest], StoreReply]
    ) -> None:
        self._disk = disk
        self._behind = behind
        self._ask = ask

    def checkpoints(self, *, patient: bool = False) -> list[tuple[int, str]]:
        """The newest first, and of one step the nearest.

        While S3 is away, a checkpoint on the disk will do: at worst, more steps are redone.
        """
        found = [(step, str(folder)) for step, folder in self._disk.folders().items()]
        if self._behind:
            request = StoreRequest(action="list", patient=patient or not found)
            reply = self._require(request) if request.patient else self._ask(request)
            found += [(step, f"{self._behind}/{layout.folder_name(step)}") for step in reply.steps]
        return sorted(found, key=lambda one: -one[0])

    def load(self, place: str) -> Snapshot:
        if is_s3(place):
            place = self._require(StoreRequest(action="fetch", url=place)).place
        return store.load(Path(place))

    def set_aside(self, place: str) -> str:
        if is_s3(place):
            return self._require(StoreRequest(action="set_aside", url=place)).place
        return str(self._disk.set_aside(Path(place)))

    def flush(self) -> None:
        """Returns when what is on the disk is in S3 too."""
        if self._behind:
            self._require(StoreRequest(action="flush"))

    def _require(self, request: StoreRequest) -> StoreReply:
        reply = self._ask(request)
        if reply.error:
            raise StateLost(f"the checkpoints are out of reach: {reply.error}")
        return reply
