"""Copies a node's checkpoints to S3 in a thread, for as long as that takes."""

import contextlib
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.core.config.spec import CheckpointSpec
from regrow.core.job import events as ev
from regrow.infra.storage.s3_checkpoints import S3CheckpointStore
from regrow.infra.system.aws_account import ERRORS, describe

# Each queued upload holds a full checkpoint on the disk, and so does the one being sent.
_MAX_WAITING = 3
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 30.0


class _Upload(NamedTuple):
    saved: ev.CheckpointSaved
    folder: Path  # hard links, as the disk tier deletes its old checkpoints meanwhile


class Uploader:
    """A queue of checkpoints to upload. A newer one replaces a queued one, except a milestone."""

    def __init__(
        self,
        store: S3CheckpointStore,
        policy: CheckpointSpec,
        outbox: Path,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        self.fence = layout.Fence()
        self.last_failure = -math.inf
        self.newest: ev.CheckpointSaved | None = None  # on the disk
        self._store = store
        self._policy = policy
        self._outbox = outbox
        self._report = report
        self._waiting: list[_Upload] = []
        self._busy = False
        self._problem: str | None = None  # with the newest checkpoint
        self._changed = threading.Condition()
        shutil.rmtree(outbox, ignore_errors=True)
        threading.Thread(target=self._work, name="regrow-upload", daemon=True).start()

    def send(self, saved: ev.CheckpointSaved) -> None:
        """Queues a checkpoint that has been saved to the node's disk."""
        self.newest = saved
        upload = _Upload(saved, self._outbox / uuid.uuid4().hex)
        try:
            shutil.copytree(saved.path, upload.folder, copy_function=os.link)
        except OSError as error:
            self._fail(upload, str(error))
            return
        with self._changed:
            kept = [one for one in self._waiting if self._is_milestone(one)][: _MAX_WAITING - 1]
            for superseded in [one for one in self._waiting if one not in kept]:
                if self._is_milestone(superseded):
                    self._fail(superseded, "S3 is too slow for checkpoints.keep_every")
                shutil.rmtree(superseded.folder, ignore_errors=True)
            self._waiting = [*kept, upload]
            self._changed.notify_all()

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._waiting or self._busy)

    @property
    def problem(self) -> str | None:
        """Why the newest checkpoint is not in S3."""
        return self._problem

    def _is_milestone(self, upload: _Upload) -> bool:
        return layout.is_milestone(self._policy, upload.saved.step)

    def _fail(self, upload: _Upload, problem: str) -> None:
        self._problem = problem
        self._report(ev.CheckpointFailed(step=upload.saved.step, error=problem))

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.wait_for(lambda: self._waiting)
                upload, self._busy = self._waiting.pop(0), True
            self._upload_with_retries(upload)
            shutil.rmtree(upload.folder, ignore_errors=True)

    def _upload_with_retries(self, upload: _Upload) -> None:
        """Even a refusal is retried, as an IAM policy can be fixed while the job trains on."""
        began, pause = time.monotonic(), _FIRST_RETRY_SECONDS
        while True:
            fence = self.fence
            try:
                location = self._store.upload(upload.folder, lambda: self.fence)
                break
            except layout.Fenced as fenced:
                time.sleep(1)  # this node may be about to hear of the new generation
                if self.fence == fence:
                    self._fail(upload, str(fenced))
                    return
            except (*ERRORS, OSError, BadInput) as error:
                if self._problem is None:  # once for an outage, however long
                    advice = "it is on the node's disk, and the upload is tried again"
                    self._fail(upload, f"{describe(error).rstrip('.')}; {advice}")
                self._problem, self.last_failure = describe(error), time.monotonic()
                with self._changed:
                    if self._waiting and not self._is_milestone(upload):
                        return
                    self._changed.wait(pause)
                pause = min(2 * pause, _LAST_RETRY_SECONDS)
        self._problem, seconds = None, upload.saved.seconds + time.monotonic() - began
        step, stall = upload.saved.step, upload.saved.stall_seconds
        self._report(
            ev.CheckpointSaved(step=step, path=location, seconds=seconds, stall_seconds=stall)
        )
        with contextlib.suppress(*ERRORS, BadInput):  # the next upload prunes again
            self._store.prune(self._policy, upload.saved.step)
