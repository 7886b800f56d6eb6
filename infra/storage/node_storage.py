"""All that an agent keeps in S3: checkpoints, the output folder, and the model to start from."""

import asyncio
import contextlib
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.providers.base import OUTPUT_URL_VARIABLE
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.storage import s3_checkpoints
from regrow.infra.storage.mirror import OutputMirror
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.storage.uploader import Uploader
from regrow.infra.system.aws_account import ERRORS, AwsAccount, describe, is_transient

T = TypeVar("T")

_FAILURES = (*ERRORS, OSError, BadInput)
_MIRROR_SECONDS = 5.0
# A large file that keeps changing is sent no more than this share of the time.
_MIRROR_SHARE = 0.1
_RETRY_SECONDS = 2.0
_POLL_SECONDS = 0.05


class NodeStorage:
    """An agent's S3 client.

    It runs in the agent's event loop, and makes each request in a thread.
    """

    def __init__(
        self,
        spec: JobSpec,
        scratch: Path,
        welcome: msg.Welcome,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        self._account = AwsAccount(spec)
        self._scratch = scratch
        self._report = report
        self._init_from = welcome.init_from if is_s3(welcome.init_from) else None
        self._has_model = False
        self._rescuing = threading.Lock()
        self._rescued: Path | None = None
        self._output = ""  # as the controller knows it
        self._assignment: tuple[int, int] | None = None  # its last generation and node rank
        self._store: s3_checkpoints.S3CheckpointStore | None = None
        self._uploader: Uploader | None = None
        self._mirror: OutputMirror | None = None
        loop = asyncio.get_running_loop()
        if is_s3(spec.checkpoints.path):
            self._store = s3_checkpoints.S3CheckpointStore(
                self._account, str(spec.checkpoints.path)
            )

            def relay(event: ev.AgentReport) -> None:
                loop.call_soon_threadsafe(report, event)

            self._uploader = Uploader(self._store, spec.checkpoints, scratch / "outbox", relay)
        if output := welcome.output_store or os.environ.get(OUTPUT_URL_VARIABLE):
            self._mirror = OutputMirror(scratch / "output", S3ObjectStore(self._account, output))
            self._mirroring = asyncio.create_task(self._keep_mirrored(self._mirror))

    async def probe(self) -> ev.Probe:
        """Checks S3 access, so that a missing permission shows now and not after a week unsaved."""
        try:
            if self._init_from and not self._has_model:
                model = S3ObjectStore(self._account, self._init_from)
                await self._with_retries(lambda: model.download_all(self._scratch / "model"))
                self._has_model = True
            await asyncio.to_thread(self._try_stores)
        except _FAILURES as error:
            return ev.Probe(name="s3", passed=is_transient(error), detail=describe(error))
        return ev.Probe(name="s3", passed=True, detail="S3 in reach")

    def localize(self, plan: msg.GenerationPlan) -> msg.GenerationPlan:
        """Returns the plan as this node's workers see it, with folders in place of URLs."""
        changes: dict[str, object] = {}
        self._output = plan.output_dir
        if self._uploader:
            self._uploader.fence = layout.Fence(epoch=plan.run_epoch, generation=plan.generation)
            tier = plan.checkpoint.spec.model_copy(
                update={"path": str(self._scratch / "checkpoints")}
            )
            local = {"spec": tier, "upload_to": plan.checkpoint.spec.path}
            changes["checkpoint"] = plan.checkpoint.model_copy(update=local)
        if self._mirror:
            changes |= {"output_dir": str(self._scratch / "output"), "fetched_to": self._output}
        if self._init_from:
            model = {"init_from": str(self._scratch / "model")}
            changes["retraining"] = plan.retraining.model_copy(update=model)
        return plan.model_copy(update=changes)

    async def take_rank(self, assign: msg.Assign) -> None:
        """Prepares for a generation: fetches the output folder, and fences off older writers."""
        generation, node_rank = assign.plan.generation, assign.node_rank
        newcomer = self._assignment != (generation - 1, node_rank)
        self._assignment = (generation, node_rank)
        # Neither is needed to train, and the next upload raises the fence too.
        with contextlib.suppress(*_FAILURES, layout.Fenced):
            if self._mirror and newcomer:
                await asyncio.to_thread(self._mirror.pull)
            if (
                self._store
                and self._uploader
                and node_rank == 0
                and not assign.plan.rendezvous.after_pause
            ):
                await asyncio.to_thread(self._store.raise_fence, self._uploader.fence)

    def on_saved(self, saved: ev.CheckpointSaved) -> None:
        """Reports a saved checkpoint. With S3 behind the disk, that waits until it is uploaded."""
        if self._uploader:
            self._uploader.send(saved)
        else:
            self._report(saved)

    async def flush(self, seconds: float, *, uploads: bool = True) -> str | None:
        """Waits until no file is on this node alone. Returns the problem if one still is.

        A large upload may take any time. Only a failure after `seconds` ends the wait.
        """
        deadline, problem = time.monotonic() + seconds, None
        try:
            if self._mirror:
                await self._with_retries(self._mirror.push, deadline)
        except _FAILURES as error:
            problem = describe(error)
        return (await self._uploaded(deadline) if uploads else None) or problem

    async def flush_final(self, seconds: float) -> str | None:
        """As `flush`, before the node's disk is lost. A failed upload falls back to the output."""
        seconds = layout.RetryDeadlines.within(seconds).any_location
        flushing, reported = asyncio.ensure_future(self.flush(seconds)), False
        while not (await asyncio.wait([flushing], timeout=_POLL_SECONDS))[0]:
            if not reported and (failed := self._not_uploaded()):
                self._report(failed.model_copy(update={"stage": "retrying"}))
                reported = True
        if failed := self._not_uploaded():
            kept_in = await asyncio.to_thread(self._rescue)
            self._report(failed.model_copy(update={"stage": "given_up", "kept_in": kept_in}))
        return flushing.result()

    def _not_uploaded(self) -> ev.CheckpointFailed | None:
        uploader = self._uploader
        if not (uploader and uploader.newest and uploader.problem):
            return None
        return ev.CheckpointFailed(step=uploader.newest.step, error=uploader.problem)

    def _rescue(self) -> str | None:
        """Copies the newest checkpoint to the output folder, which may be in another store."""
        assert self._uploader
        assert self._uploader.newest
        source = Path(self._uploader.newest.path)
        output = self._scratch / "output" if self._mirror else Path(self._output)
        try:
            with self._rescuing:  # each of the node's ranks finishes by itself
                if self._rescued != source:
                    target = output / layout.RESCUED / source.name
                    shutil.copytree(source, target, dirs_exist_ok=True)
                    self._rescued = source
                if self._mirror:
                    self._mirror.push()
        except _FAILURES:
            return None
        return str(Path(self._output, layout.RESCUED, source.name))

    async def answer(self, request: msg.StoreRequest) -> msg.StoreReply:
        """Serves a worker's request to list, fetch, archive or flush checkpoints in S3."""
        if request.action == "flush":
            return msg.StoreReply(error=await self._uploaded())
        try:
            if request.retry:
                return await self._with_retries(lambda: self._serve(request))
            return await asyncio.to_thread(self._serve, request)
        except _FAILURES as error:
            return msg.StoreReply(error=describe(error))

    def _serve(self, request: msg.StoreRequest) -> msg.StoreReply:
        if request.action == "fetch":
            # A download that was given up may still be writing, so each has its own folder.
            folder = self._scratch / "fetched" / uuid.uuid4().hex
            shutil.rmtree(folder.parent, ignore_errors=True)
            s3_checkpoints.download(S3ObjectStore(self._account, request.url), folder)
            return msg.StoreReply(location=str(folder))
        assert self._store
        if request.action == "list":
            return msg.StoreReply(steps=self._store.steps())
        step = layout.step_of(request.url.rpartition("/")[2])
        assert step is not None
        return msg.StoreReply(location=self._store.archive(step))

    def _try_stores(self) -> None:
        if self._store:
            self._store.root.try_writing()
        if self._mirror:
            self._mirror.pull()

    async def _uploaded(self, deadline: float = math.inf) -> str | None:
        if not (uploader := self._uploader):
            return None
        while not uploader.idle and uploader.last_failure < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return uploader.problem

    async def _with_retries(self, work: Callable[[], T], deadline: float = math.inf) -> T:
        reported = False
        while True:
            try:
                return await asyncio.to_thread(work)
            except ERRORS as error:
                if not is_transient(error) or time.monotonic() > deadline:
                    raise
                if not reported:
                    self._report(ev.Notice(reason=f"waiting for S3: {describe(error)}"))
                reported = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _keep_mirrored(self, mirror: OutputMirror) -> None:
        """A spare follows the others' files, so that it has them when it takes over."""
        while True:
            began = time.monotonic()
            with contextlib.suppress(*_FAILURES):  # `flush` reports a lasting failure
                await asyncio.to_thread(mirror.push if self._assignment else mirror.pull)
            await asyncio.sleep(max(_MIRROR_SECONDS, (time.monotonic() - began) / _MIRROR_SHARE))
