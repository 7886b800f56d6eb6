"""The command of a node's container. It stays as process 1, and its child becomes the agent."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.providers.base import OUTPUT_URL_VARIABLE
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.providers.kubernetes_pods import (
    CONFIG_VARIABLE,
    NODE_VARIABLE,
    TOKEN_VARIABLE,
    container_of,
)
from regrow.infra.agent.startup import join
from regrow.infra.providers.kubernetes.node_config import PodNodeConfig
from regrow.infra.storage import ownership
from regrow.infra.storage.folder_checkpoints import FolderCheckpointStore

_SHELL_SIGNAL_BASE = 128


def _supervise(agent: int) -> NoReturn:
    """Process 1 inherits every orphan, and gets no signal for which it has no handler."""
    forwarded = []

    def forward(number: int, _: object) -> None:
        forwarded.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, number)

    signal.signal(signal.SIGTERM, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while (ended := os.wait())[0] != agent:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    # An agent that found no controller has failed, and only then is the end of its log kept.
    sys.exit(_SHELL_SIGNAL_BASE - code if code < 0 else code or int(not forwarded))


def check_store(spec: JobSpec) -> None:
    """Prepare and check the checkpoint folder from the pod, as the controller may not see it."""
    if is_s3(spec.checkpoints.path):
        return
    store = FolderCheckpointStore(Path(str(spec.checkpoints.path)))
    store.require_writable()
    if (owner := store.contents().job) not in (None, spec.name):
        raise BadInput(
            f"checkpoints.path: {spec.checkpoints.path} holds checkpoints of the job {owner}, and "
            "two jobs would delete each other's. Name another folder."
        )
    ownership.acquire_from_pod(spec)


def prepare_pooled_job(spec: JobSpec, url: str | None, scratch: Path) -> JobSpec:
    """Check a submitted job's checkpoint folder. Its code is in the image, so there is no `url`."""
    check_store(spec)
    return spec


def _become_agent() -> NoReturn:
    token, node = os.environ.pop(TOKEN_VARIABLE), os.environ.pop(NODE_VARIABLE)
    try:
        config = PodNodeConfig.model_validate_json(os.environ.pop(CONFIG_VARIABLE))
    except ValidationError:
        raise BadInput(
            "the image's release of Regrow cannot read this job. Install the controller's there."
        ) from None
    spec = config.spec
    check_store(spec)
    if config.output_store:
        os.environ[OUTPUT_URL_VARIABLE] = config.output_store
    if not container_of(spec).get("workingDir"):
        with contextlib.suppress(OSError):  # it is the controller's, and may not be here
            os.chdir(spec.workdir)
    controller = ControllerEndpoint(
        url=config.url, certificate=config.certificate, token=token, epoch=config.epoch
    )
    join(node, controller, spec, Path(tempfile.mkdtemp(prefix="regrow-")))


def main() -> NoReturn:
    """Fork the agent, and stay as process 1 until it exits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if agent := os.fork():
        _supervise(agent)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        _become_agent()
    except (BadInput, OSError) as error:
        sys.exit(f"regrow: {error}")


if __name__ == "__main__":
    main()
