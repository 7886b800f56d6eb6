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

from regrow.core import checkpoint as layout
from regrow.core import events as ev
from regrow.core.errors import BadInput
from regrow.core.spec import CheckpointSpec
from regrow.infra.aws.account import ERRORS, describe
from regrow.infra.aws.checkpoints import S3CheckpointStore

# Each that waits holds a whole checkpoint on the disk, and so does the one being sent.
_MOST_WAITING = 3
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 30.0


class _Parcel(NamedTuple):
    saved: ev.CheckpointSaved
    folder: Path  # hard links, as the disk tier deletes its old checkpoints meanwhile


class Uploader:
    def __init__(
        self,
        store: S3CheckpointStore,
        policy: CheckpointSpec,
        outbox: Path,
        report: Callable[[ev.Report], None],
    ) -> None:
        self.fence = layout.Fence()
        self.last_failure = -math.inf
        self.newest: ev.CheckpointSaved | None = None  # on the disk
        self._store = store
        self._policy = policy
        self._outbox = outbox
        self._report = report
        self._waiting: list[_Parcel] = []
        self._busy = False
        self._problem: str | None = None  # with the newest checkpoint
        self._changed = threading.Condition()
        shutil.rmtree(outbox, ignore_errors=True)
        threading.Thread(target=self._work, name="regrow-upload", daemon=True).start()

    def send(self, saved: ev.CheckpointSaved) -> None:
        self.newest = saved
        parcel = _Parcel(saved, self._outbox / uuid.uuid4().hex)
        try:
            shutil.copytree(saved.path, parcel.folder, copy_function=os.link)
        except OSError as error:
            self._fail(parcel, str(error))
            return
        with self._changed:
            kept = [one for one in self._waiting if self._is_kept(one)][: _MOST_WAITING - 1]
            for overtaken in [one for one in self._waiting if one not in kept]:
                if self._is_kept(overtaken):
                    self._fail(overtaken, "S3 is too slow for checkpoints.keep_every")
                shutil.rmtree(overtaken.folder, ignore_errors=True)
            self._waiting = [*kept, parcel]
            self._changed.notify_all()

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._waiting or self._busy)

    @property
    def problem(self) -> str | None:
        """Why the newest checkpoint is not in S3."""
        return self._problem

    def _is_kept(self, parcel: _Parcel) -> bool:
        return layout.is_milestone(self._policy, parcel.saved.step)

    def _fail(self, parcel: _Parcel, problem: str) -> None:
        self._problem = problem
        self._report(ev.CheckpointFailed(step=parcel.saved.step, error=problem))

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.wait_for(lambda: self._waiting)
                parcel, self._busy = self._waiting.pop(0), True
            self._deliver(parcel)
            shutil.rmtree(parcel.folder, ignore_errors=True)

    def _deliver(self, parcel: _Parcel) -> None:
        """Even a refusal is tried again: a policy can be mended while the job trains on."""
        began, pause = time.monotonic(), _FIRST_RETRY_SECONDS
        while True:
            fence = self.fence
            try:
                place = self._store.upload(parcel.folder, lambda: self.fence)
                break
            except layout.Fenced as fenced:
                time.sleep(1)  # this node may be about to hear of the new generation
                if self.fence == fence:
                    self._fail(parcel, str(fenced))
                    return
            except (*ERRORS, OSError, BadInput) as error:
                if self._problem is None:  # once for an outage, however long
                    advice = "it is on the node's disk, and the upload is tried again"
                    self._fail(parcel, f"{describe(error).rstrip('.')}; {advice}")
                self._problem, self.last_failure = describe(error), time.monotonic()
                with self._changed:
                    if self._waiting and not self._is_kept(parcel):
                        return
                    self._changed.wait(pause)
                pause = min(2 * pause, _LAST_RETRY_SECONDS)
        self._problem, seconds = None, parcel.saved.seconds + time.monotonic() - began
        step, stall = parcel.saved.step, parcel.saved.stall_seconds
        self._report(
            ev.CheckpointSaved(step=step, path=place, seconds=seconds, stall_seconds=stall)
        )
        with contextlib.suppress(*ERRORS, BadInput):  # the next upload prunes again
            self._store.prune(self._policy, parcel.saved.step)
