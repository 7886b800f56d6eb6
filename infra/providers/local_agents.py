"""Finds and ends the agents that run on this machine, by the pid files in their job's folder.

Local nodes have such files. So do those of `regrow launch` and of a shared cluster on one machine.
"""

import contextlib
import shutil
import signal
from pathlib import Path

import psutil

from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes

FORK_SERVER = "nursery"  # the stem of the fork server's pid file and log
_EXIT_SECONDS = 5.0
_ORPHAN_SAVE_SECONDS = 120.0


def agent_of(folder: JobFolder, node: str) -> psutil.Process | None:
    """Return the node's agent, if it is running on this machine."""
    return processes.read_pid_file(folder.nodes / f"{node}.pid")


def kernel_log_of(folder: JobFolder, node: str) -> Path:
    """Return the node's stand-in kernel log. The machine's own would implicate every node."""
    return folder.nodes / node / "kernel.log"


def has_nodes(folder: JobFolder) -> bool:
    """Whether any of the job's agents is running on this machine."""
    return any(agent_of(folder, node) for node in recorded_nodes(folder))


def end_orphans(folder: JobFolder, *, save: bool = True) -> int:
    """End the nodes that a killed controller left behind, and return how many there were."""
    agents = [agent for node in recorded_nodes(folder) if (agent := agent_of(folder, node))]
    if save:  # an agent with no controller takes SIGTERM to mean: save and exit
        processes.send_signal(
            (p for a in agents for p in processes.with_descendants(a)), signal.SIGCONT
        )
        processes.send_signal(agents, signal.SIGTERM)
        processes.wait_gone(agents, _ORPHAN_SAVE_SECONDS)
    end_all(folder)
    return len(agents)


def recorded_nodes(folder: JobFolder) -> list[str]:
    """Return the nodes that have a pid file."""
    return [path.stem for path in folder.nodes.glob("*.pid") if path.stem != FORK_SERVER]


def end_all(folder: JobFolder) -> None:
    """Kill all of the job's agents, and end the fork server."""
    nodes = recorded_nodes(folder)
    for node in nodes:
        end_node(folder, node)
    # It kills and reaps what the nodes left behind, and then exits by itself.
    if (fork_server := agent_of(folder, FORK_SERVER)) and nodes:
        processes.wait_gone([fork_server], _EXIT_SECONDS)
    end_node(folder, FORK_SERVER)


def end_node(folder: JobFolder, node: str) -> None:
    """Kill the node's processes, and delete its files."""
    if agent := agent_of(folder, node):
        processes.kill_tree(agent)
    (folder.nodes / f"{node}.pid").unlink(missing_ok=True)
    shutil.rmtree(folder.nodes / node, ignore_errors=True)
    # A healthy agent prints nothing, and a long job goes through thousands of them.
    if is_empty(log := folder.nodes / f"{node}.log"):
        log.unlink(missing_ok=True)


def is_empty(log: Path) -> bool:
    """Whether the log exists and holds nothing."""
    with contextlib.suppress(OSError):
        return not log.stat().st_size
    return False
