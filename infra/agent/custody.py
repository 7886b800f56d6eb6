"""The agent's part in the memory tier: its vault, and the forks that write checkpoints from it."""

import asyncio
import time
from collections.abc import Callable

from regrow.core import events as ev
from regrow.core import messages as msg
from regrow.core import vault_messages as vm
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

        self.key = identity.vault_key(settings.dial.token)
        self._slots = Slots(spec.checkpoints.snapshot_memory, warn)
        server = VaultServer(settings.node, settings.host, self.key, self._slots, self._write)
        self.address = server.address

    async def save(
        self, plan: msg.GenerationPlan, order: msg.Save, report: Callable[[ev.Report], None]
    ) -> None:
        """For a script with its own loop, whose workers may have been ended in any way."""
        newest = max((label.key.step for _, label in self._slots.listing()), default=0)
        if newest > order.saved_step:
            answer = await self._fork_scribe(vm.WriteAll(plan=plan, save=order), report)
            if answer.error:
                report(ev.CheckpointFailed(step=newest, error=answer.error))
            elif answer.saved:
                report(answer.saved)

    async def outlast_save(self) -> None:
        """Rank 0 is about to write a sharded model's checkpoint from every node's memory."""
        slots, deadline = self._slots, time.monotonic() + _FIRST_NODE_SECONDS
        keys = [label.key for _, label in slots.listing() if label.sharded]
        while slots.is_held or (
            keys and slots.last_held != max(keys) and time.monotonic() < deadline
        ):
            await asyncio.sleep(_POLL_SECONDS)

    def _write(self, request: vm.Writing) -> vm.Answer:
        return asyncio.run_coroutine_threadsafe(self._fork_scribe(request), self._loop).result()

    async def _fork_scribe(
        self, request: vm.Writing, report: Callable[[ev.Report], None] = lambda _: None
    ) -> vm.Answer:
        """In the agent it could hold up the heartbeats, and in a worker the steps."""
        if isinstance(request, vm.WriteAll):  # which comes without it
            request = vm.with_vault_key(request, self.key)
        child = self._template.fork(Errand(scribe=True))
        heard: list[msg.WorkerMessage] = []
        child.on_message = lambda one: (
            report(one) if isinstance(one, ev.Report) else heard.append(one)
        )
        child.send(msg.Dictation(key=self.key, text=request.model_dump_json()))
        code = await child.exit_code
        if heard and isinstance(heard[0], msg.Dictation):
            return vm.Answer.model_validate_json(heard[0].text)
        return vm.Answer(error=" ".join([f"its writer ended with {code}", *list(child.tail)[-1:]]))
