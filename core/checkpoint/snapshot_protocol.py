"""The protocol of a node's snapshot store: a line of JSON, and after some lines, raw bytes.

Between machines it goes over TLS, where each end proves that it has the job's snapshot key. A
client on the store's own machine sends `local_greeting` instead, and then uses no encryption.
"""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from regrow.core.checkpoint.snapshot_policy import SnapshotCopy, SnapshotLabel, SnapshotSetKey
from regrow.core.common.model import Model
from regrow.core.job.events import CheckpointSaved
from regrow.core.protocol import json_lines
from regrow.core.protocol.messages import GenerationPlan, Save, SnapshotAddress

MAX_LINE_BYTES = 2**28
# A peer that moves no byte for this long is given up. The controller finds a lost one sooner.
IDLE_TIMEOUT_SECONDS = 60.0
# TCP_NODELAY, then SO_KEEPALIVE with its idle time, interval and count. A write has no time limit
# and a pin no traffic, so this is what ends them when a machine has vanished.
SOCKET_OPTIONS = ((6, 1, 1), (1, 9, 1), (6, 4, 10), (6, 5, 2), (6, 6, 5))


class Reserve(Model):
    """Asks for a buffer for a snapshot, which a worker of this node then writes in place."""

    kind: Literal["reserve"] = "reserve"
    label: SnapshotLabel
    size: int = Field(gt=0)
    keep: list[SnapshotSetKey] | None
    optional: bool  # so `checkpoints.snapshot_memory` applies


class Commit(Model):
    """Marks a snapshot as written. With a buddy, a second reply says that it has arrived there."""

    kind: Literal["commit"] = "commit"
    id: int
    manifest: str
    buddy: SnapshotAddress | None


class Put(Model):
    """Copies a snapshot to the buddy. The bytes follow the first reply, and get a second."""

    kind: Literal["put"] = "put"
    reserve: Reserve
    manifest: str


class ListSnapshots(Model):
    """Asks for the id and label of every committed snapshot."""

    kind: Literal["listing"] = "listing"


class Pin(Model):
    """Keeps a set from being overwritten for as long as this connection is open."""

    kind: Literal["hold"] = "hold"
    key: SnapshotSetKey


class Describe(Model):
    """Asks for a snapshot's manifest."""

    kind: Literal["describe"] = "describe"
    id: int


class Read(Model):
    """Asks for ranges of a snapshot's bytes, which follow the reply."""

    kind: Literal["read"] = "read"
    id: int
    spans: list[tuple[int, int]]  # each one's start and length


class ReadFile(Model):
    """Asks for bytes of a checkpoint that is only on this node's disk."""

    kind: Literal["read_file"] = "read_file"
    path: str
    start: int = 0
    length: int | None = None


class WritePart(Model):
    """Asks the node to write one file of a checkpoint, if it sees the folder."""

    kind: Literal["write_part"] = "write_part"
    source: SnapshotCopy
    paths: list[str]
    folder: str
    name: str
    weights: list[str]  # the paths that must be finite


class WriteAll(Model):
    """Asks the node to write a complete checkpoint to its own folder."""

    kind: Literal["write_all"] = "write_all"
    plan: GenerationPlan
    save: Save
    key: SnapshotSetKey | None = None  # for a second copy. Otherwise it is of the newest set


def with_snapshot_key(request: WriteAll, key: str) -> WriteAll:
    """Returns the request with its plan's snapshot key replaced."""
    return request.model_copy(update={"plan": request.plan.with_restore(snapshot_key=key)})


class SnapshotReply(Model):
    """A snapshot store's reply. Each kind of request fills only some of the fields."""

    error: str | None = None
    id: int = 0
    path: str = ""  # of a buffer that is still to be written
    inode: int = 0
    buffers: list[int] = []  # the inodes of all of the store's buffers
    copies: list[tuple[int, SnapshotLabel]] = []
    manifest: str = ""
    length: int = 0
    cpu_seconds: float = 0.0
    saved: CheckpointSaved | None = None
    written: dict[str, Any] | None = None


WriteRequest = WritePart | WriteAll
SnapshotRequest = (
    Reserve | Commit | Put | ListSnapshots | Pin | Describe | Read | ReadFile | WriteRequest
)
REQUEST: TypeAdapter[SnapshotRequest] = TypeAdapter(
    Annotated[SnapshotRequest, Field(discriminator="kind")], config=ConfigDict(defer_build=True)
)


def local_greeting(key: str) -> bytes:
    """Returns what a client on the same machine sends first.

    It opens no store from another machine, and does not reveal the key.
    """
    return hashlib.sha256(f"local {key}".encode()).hexdigest().encode() + b"\n"


def server_name(key: str) -> str:
    """Returns the TLS server name for the job's snapshot stores.

    A handshake shows it in the clear, so it only exempts a client from the limit on unauthenticated
    connections.
    """
    return hashlib.sha256(f"name {key}".encode()).hexdigest()[:32]


def line_of(message: Model) -> bytes:
    """Encodes a request or a reply."""
    return json_lines.encode(message)


class RequestRefused(OSError):
    """Raised when a snapshot store is reachable, but has replied with an error."""


def parse_reply(line: bytes, address: SnapshotAddress) -> SnapshotReply:
    """Decodes a reply, and raises if it is an error or the connection has closed."""
    if not line.endswith(b"\n"):
        raise ConnectionError(f"{address.node} is gone")
    if (reply := json_lines.decode(SnapshotReply, line)).error:
        raise RequestRefused(f"{address.node}: {reply.error}")
    return reply
