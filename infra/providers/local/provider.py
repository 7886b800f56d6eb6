"""The `local` provider: each node is an agent in a process group of its own on this machine."""

import contextlib
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count, whole_number
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.common.settings import RANK_VARIABLES, WORKER_DEFAULTS, AgentSettings
from regrow.infra.providers.base import LaunchEvent, ProviderError, ProviderPlugin
from regrow.infra.providers.fork_client import AgentForkClient
from regrow.infra.providers.local_agents import (
    FORK_SERVER,
    agent_of,
    end_all,
    end_node,
    has_nodes,
    is_empty,
    kernel_log_of,
    recorded_nodes,
)
from regrow.infra.state.home import JobFolder
from regrow.infra.system import files, processes

_DEFAULTS = WORKER_DEFAULTS | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def read_capacity(path: Path) -> int:
    """Read the number of nodes that `provider.capacity_file` allows."""
    number = whole_number(files.read_text(path, "the capacity file"))
    if number is None or number < 0:
        raise BadInput(f"{path} must hold a number of nodes, such as 4.")
    return number


def _end_unrecorded(folder: JobFolder) -> None:
    """A controller may have died while it was starting a node, which no successor would know."""
    if fork_server := agent_of(folder, FORK_SERVER):
        agents = [agent_of(folder, node) for node in recorded_nodes(folder)]
        with contextlib.suppress(psutil.NoSuchProcess):
            children = fork_server.children()
            orphans = [child for child in children if child not in agents]
            for process in orphans if len(orphans) < len(children) else [fork_server]:
                processes.kill_tree(process)


def _end_workers(folder: JobFolder, node: str) -> None:
    """They are the children of the agent's template."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for template in agent.children() if (agent := agent_of(folder, node)) else ():
            for worker in template.children():
                threading.Thread(target=processes.kill_tree, args=[worker], daemon=True).start()


class LocalProvider:
    """Forks a job's agents from one fork server that has torch loaded."""

    controller_host = "127.0.0.1"
    poll_seconds = 0.5

    def __init__(self, spec: JobSpec, folder: JobFolder, environment: Mapping[str, str]) -> None:
        self._spec = spec
        self._folder = folder
        inherited = {k: v for k, v in environment.items() if k not in RANK_VARIABLES}
        self._environment = _DEFAULTS | inherited | spec.env
        self._slots: dict[str, int] = {}  # the nodes that are not released, and their GPU shares
        self._acquired: set[str] = set()
        self._delayed: set[str] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._capacity = 0.0 if getattr(spec.provider, "capacity_file", None) else math.inf
        _end_unrecorded(folder)
        self._start_fork_server()  # it loads torch while Prefect starts

    def acquire(self, nodes: Sequence[str], controller: ControllerEndpoint) -> list[LaunchEvent]:
        events: list[LaunchEvent] = []
        self._read_capacity()
        for node in nodes:
            if node in self._acquired or len(self.running()) < self._capacity:
                self._start(node, controller)
                if node in self._delayed:
                    self._delayed.remove(node)
                    events.append(
                        ev.NodeLaunched(node=node, machine="", detail="there is room now")
                    )
            else:
                self._delayed.add(node)
                room = f"room for {count(int(self._capacity), 'node')} (provider.capacity_file)"
                events.append(ev.NodeDelayed(node=node, reason=f"this machine has {room}"))
        return events

    def adopt(self, machines: Mapping[str, str | None], controller: ControllerEndpoint) -> None:
        # One with no pid file was never started, or has been ended as an orphan.
        for node in machines.keys() & recorded_nodes(self._folder):
            with contextlib.suppress(OSError, ValueError):  # it was being released
                self._slots[node] = int((self._folder.nodes / node / "slot").read_text())
                self._acquired.add(node)

    def _read_capacity(self) -> None:
        """The last number stands while the file is being rewritten."""
        if path := getattr(self._spec.provider, "capacity_file", None):
            with contextlib.suppress(BadInput):
                self._capacity = read_capacity(Path(path))

    def _start(self, node: str, controller: ControllerEndpoint) -> None:
        with self._lock:
            if node in self._acquired or self._closed:
                return
            if self._fork_server.process.poll() is not None:
                self._fork_server.close()
                self._start_fork_server()
            taken = {self._slots[one] for one in self.running()}
            slot = min(set(range(len(taken) + 1)) - taken)
            try:
                pid = self._fork_agent(node, controller, slot)
            except OSError as error:
                log = self.log_of(FORK_SERVER)
                raise ProviderError(f"could not be started ({error}); see {log}") from error
            processes.write_pid_file(self._folder.nodes / f"{node}.pid", pid)
            self._acquired.add(node)
            self._slots[node] = slot

    def running(self) -> set[str]:
        return {node for node in list(self._slots) if agent_of(self._folder, node)}

    def log_of(self, node: str) -> str:
        """Return the path of the file that holds the node's output."""
        return str(self._folder.nodes / f"{node}.log")

    def why_gone(self, node: str) -> str:
        log = self.log_of(node)
        return "it printed nothing" if is_empty(Path(log)) else f"see {log}"

    def poll_status(self) -> ProviderStatus:
        return ProviderStatus()

    def reboot(self, node: str) -> bool:
        return False

    def end_workers(self, node: str) -> None:
        threading.Thread(target=_end_workers, args=[self._folder, node], daemon=True).start()

    def replace(self, nodes: Sequence[str]) -> None:
        self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            end_node(self._folder, node)
            with self._lock:
                self._slots.pop(node, None)

    def close(self) -> None:
        self._closed = True
        self._fork_server.interrupt()
        with self._lock:
            end_all(self._folder)
            self._fork_server.close()

    def _start_fork_server(self) -> None:
        log = Path(self.log_of(FORK_SERVER))
        self._fork_server = AgentForkClient(
            self._folder.spec, self._spec.workdir, self._environment, log=log
        )
        processes.write_pid_file(
            self._folder.nodes / f"{FORK_SERVER}.pid", self._fork_server.process.pid
        )

    def _fork_agent(self, node: str, controller: ControllerEndpoint, slot: int) -> int:
        settings = AgentSettings(
            node=node,
            host="127.0.0.1",
            controller=controller,
            scratch=str(self._folder.nodes / node),
            kernel_log=str(kernel_log_of(self._folder, node)),
            slot=slot,
        )
        Path(settings.scratch).mkdir(exist_ok=True)
        Path(settings.kernel_log).touch()
        Path(settings.scratch, "slot").write_text(str(slot))
        return self._fork_server.fork(settings, Path(self.log_of(node)))


PLUGIN = ProviderPlugin(
    open=lambda spec, folder, _, environment: LocalProvider(spec, folder, environment),
    check_file=lambda _, path: read_capacity(path),
    has_nodes=has_nodes,
)
