"""Pauses and stops a node's workers, and waits until their state and files are safe."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.checkpoints.snapshot_service import SnapshotService
from regrow.infra.agent.link.controller_client import ControllerClient
from regrow.infra.agent.workers.worker_group import WorkerGroup

if TYPE_CHECKING:
    from regrow.infra.storage.node_storage import NodeStorage

FINAL_SAVE_SECONDS = 600.0
EXIT_SECONDS = 3.0
_FINAL_GRACE_SECONDS = 30.0
_FINAL_OUTPUT_SECONDS = 60.0
_HANDOVER_SECONDS = 5.0
_POLL_SECONDS = 0.2
_LOG = logging.getLogger(__name__)


class NodeShutdown:
    """Every way in which a node's work ends: on a command, on SIGTERM, or with no controller."""

    def __init__(
        self,
        spec: JobSpec,
        client: ControllerClient,
        workers: WorkerGroup,
        snapshots: SnapshotService,
        report: Callable[[msg.NodeMessage], None],
    ) -> None:
        self.storage: NodeStorage | None = None  # set if the job uses S3
        self._stop_timeout = spec.recovery.stop_timeout
        self._upload_seconds = self._stop_timeout or FINAL_SAVE_SECONDS
        self._client = client
        self._workers = workers
        self._snapshots = snapshots
        self._report = report
        self._job_is_stopping = False
        self._retired = False
        self._grace_seconds = 0.0
        self._notices: list[msg.PreemptionNotice] = []

    def on_welcome(self, welcome: msg.Welcome) -> None:
        """Take the controller's grace period, and repeat the notices that it may have missed."""
        self._grace_seconds, self._retired = welcome.grace_seconds, False
        for notice in self._notices:
            self._client.send(notice)

    def give_notice(self, notice: msg.PreemptionNotice) -> None:
        """Tell the controller that this node is about to go away."""
        _LOG.info("This node %s", notice.detail)
        self._notices.append(notice)
        self._client.send(notice)

    async def drain(self) -> None:
        """After SIGTERM, wait until the controller has moved the ranks or saved their state."""
        deadline = time.time() + self._grace_seconds
        self.give_notice(
            msg.PreemptionNotice(detail="received SIGTERM", deadline=deadline, signalled=True)
        )
        while self._client.connected and not self._retired:
            if time.time() > deadline and not self._job_is_stopping:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def retire(self) -> None:
        """End the workers and finish the uploads. The agent stays, as its machine may come back."""
        await self._workers.halt(msg.Halt(grace_seconds=EXIT_SECONDS))
        await self._client.output.flush()
        if self.storage:
            await self.storage.flush(_FINAL_GRACE_SECONDS)
        self._retired = True

    async def pause(self, command: msg.Pause) -> dict[int, int]:
        """Have the workers leave their loop, and return the step that each rank holds."""
        self._job_is_stopping |= command.final
        held = await self._workers.pause(command)
        if command.flush and not command.final and self.storage:  # its replacement needs the files
            await self.storage.flush(_HANDOVER_SECONDS, uploads=False)
        return held

    async def save(self, command: msg.Save) -> None:
        """Write a checkpoint, and wait for its upload."""
        await self._write_checkpoint(command)
        if self.storage and command.final:
            await self.storage.flush_final(self._upload_seconds if command.retry else 0)
        elif self.storage:
            await self.storage.flush(self._upload_seconds)

    async def halt(self, command: msg.Halt) -> None:
        """End the workers. If the job is ending, also send their last output and files."""
        self._job_is_stopping = command.final
        await self._workers.halt(command)
        if command.final:
            await self._client.output.flush()
        if command.final and self.storage:
            problem = await self.storage.flush(_FINAL_GRACE_SECONDS, uploads=False)
            if problem:
                self._client.send(ev.Notice(reason=f"output files may be missing: {problem}"))

    async def stop_without_controller(self) -> None:
        """Save what this node holds and end its workers, as no controller will ask for it."""
        _LOG.info("Saving and stopping with no controller")
        halt = msg.Halt(grace_seconds=self._stop_timeout or _FINAL_GRACE_SECONDS, final=True)
        own_loop = not self._workers.serving
        if own_loop and not self._workers.protected:
            await self.halt(halt)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINAL_SAVE_SECONDS):
                await self._workers.pause(msg.Pause())
                await self._write_checkpoint(msg.Save(rank=0, own_loop=own_loop))
                await self._snapshots.wait_for_save()
        if self.storage:
            await self.storage.flush(self._upload_seconds)
        await self.halt(halt)

    async def report_finished(self, finished: ev.WorkerFinished) -> None:
        """Report a worker's success once its files are safe, as the node is then released."""
        await self._client.output.flush(_FINAL_OUTPUT_SECONDS)
        if self.storage and (problem := await self.storage.flush_final(self._upload_seconds)):
            error = f"the job has finished, but its last files are not in S3: {problem.rstrip('.')}"
            generation, rank = finished.generation, finished.rank
            self._client.send(
                ev.WorkerFailed(generation=generation, rank=rank, how="state_lost", error=error)
            )
        else:
            self._client.send(finished)

    async def _write_checkpoint(self, command: msg.Save) -> None:
        assignment = self._workers.assignment
        if not command.own_loop:
            await self._workers.save(command)
        elif assignment and (command.snapshot_addresses or assignment.node_rank == 0):
            await self._snapshots.save(assignment.plan, command, self._report)
