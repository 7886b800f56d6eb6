"""The command of a node's container. It stays as process 1, and its child becomes the agent."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from regrow.core.errors import BadInput
from regrow.core.fields import is_s3
from regrow.core.kubernetes_pods import (
    NODE_VARIABLE,
    OUTPUT_VARIABLE,
    TICKET_VARIABLE,
    TOKEN_VARIABLE,
    container_of,
)
from regrow.core.spec import JobSpec
from regrow.infra import ownership
from regrow.infra.agent.joining import join
from regrow.infra.agent.settings import Dial
from regrow.infra.kubernetes.ticket import Ticket
from regrow.infra.stored import FolderCheckpointStore

_SHELL_SIGNAL_BASE = 128


def _stand_by(agent: int) -> NoReturn:
    """Process 1 inherits every orphan, and gets no signal for which it has no handler."""
    told = []

    def pass_on(number: int, _: object) -> None:
        told.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while (ended := os.wait())[0] != agent:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    # An agent that found no controller has failed, and only then are its last words kept.
    sys.exit(_SHELL_SIGNAL_BASE - code if code < 0 else code or int(not told))


def check_store(spec: JobSpec) -> None:
    """The controller may not see this folder."""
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
        ticket = Ticket.model_validate_json(os.environ.pop(TICKET_VARIABLE))
    except ValidationError:
        raise BadInput(
            "the image's release of Regrow cannot read this job. Install the controller's there."
        ) from None
    spec = ticket.spec
    check_store(spec)
    if ticket.output_store:
        os.environ[OUTPUT_VARIABLE] = ticket.output_store
    if not container_of(spec).get("workingDir"):
        with contextlib.suppress(OSError):  # it is the controller's, and may not be here
            os.chdir(spec.workdir)
    dial = Dial(url=ticket.url, certificate=ticket.certificate, token=token, epoch=ticket.epoch)
    join(node, dial, spec, Path(tempfile.mkdtemp(prefix="regrow-")))


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if agent := os.fork():
        _stand_by(agent)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        _become_agent()
    except (BadInput, OSError) as error:
        sys.exit(f"regrow: {error}")


if __name__ == "__main__":
    main()
