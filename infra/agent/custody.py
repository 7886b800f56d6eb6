"""The agent's part in the memory tier: its snapshot store, and the forks that write checkpoints."""

import asyncio
import time
from collections.abc import Callable

from regrow.core import events as ev
from regrow.core import messages as msg
from regrow.core import vault_messages as protocol
from regrow.core.spec import JobSpec
from regrow.infra import identity
from regrow.infra.agent.children import Template
from regrow.infra.agent.runner import Errand
from regrow.infra.agent.settings import Settings
from regrow.infra.agent.vault import Slots
from regrow.infra.agent.vault_server import VaultServer

_POLL_SECONDS = 0.1
# With no controller, the agents learn that their time is up at about the same moment.
_FIRST_NODE_SECONDS = 20.0


class Custody:
    """Runs a node's snapshot store and its server, and writes checkpoints from them on request."""

    def __init__(
        self,
        settings: Settings,
        spec: JobSpec,
        template: Template,
        report: Callable[[ev.Report], None],
    ) -> None:
        self._template = template
        self._loop = asyncio.get_running_loop()

        def warn(problem: str) -> None:
            self._loop.call_soon_threadsafe(report, ev.Notice(reason=f"{settings.node} {problem}"))

        self.key = identity.snapshot_key(settings.dial.token)
        self._store = Slots(spec.checkpoints.snapshot_memory, warn)
        server = VaultServer(settings.node, settings.host, self.key, self._store, self._write)
        self.address = server.address

    async def save(
        self, plan: msg.GenerationPlan, save_request: msg.Save, report: Callable[[ev.Report], None]
    ) -> None:
        """Writes the newest snapshots to a checkpoint, with no help from the workers.

        It is for a script with its own loop, whose workers may have been ended in any way.
        """
        newest = max((label.key.step for _, label in self._store.listing()), default=0)
        if newest > save_request.saved_step:
            reply = await self._fork_writer(protocol.WriteAll(plan=plan, save=save_request), report)
            if reply.error:
                report(ev.CheckpointFailed(step=newest, error=reply.error))
            elif reply.saved:
                report(reply.saved)

    async def outlast_save(self) -> None:
        """Waits while rank 0 writes a sharded model's checkpoint from every node's memory."""
        store, deadline = self._store, time.monotonic() + _FIRST_NODE_SECONDS
        keys = [label.key for _, label in store.listing() if label.sharded]
        while store.is_pinned or (
            keys and store.last_pinned != max(keys) and time.monotonic() < deadline
        ):
            await asyncio.sleep(_POLL_SECONDS)

    def _write(self, request: protocol.Writing) -> protocol.Answer:
        return asyncio.run_coroutine_threadsafe(self._fork_writer(request), self._loop).result()

    async def _fork_writer(
        self, request: protocol.Writing, report: Callable[[ev.Report], None] = lambda _: None
    ) -> protocol.Answer:
        """In the agent the write could hold up the heartbeats, and in a worker the steps."""
        if isinstance(request, protocol.WriteAll):  # the key is not sent with it
            request = protocol.with_vault_key(request, self.key)
        child = self._template.fork(Errand(scribe=True))
        replies: list[msg.WorkerMessage] = []
        child.on_message = lambda one: (
            report(one) if isinstance(one, ev.Report) else replies.append(one)
        )
        child.send(msg.Dictation(key=self.key, text=request.model_dump_json()))
        code = await child.exit_code
        if replies and isinstance(replies[0], msg.Dictation):
            return protocol.Answer.model_validate_json(replies[0].text)
        return protocol.Answer(
            error=" ".join([f"its writer ended with {code}", *list(child.tail)[-1:]])
        )
