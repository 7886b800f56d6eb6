"""Reads the leader record (`post.json`), from which an agent learns of a new controller."""

import contextlib
import os
from pathlib import Path

from pydantic import ValidationError

from regrow.core.common.model import Model
from regrow.core.protocol.messages import ControllerEndpoint


class _Identity(Model):
    certificate: str


class Leader(Model):
    """The part of the leader record that an agent needs."""

    url: str
    term: int
    identity: _Identity


def read(controller: ControllerEndpoint) -> Leader | None:
    """Return the controller that leads this node's run, or None if no record names that run."""
    assert controller.post
    path = Path(controller.post)
    with contextlib.suppress(OSError, ValidationError):
        os.close(os.open(path.parent, os.O_RDONLY))  # or NFS may show the old file for a minute
        leader = Leader.model_validate_json(path.read_bytes())
        return leader if leader.identity.certificate == controller.certificate else None
    return None
