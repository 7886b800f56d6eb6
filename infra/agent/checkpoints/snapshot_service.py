"""The agent's part in the memory tier: its snapshot store, and the forks that write checkpoints."""

import asyncio
import time
from collections.abc import Callable

from regrow.core.checkpoint import snapshot_protocol
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.checkpoints.snapshot_server import SnapshotServer
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotStore
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.workers.child_main import ChildSpec
from regrow.infra.agent.workers.fork_server import ForkServer
from regrow.infra.state import identity

_POLL_SECONDS = 0.1
# With no controller, the agents learn that their time is up at about the same moment.
_FIRST_NODE_SECONDS = 20.0


class SnapshotService:
    """Runs a node's snapshot store and its server, and writes checkpoints from them on request."""

    def __init__(
        self,
        settings: AgentSettings,
        spec: JobSpec,
        template: ForkServer,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        self._template = template
        self._loop = asyncio.get_running_loop()

        def warn(problem: str) -> None:
            self._loop.call_soon_threadsafe(report, ev.Notice(reason=f"{settings.node} {problem}"))

        self.key = identity.snapshot_key(settings.controller.token)
        self._store = SnapshotStore(spec.checkpoints.snapshot_memory, warn)
        server = SnapshotServer(settings.node, settings.host, self.key, self._store, self._write)
        self.address = server.address

    async def save(
        self,
        plan: msg.GenerationPlan,
        save_request: msg.Save,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        """Writes the newest snapshots to a checkpoint, with no help from the workers.

        It is for an unprotected script, whose workers may have been ended in any way.
        """
        newest = max((label.key.step for _, label in self._store.listing()), default=0)
        if newest > save_request.saved_step:
            reply = await self._fork_writer(
                snapshot_protocol.WriteAll(plan=plan, save=save_request), report
            )
            if reply.error:
                report(ev.CheckpointFailed(step=newest, error=reply.error))
            elif reply.saved:
                report(reply.saved)

    async def wait_for_save(self) -> None:
        """Waits while rank 0 writes a sharded model's checkpoint from every node's memory."""
        store, deadline = self._store, time.monotonic() + _FIRST_NODE_SECONDS
        keys = [label.key for _, label in store.listing() if label.sharded]
        while store.is_pinned or (
            keys and store.last_pinned != max(keys) and time.monotonic() < deadline
        ):
            await asyncio.sleep(_POLL_SECONDS)

    def _write(self, request: snapshot_protocol.WriteRequest) -> snapshot_protocol.SnapshotReply:
        return asyncio.run_coroutine_threadsafe(self._fork_writer(request), self._loop).result()

    async def _fork_writer(
        self,
        request: snapshot_protocol.WriteRequest,
        report: Callable[[ev.AgentReport], None] = lambda _: None,
    ) -> snapshot_protocol.SnapshotReply:
        """In the agent the write could hold up the heartbeats, and in a worker the steps."""
        if isinstance(request, snapshot_protocol.WriteAll):  # the key is not sent with it
            request = snapshot_protocol.with_snapshot_key(request, self.key)
        child = self._template.fork(ChildSpec(shard_writer=True))
        replies: list[msg.WorkerMessage] = []
        child.on_message = lambda one: (
            report(one) if isinstance(one, ev.AgentReport) else replies.append(one)
        )
        child.send(msg.ChildPayload(key=self.key, text=request.model_dump_json()))
        code = await child.exit_code
        if replies and isinstance(replies[0], msg.ChildPayload):
            return snapshot_protocol.SnapshotReply.model_validate_json(replies[0].text)
        return snapshot_protocol.SnapshotReply(
            error=" ".join([f"its writer ended with {code}", *list(child.tail)[-1:]])
        )
