"""Prepares a child of a shared cluster's agent to be the agent of one job."""

import os
import socket
from importlib import import_module
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.protocol import json_lines
from regrow.core.protocol import messages as msg
from regrow.infra.agent import startup
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.system import processes


def prepare(link: int) -> tuple[AgentSettings, JobSpec]:
    """Read the job from the parent, get its code, and return what its agent starts with.

    If the job needs a new interpreter, this execs the agent and does not return.
    """
    with socket.socket(fileno=link) as connection, connection.makefile("rb") as lines:
        first, _, second = json_lines.decode(msg.ChildPayload, lines.readline()).key.partition("\n")
    settings, command = (
        AgentSettings.model_validate_json(first),
        msg.StartJobAgent.model_validate_json(second),
    )
    os.setsid()
    (scratch := Path(settings.scratch)).mkdir(parents=True, exist_ok=True)
    if command.folder:  # where `regrow fault` looks
        processes.write_pid_file(Path(command.folder, f"{command.node}.pid"), os.getpid())
        Path(settings.kernel_log).touch()
    try:
        spec = _prepare_for_provider(command, scratch)
    except BadInput as error:
        raise SystemExit(str(error)) from None
    _enter(spec.workdir, must=spec.provider.traits.code != "in_image")
    health = spec.health.model_copy(update={"kernel_log": settings.kernel_log})
    setup = spec.setup if spec.own_machines else None
    spec = spec.model_copy(update={"workdir": str(Path.cwd()), "health": health, "setup": setup})
    # The libraries that are loaded have read their variables, and `setup` may replace them.
    if setup or any(os.environ.get(name) != value for name, value in spec.env.items()):
        startup.join(command.node, command.controller, spec, scratch)
    return settings, spec


def _enter(workdir: str, *, must: bool) -> None:
    """Change to the job's workdir. In a pod it may be missing, as the code is in the image."""
    try:
        os.chdir(workdir)
    except OSError as error:
        if must:
            raise SystemExit(
                f"cannot enter the job's workdir {workdir}: {error.strerror}"
            ) from None


def _prepare_for_provider(command: msg.StartJobAgent, scratch: Path) -> JobSpec:
    """Do what a job's own node does as it starts.

    The provider's module is imported by name, as only a node on AWS may load boto3.
    """
    spec = command.spec
    if module := spec.provider.pool_node_module:
        spec = import_module(module).prepare_pooled_job(spec, command.code, scratch)
    return spec
