"""The first moments of a job's agent on a node of a shared cluster's pool."""

import os
import socket
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from regrow.core import json_lines
from regrow.core import messages as msg
from regrow.core.errors import BadInput
from regrow.core.spec import JobSpec
from regrow.infra import processes
from regrow.infra.agent import joining, preload
from regrow.infra.agent.main import run_agent
from regrow.infra.agent.settings import Settings


def move_in(link: int) -> NoReturn:
    with socket.socket(fileno=link) as heard, heard.makefile("rb") as lines:
        first, _, second = json_lines.decode(msg.Dictation, lines.readline()).key.partition("\n")
    settings, order = Settings.model_validate_json(first), msg.Lodge.model_validate_json(second)
    os.setsid()
    (scratch := Path(settings.scratch)).mkdir(parents=True, exist_ok=True)
    if order.folder:  # where `regrow fault` looks
        processes.remember(Path(order.folder, f"{order.node}.pid"), os.getpid())
        Path(settings.kernel_log).touch()
    try:
        spec = _prepare(order, scratch)
    except BadInput as error:
        raise SystemExit(str(error)) from None
    _enter(spec.workdir, must=spec.provider.traits.code != "in_image")
    health = spec.health.model_copy(update={"kernel_log": settings.kernel_log})
    setup = spec.setup if spec.own_machines else None
    spec = spec.model_copy(update={"workdir": str(Path.cwd()), "health": health, "setup": setup})
    # The libraries that are loaded have read their variables, and `setup` may replace them.
    if setup or any(os.environ.get(name) != value for name, value in spec.env.items()):
        joining.join(order.node, order.dial, spec, scratch)
    run_agent(settings, spec, preload.preload(spec))


def _enter(workdir: str, *, must: bool) -> None:
    """In a pod, the code may be in the image."""
    try:
        os.chdir(workdir)
    except OSError as error:
        if must:
            raise SystemExit(
                f"cannot enter the job's workdir {workdir}: {error.strerror}"
            ) from None


def _prepare(order: msg.Lodge, scratch: Path) -> JobSpec:
    """What a job's own node does as it starts. By name, as only a node on AWS may load boto3."""
    spec = order.spec
    if module := spec.provider.pool_node_module:
        spec = import_module(module).prepare_pooled_job(spec, order.code, scratch)
    return spec
