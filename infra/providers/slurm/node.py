"""The program that Slurm runs on a node. It waits for its config, runs the agent and cleans up."""

import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

from regrow.infra.agent.startup import join
from regrow.infra.providers.slurm.node_config import NodeConfigFile, SlurmNodeConfig
from regrow.infra.system import processes

_POLL_SECONDS = 1.0
_CONFIG_TIMEOUT_SECONDS = 300.0
# `sbatch --signal` sends one of these to every process of the node.
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_AWAITED = (signal.SIGCHLD, signal.SIGTERM, *_WARNINGS)


def main(config_file: NodeConfigFile) -> int:
    """Run the node, and return its exit code."""
    config = _await_config(config_file)
    processes.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    with tempfile.TemporaryDirectory(prefix="regrow-node-", ignore_cleanup_errors=True) as scratch:
        if not (agent := os.fork()):
            _become_agent(config, Path(scratch))
        try:
            return _supervise(agent, config_file)
        finally:
            processes.kill_children()


def _await_config(config_file: NodeConfigFile) -> SlurmNodeConfig:
    deadline = time.monotonic() + _CONFIG_TIMEOUT_SECONDS
    while not (config := config_file.read()):
        if config_file.revoked:
            sys.exit("regrow: the node was given back")
        if time.monotonic() > deadline:
            sys.exit(f"regrow: no controller has answered in {config_file.path}")
        time.sleep(_POLL_SECONDS / 4)
    if config.slurm_job != os.environ.get("SLURM_JOB_ID"):
        sys.exit(f"regrow: {config.node} is Slurm job {config.slurm_job}")
    return config


def _become_agent(config: SlurmNodeConfig, scratch: Path) -> NoReturn:
    try:
        for number in _WARNINGS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        os.chdir(config.spec.workdir)
        join(config.node, config.controller, config.spec, scratch)
    except SystemExit as reason:
        print(reason, file=sys.stderr, flush=True)
    except OSError as error:
        print(f"regrow: the node cannot start: {error}", file=sys.stderr, flush=True)
    except BaseException:  # noqa: BLE001 - a fork must not return into its parent's work
        traceback.print_exc()
    os._exit(1)


def _supervise(agent: int, config_file: NodeConfigFile) -> int:
    """Pass signals on to the agent. Revoking the config ends a node even without slurmctld."""
    while not config_file.revoked:
        received = signal.sigtimedwait(_AWAITED, _POLL_SECONDS)
        if received and received.si_signo != signal.SIGCHLD:
            os.kill(agent, signal.SIGTERM)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == agent:
                return int(ended[1] != 0)
    return 0


if __name__ == "__main__":
    sys.exit(main(NodeConfigFile(Path(sys.argv[1]))))
