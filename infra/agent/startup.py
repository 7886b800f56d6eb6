"""The last steps in starting a node: run the job's `setup`, and become the agent."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import psutil

from regrow.core.common.units import format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.common.settings import RANK_VARIABLES, WORKER_DEFAULTS, AgentSettings
from regrow.infra.system import network, processes

_NOT_PASSED_ON = ("_", "SHLVL", "OLDPWD", *RANK_VARIABLES)
_LOG = logging.getLogger(__name__)


def join(node: str, controller: ControllerEndpoint, spec: JobSpec, scratch: Path) -> NoReturn:
    """Run `setup` and exec the agent, on a node that has the libraries and the code's folder.

    The workers get the variables that `setup` sets, and start in the folder where it ends.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("regrow: the node was given back"))
    environment = {k: v for k, v in os.environ.items() if k not in RANK_VARIABLES} | spec.env
    folder = str(Path.cwd())
    if spec.setup:
        environment = _after_setup(spec.setup, environment, spec.recovery.join_timeout)
        folder = environment.get("PWD", folder)
    become_agent(
        node, controller, spec.model_copy(update={"workdir": folder}), scratch, environment
    )


def _after_setup(setup: str, environment: dict[str, str], limit: float) -> dict[str, str]:
    with os.fdopen(os.memfd_create("variables"), "rb") as variables_file:
        dump = f"command -p env -0 >&{variables_file.fileno()}"
        # The trap is for a script that exits early, and the last line for one with its own trap.
        last = f'{{ set -- $?; set +x; }} 2>/dev/null; {dump}; exit "$1"'
        script = f"trap '{dump}' EXIT; set -a\n{setup}\n\n{last}"
        run("setup", ["bash", "-ec", script], ".", environment, limit, variables_file.fileno())
        variables_file.seek(0)
        pairs = [
            os.fsdecode(one).partition("=") for one in variables_file.read().split(b"\0") if one
        ]
    if not pairs:
        _LOG.warning(
            "regrow: `setup` ended in `exec`, or in `exit` under its own trap, so the workers get "
            "neither its variables nor its folder"
        )
        return environment
    return {name: value for name, _, value in pairs if name not in _NOT_PASSED_ON}


def run(
    what: str, argv: list[str], folder: str, variables: dict[str, str], limit: float, *keep: int
) -> None:
    """Run a start-up command, and exit with a message if it fails or takes over `limit` seconds."""
    process = psutil.Popen(argv, cwd=folder, env=variables, stdin=subprocess.DEVNULL, pass_fds=keep)
    try:
        code = process.wait(limit)
    except BaseException as error:
        processes.kill_tree(process)
        if isinstance(error, psutil.TimeoutExpired):
            sys.exit(f"regrow: `{what}` took over {format_seconds(limit)} (recovery.join_timeout)")
        raise
    if code:
        sys.exit(f"regrow: `{what}` exited with code {code}")


def become_agent(
    node: str,
    controller: ControllerEndpoint,
    spec: JobSpec,
    scratch: Path,
    environment: Mapping[str, str],
) -> NoReturn:
    """Replace this process with the node's agent."""
    host = network.address_towards(str(urlsplit(controller.url).hostname))
    kernel_log = spec.health.kernel_log or "/dev/kmsg"
    settings = AgentSettings(
        node=node, host=host, controller=controller, scratch=str(scratch), kernel_log=kernel_log
    )
    # A new interpreter, as `setup` may have changed the libraries. The token stays in memory.
    settings_file = os.memfd_create("settings", 0)
    os.write(settings_file, f"{settings.model_dump_json()}\n{spec.model_dump_json()}".encode())
    os.chdir(spec.workdir)
    agent = [sys.executable, "-P", "-u", "-m", "regrow.infra.agent", str(settings_file)]
    os.execve(agent[0], agent, {**WORKER_DEFAULTS, **network.socket_names(host), **environment})
