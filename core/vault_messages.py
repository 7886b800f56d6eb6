"""What is said to a node's vault: a line of JSON, and after some requests or answers, raw bytes.

Between machines it goes over TLS, where each end proves that it has the job's vault key. A caller
on the vault's own machine sends `local_greeting` instead, and then speaks in the clear.
"""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from regrow.core import json_lines
from regrow.core.events import CheckpointSaved
from regrow.core.memory import Copy, Label, SetKey
from regrow.core.messages import GenerationPlan, Save, Vault
from regrow.core.model import Model

LONGEST_LINE = 2**28
# A peer that moves no byte for this long is given up. The controller finds a lost one sooner.
SILENCE_SECONDS = 60.0
# TCP_NODELAY, then SO_KEEPALIVE with its idle time, interval and count. A write has no time limit
# and a hold no traffic, so this is what ends them when a machine has vanished.
SOCKET_OPTIONS = ((6, 1, 1), (1, 9, 1), (6, 4, 10), (6, 5, 2), (6, 6, 5))


class Reserve(Model):
    """A buffer for a snapshot, which a worker of this node then writes in place."""

    kind: Literal["reserve"] = "reserve"
    label: Label
    size: int = Field(gt=0)
    keep: list[SetKey] | None
    optional: bool  # so `checkpoints.snapshot_memory` applies


class Commit(Model):
    """The snapshot is whole. With a buddy, a second answer says that it has arrived there."""

    kind: Literal["commit"] = "commit"
    id: int
    manifest: str
    buddy: Vault | None


class Put(Model):
    """From the ward's vault. The bytes follow the first answer, and get a second."""

    kind: Literal["put"] = "put"
    room: Reserve
    manifest: str


class Listing(Model):
    kind: Literal["listing"] = "listing"


class Hold(Model):
    """The set stays for as long as this connection does."""

    kind: Literal["hold"] = "hold"
    key: SetKey


class Describe(Model):
    kind: Literal["describe"] = "describe"
    id: int


class Read(Model):
    kind: Literal["read"] = "read"
    id: int
    spans: list[tuple[int, int]]  # each one's start and length


class ReadFile(Model):
    """Of a checkpoint that is only on this node's disk."""

    kind: Literal["read_file"] = "read_file"
    path: str
    start: int = 0
    length: int | None = None


class WritePart(Model):
    """One file of a checkpoint, if this node sees the folder."""

    kind: Literal["write_part"] = "write_part"
    source: Copy
    paths: list[str]
    folder: str
    name: str
    weights: list[str]  # the paths that must be finite


class WriteAll(Model):
    """A whole checkpoint, to this node's folder."""

    kind: Literal["write_all"] = "write_all"
    plan: GenerationPlan
    save: Save
    key: SetKey | None = None  # for a second copy. Otherwise it is of the newest set


def with_vault_key(request: WriteAll, key: str) -> WriteAll:
    return request.model_copy(update={"plan": request.plan.with_restore(vault_key=key)})


class Answer(Model):
    error: str | None = None
    id: int = 0
    path: str = ""  # of a buffer that is still to be written
    inode: int = 0
    buffers: list[int] = []  # the inodes of all that the vault has
    copies: list[tuple[int, Label]] = []
    manifest: str = ""
    length: int = 0
    cpu_seconds: float = 0.0
    saved: CheckpointSaved | None = None
    written: dict[str, Any] | None = None


Writing = WritePart | WriteAll
Request = Reserve | Commit | Put | Listing | Hold | Describe | Read | ReadFile | Writing
REQUEST: TypeAdapter[Request] = TypeAdapter(
    Annotated[Request, Field(discriminator="kind")], config=ConfigDict(defer_build=True)
)


def local_greeting(key: str) -> bytes:
    """It opens no vault from another machine, and does not give the key away."""
    return hashlib.sha256(f"local {key}".encode()).hexdigest().encode() + b"\n"


def server_name(key: str) -> str:
    """A TLS handshake shows it to all. It only takes a caller past the strangers who wait."""
    return hashlib.sha256(f"name {key}".encode()).hexdigest()[:32]


def line_of(message: Model) -> bytes:
    return json_lines.encode(message)


class Refused(OSError):
    """The vault is there, and has said no."""


def answer_in(line: bytes, vault: Vault) -> Answer:
    if not line.endswith(b"\n"):
        raise ConnectionError(f"{vault.node} is gone")
    if (answer := json_lines.decode(Answer, line)).error:
        raise Refused(f"{vault.node}: {answer.error}")
    return answer
