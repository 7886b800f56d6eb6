"""Runs a job's own agent as a child of the agent of a shared cluster's node."""

import asyncio
import contextlib
import shutil
import signal
from pathlib import Path

import psutil

from regrow.core.common.text import one_line
from regrow.core.protocol import messages as msg
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.workers.child_main import ChildSpec
from regrow.infra.agent.workers.fork_server import ChildProcess, ForkServer
from regrow.infra.system import processes

_MAX_QUOTE = 300


class JobAgentRunner:
    """Starts and evicts the agent of the job to which the governor has granted this node."""

    def __init__(self, fork_server: ForkServer, settings: AgentSettings) -> None:
        self._fork_server = fork_server
        self._settings = settings
        self._binding = ""
        self._agent: ChildProcess | None = None
        self._files: list[Path] = []
        self._lock = asyncio.Lock()

    @property
    def is_running(self) -> bool:
        return self._agent is not None and not self._agent.exit_code.done()

    async def run(self, command: msg.StartJobAgent) -> msg.Reply:
        """Start the job's agent unless it is running, and return when it has ended."""
        async with self._lock:
            if command.binding != self._binding:
                await self._evict(0)
                self._binding, self._agent = command.binding, self._start(command)
            agent = self._agent
        if not agent:
            return msg.Reply(error="was taken back")
        code = await asyncio.shield(agent.exit_code)
        last_line = f": {one_line(agent.tail[-1], _MAX_QUOTE)}" if agent.tail else ""
        return msg.Reply(error=f"has lost its agent, which ended with {code}{last_line}")

    def _start(self, command: msg.StartJobAgent) -> ChildProcess:
        folder = Path(command.folder or self._settings.scratch)
        self._files = [folder / command.node, folder / f"{command.node}.pid"]
        own = self._settings
        settings = AgentSettings(
            node=command.node,
            host=own.host,
            controller=command.controller,
            scratch=str(self._files[0]),
            kernel_log=str(self._files[0] / "kernel.log") if command.folder else own.kernel_log,
        )
        # Sent after the fork, so that the next job's agent cannot inherit this one's token.
        child = self._fork_server.fork(ChildSpec(job_agent=True))
        text = f"{settings.model_dump_json()}\n{command.model_dump_json()}"
        child.send(msg.ChildPayload(key=text, text=""))
        name = f"{command.spec.name} {command.node}"
        child.on_lines = lambda lines: print(*(f"[{name}] {line}" for line in lines), sep="\n")
        return child

    async def evict(self, save_seconds: float) -> None:
        """Give the job's agent time to save, kill all that it started, and delete its files."""
        async with self._lock:
            await self._evict(save_seconds)

    async def _evict(self, save_seconds: float) -> None:
        """The job's snapshots are in its agent's memory, and go with it."""
        if (agent := self._agent) and save_seconds:
            agent.signal(signal.SIGTERM)
            await asyncio.wait([agent.exit_code], timeout=save_seconds)
        if agent and not agent.exit_code.done():
            with contextlib.suppress(psutil.Error):
                await asyncio.to_thread(processes.kill_tree, psutil.Process(await agent.pid))
            await asyncio.shield(agent.exit_code)
        if self._files:
            await asyncio.to_thread(shutil.rmtree, self._files[0], ignore_errors=True)
            self._files[1].unlink(missing_ok=True)
        self._agent, self._files = None, []
