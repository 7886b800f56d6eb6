"""One worker process: how it is forked, and what the agent knows of it."""

import logging
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.workers.child_main import ChildSpec
from regrow.infra.agent.workers.fork_server import ChildProcess, ForkServer
from regrow.infra.agent.workers.launcher_relay import LauncherRelay, OutputChunk
from regrow.infra.agent.workers.scratch import NodeScratch

_LOG = logging.getLogger(__name__)


@dataclass
class WorkerProcess:
    """The agent's record of one worker."""

    child: ChildProcess
    local_rank: int
    forked_ahead: bool  # to load the script before it has a rank
    rank: int | None = None
    generation: int = 0
    began: float = field(default_factory=time.monotonic)
    serving: bool = False  # it has reached the `@regrow.resilient` function, and takes commands
    dismissed: bool = False
    protected: bool = False  # its own loop is, so it hands over its state before it is ended
    handed_over: msg.HandedOver | None = None
    # It has been told to leave its loop: at the end of a step, or even if it is past the loop.
    recalled: Literal["", "after a step", "now"] = ""
    ending: bool = False  # the agent has ended it, so its exit is no fault
    commands_sent: int = 0
    commands_done: int = 0
    commands_before_join: int = 0
    held_step: int | None = None
    fatal_error: ev.WorkerFailed | None = None  # reported just before it exits

    def send(self, command: msg.WorkerCommand) -> None:
        """Send a command that the worker acknowledges when it is next idle."""
        self.commands_sent += 1
        self.child.send(command)

    @property
    def takes_commands(self) -> bool:
        return self.serving and not self.dismissed and not self.child.exit_code.done()

    @property
    def can_be_killed(self) -> bool:
        """Whether a protected worker has handed over its state, and is wanted gone."""
        if not (self.handed_over and self.recalled):
            return False
        return self.recalled == "now" or not self.handed_over.exiting

    @property
    def on_standby(self) -> bool:
        return self.forked_ahead and not self.serving

    @property
    def is_leaving_last_generation(self) -> bool:
        return self.serving and self.commands_done < self.commands_before_join

    def output(self, lines: list[str]) -> msg.Output:
        """Label lines with this worker's current rank."""
        return msg.Output(lines=[(self.rank, line) for line in lines])


class WorkerFactory:
    """Forks workers with their environment, and routes their raw output and their log lines."""

    def __init__(
        self,
        fork_server: ForkServer,
        scratch: NodeScratch,
        relay: LauncherRelay | None,
        send_log: Callable[[msg.Output], None],
    ) -> None:
        self.secrets: dict[str, str] = {}
        self.log_level: str | None = None
        self.attempt = 0  # of the current generation
        self._fork_server = fork_server
        self._scratch = scratch
        self._relay = relay
        self._send_log = send_log
        self._successors: dict[int, tuple[ChildProcess, str | None]] = {}  # with their log levels

    def fork(
        self,
        generation: int,
        local_rank: int,
        environment: dict[str, str],
        *,
        standby: bool,
        huge_heap: bool,
        seed: str,
    ) -> WorkerProcess:
        """Fork a worker that runs the job's command."""
        _LOG.debug("Forking local rank %d%s", local_rank, " on standby" if standby else "")
        environment = self.secrets | self._scratch.variables(generation, local_rank) | environment
        child = self._take_successor(local_rank)
        spec = ChildSpec(
            environment=environment | self.launcher_variables(local_rank),
            imports=str(self._scratch.imports),
            local_rank=local_rank if self._relay else None,
            huge_heap=huge_heap,
            seed=seed,
            log_level=self.log_level,
        )
        if child:
            child.send(spec)
        else:
            child = self._fork_server.fork(spec, split_output=bool(self._relay))
        worker = WorkerProcess(child, local_rank, forked_ahead=standby)
        child.on_log_lines = lambda lines: self._send_log(worker.output(lines))
        if relay := self._relay:
            child.on_bytes = lambda stream, data: relay.send(
                OutputChunk(stream, self.attempt, local_rank, worker.rank or 0, data)
            )
        return worker

    def fork_successor(self, worker: WorkerProcess) -> None:
        """Fork the next worker of this local rank, which runs nothing until it is needed."""
        if worker.local_rank in self._successors or worker.ending or worker.child.exit_code.done():
            return
        pid = worker.child.pid.result()
        spec = ChildSpec(succeeds=pid, huge_heap=True, log_level=self.log_level)
        child = self._fork_server.fork(spec, split_output=bool(self._relay))
        self._successors[worker.local_rank] = child, self.log_level

    def _take_successor(self, local_rank: int) -> ChildProcess | None:
        child, log_level = self._successors.pop(local_rank, (None, None))
        if child and log_level == self.log_level and not child.exit_code.done():
            return child
        if child:
            child.signal(signal.SIGKILL)
        return None

    def launcher_variables(self, local_rank: int) -> dict[str, str]:
        """Return the further variables that torchrun would set, under `regrow launch`."""
        return self._relay.variables(self.attempt, local_rank) if self._relay else {}
