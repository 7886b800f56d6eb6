"""A Slurm node's config: a file in the shared home that only its owner can read.

It is empty while the node is pending, then holds the config with the token, and at last the word
`revoked`. It is changed in place and opened for each read, because NFS revalidates a file as it is
opened, whereas a new name can stay unseen for a minute.
"""

import contextlib
import os
from pathlib import Path

from pydantic import ConfigDict, Field, ValidationError

from regrow.core.common.model import Model
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.state.home import JobFolder

_REVOKED = b"revoked\n"


class SlurmNodeConfig(Model):
    """What a Slurm node needs in order to start its agent."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    slurm_job: str  # a second job for the same node must not take its name
    host: str
    in_allocation: bool = False  # that job is then not the node's own, to be cancelled with it
    node: str
    controller: ControllerEndpoint = Field(validation_alias="dial", serialization_alias="dial")
    spec: JobSpec


class NodeConfigFile:
    """The file through which the controller configures one node, and later tells it to exit."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, folder: JobFolder, node: str) -> "NodeConfigFile":
        """Return this node's file."""
        return cls(folder.nodes / f"{node}.ticket")

    @classmethod
    def all(cls, folder: JobFolder) -> list["NodeConfigFile"]:
        """Return the files of all of the job's nodes."""
        return [cls(path) for path in folder.nodes.glob("*.ticket")]

    def write(self, config: SlurmNodeConfig | None) -> None:
        """Write the config, or an empty file for a node that is still pending."""
        self._put(config.model_dump_json().encode() if config else b"", os.O_CREAT)

    def revoke(self) -> None:
        """Tell the node to exit."""
        with contextlib.suppress(OSError):  # Slurm ends the node too
            self._put(_REVOKED)

    def _put(self, content: bytes, flags: int = 0) -> None:
        with os.fdopen(os.open(self.path, os.O_WRONLY | flags, 0o600), "wb") as file:
            file.write(content)
            file.truncate()

    def read(self) -> SlurmNodeConfig | None:
        """Return the config, or None if the node is pending or revoked."""
        with contextlib.suppress(OSError, ValidationError):
            return SlurmNodeConfig.model_validate_json(self.path.read_bytes())
        return None

    @property
    def revoked(self) -> bool:
        """Whether the node must exit. A read error says nothing, as the file server may be down."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            return file.read(len(_REVOKED)) == _REVOKED
        return False
