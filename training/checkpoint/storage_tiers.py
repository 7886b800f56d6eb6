"""Where a worker finds checkpoints: on its node's disk, and in S3 by way of its agent."""

from collections.abc import Callable
from pathlib import Path

from regrow.core.checkpoint import layout
from regrow.core.common.errors import StateLost
from regrow.core.common.fields import is_s3
from regrow.core.job import events as ev
from regrow.core.protocol.messages import StoreReply, StoreRequest
from regrow.training.checkpoint.disk import checkpoint_folder


class StorageTiers:
    """Lists, fetches and archives the checkpoints on the disk and in S3. Only rank 0 uses S3."""

    def __init__(
        self,
        disk: checkpoint_folder.CheckpointFolder,
        upload_to: str | None,
        ask_agent: Callable[[StoreRequest], StoreReply],
    ) -> None:
        self._disk = disk
        self._upload_to = upload_to
        self._ask_agent = ask_agent

    def on_disk(self, rank: int) -> list[layout.CheckpointCandidate]:
        """Returns the checkpoints on this node's disk, the newest first."""
        return [
            layout.CheckpointCandidate(
                rank, step, str(folder), checkpoint_folder.marker_if_any(folder)
            )
            for step, folder in self._disk.folders().items()
        ]

    def in_s3(self, *, retry: bool) -> list[layout.CheckpointCandidate]:
        """Returns the checkpoints in S3, the newest first. Without `retry`, an outage gives none.

        A checkpoint on a disk will then do: at worst, more steps are redone.
        """
        if not self._upload_to:
            return []
        request = StoreRequest(action="list", retry=retry)
        reply = self._require(request) if retry else self._ask_agent(request)
        return [
            layout.CheckpointCandidate(
                0, step, f"{self._upload_to}/{layout.folder_name(step)}", None
            )
            for step in reversed(reply.steps)
        ]

    def fetch(self, location: str) -> Path:
        """Returns a local folder with the checkpoint, which is downloaded if it is in S3."""
        if is_s3(location):
            location = self._require(StoreRequest(action="fetch", url=location)).location
        return Path(location)

    def archive(self, location: str) -> str:
        """Takes a checkpoint out of resuming and retention, and returns its new location."""
        if is_s3(location):
            return self._require(StoreRequest(action="set_aside", url=location)).location
        return str(self._disk.archive(Path(location)))

    def undo(
        self,
        first_step: int,
        why: str,
        spared: str | None,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        """Archives every checkpoint from `first_step` on, except the one at `spared`."""
        for candidate in self.on_disk(0) + self.in_s3(retry=True):
            if candidate.step >= first_step and candidate.location != spared:
                moved = self.archive(candidate.location)
                reason = f"{Path(candidate.location).name} {why}; it is now {moved}"
                report(ev.CheckpointSkipped(path=candidate.location, reason=reason))

    def flush(self) -> None:
        """Waits until what is on the disk is in S3 too."""
        if self._upload_to:
            self._require(StoreRequest(action="flush"))

    def _require(self, request: StoreRequest) -> StoreReply:
        reply = self._ask_agent(request)
        if reply.error:
            raise StateLost(f"the checkpoints are out of reach: {reply.error}")
        return reply
