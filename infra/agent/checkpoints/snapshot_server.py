"""Serves a node's snapshots to the job's workers and to other nodes, a thread per connection."""

import contextlib
import hmac
import io
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from regrow.core.checkpoint import layout, snapshot_protocol
from regrow.core.protocol.messages import SnapshotAddress
from regrow.infra.agent.checkpoints.snapshot_store import SnapshotSlot, SnapshotStore
from regrow.infra.state import identity
from regrow.infra.system import network

_GREETING_SECONDS = 10
# Clients that have not yet shown the key. Each costs the agent a thread and a descriptor.
_MAX_UNAUTHENTICATED = 64
_TLS_HANDSHAKE = b"\x16"
_HELLO_BYTES = 4096
_FILE_CHUNK = 2**20


class SnapshotServer:
    """The TCP server in front of a `SnapshotStore`. `write` carries out checkpoint writes."""

    def __init__(
        self,
        node: str,
        host: str,
        key: str,
        store: SnapshotStore,
        write: Callable[[snapshot_protocol.WriteRequest], snapshot_protocol.SnapshotReply],
    ) -> None:
        self._key = key
        self._greeting, self._name = (
            snapshot_protocol.local_greeting(key),
            snapshot_protocol.server_name(key),
        )
        self._store = store
        self._write = write
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        # So a real client's first bytes are there already, and others cannot crowd it out.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _GREETING_SECONDS)
        self._unauthenticated = threading.Semaphore(_MAX_UNAUTHENTICATED)
        self.address = SnapshotAddress(node=node, host=host, port=self._listener.getsockname()[1])
        snapshot_protocol.REQUEST.rebuild()
        threading.Thread(target=self._accept, name="regrow-snapshot-server", daemon=True).start()

    def close(self) -> None:
        """Stops accepting connections."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                connection = self._listener.accept()[0]
                authentic = self._seems_authentic(connection)
                if authentic or self._unauthenticated.acquire(blocking=False):
                    serving = [connection, authentic]
                    threading.Thread(target=self._serve, args=serving, daemon=True).start()
                else:
                    connection.close()

    def _seems_authentic(self, connection: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            shown = connection.recv(_HELLO_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            greeted = hmac.compare_digest(shown[: len(self._greeting)], self._greeting)
            return greeted or self._name.encode() in shown
        return False

    def _serve(self, connection: socket.socket, authentic: bool) -> None:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            try:
                connection, incoming = self._authenticate(stack.enter_context(connection), stack)
            finally:
                if not authentic:
                    self._unauthenticated.release()
            connection.settimeout(None)
            while line := incoming.readline(snapshot_protocol.MAX_LINE_BYTES):
                connection.settimeout(snapshot_protocol.IDLE_TIMEOUT_SECONDS)
                _RequestHandler(connection, incoming, stack, self).handle(
                    snapshot_protocol.REQUEST.validate_json(line)
                )
                connection.settimeout(None)

    def _authenticate(
        self, connection: socket.socket, stack: contextlib.ExitStack
    ) -> tuple[socket.socket, io.BufferedReader]:
        _tune(connection)
        connection.settimeout(_GREETING_SECONDS)
        if connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            secured = stack.enter_context(self._as_server.wrap_socket(connection, server_side=True))
            return secured, stack.enter_context(secured.makefile("rb"))
        if not network.stays_on_this_machine(connection):
            raise PermissionError("a caller on another machine must use TLS")
        incoming = stack.enter_context(connection.makefile("rb"))
        if not hmac.compare_digest(incoming.read(len(self._greeting)), self._greeting):
            raise PermissionError("the caller does not have the key")
        return connection, incoming

    def _connect(self, other: SnapshotAddress, stack: contextlib.ExitStack) -> socket.socket:
        address = other.host, other.port
        connection = stack.enter_context(
            socket.create_connection(address, snapshot_protocol.IDLE_TIMEOUT_SECONDS)
        )
        _tune(connection)
        if network.stays_on_this_machine(connection):
            connection.sendall(self._greeting)
            return connection
        secured = self._as_client.wrap_socket(connection, server_hostname=self._name)
        return stack.enter_context(secured)

    @cached_property
    def _as_server(self) -> ssl.SSLContext:
        context = identity.tls_context(self._key, server=True)
        context.num_tickets = 0  # no client resumes a session
        return context

    @cached_property
    def _as_client(self) -> ssl.SSLContext:
        return identity.tls_context(self._key, server=False)


class _RequestHandler:
    """Serves one request. An error is a reply until raw bytes are due, and then disconnects."""

    def __init__(
        self,
        connection: socket.socket,
        incoming: io.BufferedReader,
        until_disconnect: contextlib.ExitStack,
        server: SnapshotServer,
    ) -> None:
        self._connection = connection
        self._incoming = incoming
        self._until_disconnect = until_disconnect
        self._server = server
        self._store = server._store
        self._replied = False

    def handle(self, request: snapshot_protocol.SnapshotRequest) -> None:
        try:
            self._dispatch(request)
        except OSError as error:
            if self._replied:
                raise
            self._reply(snapshot_protocol.SnapshotReply(error=error.strerror or str(error)))

    def _dispatch(self, request: snapshot_protocol.SnapshotRequest) -> None:
        store = self._store
        match request:
            case snapshot_protocol.Reserve():
                slot = store.reserve(request)
                path, inode = slot.buffer.path if slot.manifest is None else "", slot.buffer.inode
                self._reply(
                    snapshot_protocol.SnapshotReply(
                        id=slot.id, path=path, inode=inode, buffers=store.inodes()
                    )
                )
            case snapshot_protocol.Commit():
                self._commit(request)
            case snapshot_protocol.Put():
                self._receive(request)
            case snapshot_protocol.ListSnapshots():
                self._reply(snapshot_protocol.SnapshotReply(copies=store.listing()))
            case snapshot_protocol.Pin():
                self._until_disconnect.enter_context(store.pinned(request.key))
                self._reply(snapshot_protocol.SnapshotReply())
            case snapshot_protocol.Describe():
                with store.using(request.id) as slot:
                    self._reply(snapshot_protocol.SnapshotReply(manifest=slot.manifest or ""))
            case snapshot_protocol.Read():
                self._read(request)
            case snapshot_protocol.ReadFile():
                self._read_file(request)
            case _:
                self._reply(self._server._write(request))

    def _reply(self, reply: snapshot_protocol.SnapshotReply) -> None:
        self._replied = True
        self._connection.sendall(snapshot_protocol.line_of(reply))

    def _commit(self, request: snapshot_protocol.Commit) -> None:
        with self._store.using(request.id) as slot:
            slot.manifest = request.manifest
            with contextlib.suppress(OSError):
                self._reply(snapshot_protocol.SnapshotReply())
            if request.buddy:
                self._replied = False
                self._reply(self._forward(slot, request.buddy))

    def _read(self, request: snapshot_protocol.Read) -> None:
        with self._store.using(request.id) as slot:
            self._reply(snapshot_protocol.SnapshotReply())
            view = slot.buffer.view()
            # Not with sendfile, which would leave pages in the socket that may be written again.
            for start, length in request.spans:
                _send(self._connection, view[start : start + length])

    def _read_file(self, request: snapshot_protocol.ReadFile) -> None:
        path = Path(request.path)
        if not path.with_name(layout.MARKER).is_file():
            raise OSError(f"{path.parent} is not a checkpoint")
        with path.open("rb") as file:
            length = request.length or os.fstat(file.fileno()).st_size
            self._reply(snapshot_protocol.SnapshotReply(length=length))
            if _send_file(self._connection, file, request.start, length) < length:
                raise OSError(f"{path} is cut short")

    def _receive(self, put: snapshot_protocol.Put) -> None:
        began = time.thread_time()
        with self._store.using(self._store.reserve(put.reserve).id) as slot:
            self._reply(snapshot_protocol.SnapshotReply())
            if self._incoming.readinto(slot.buffer.view()) < put.reserve.size:
                raise OSError("the sending node is gone")
            slot.manifest = put.manifest
        self._reply(snapshot_protocol.SnapshotReply(cpu_seconds=time.thread_time() - began))

    def _forward(
        self, slot: SnapshotSlot, buddy: SnapshotAddress
    ) -> snapshot_protocol.SnapshotReply:
        """The agent sends it, so that it arrives even if the worker dies meanwhile."""
        assert slot.manifest is not None
        began, request = time.thread_time(), slot.request.model_copy(update={"optional": True})
        put = snapshot_protocol.line_of(
            snapshot_protocol.Put(reserve=request, manifest=slot.manifest)
        )
        with contextlib.ExitStack() as stack:
            connection = self._server._connect(buddy, stack)
            incoming = stack.enter_context(connection.makefile("rb"))
            connection.sendall(put)
            snapshot_protocol.parse_reply(incoming.readline(), buddy)
            slot.in_socket = not isinstance(connection, ssl.SSLSocket)
            _send_file(connection, slot.buffer.file, 0, request.size)
            theirs = snapshot_protocol.parse_reply(incoming.readline(), buddy).cpu_seconds
            slot.in_socket = False
        return snapshot_protocol.SnapshotReply(cpu_seconds=theirs + time.thread_time() - began)


def _tune(connection: socket.socket) -> None:
    for option in snapshot_protocol.SOCKET_OPTIONS:
        connection.setsockopt(*option)


def _send_file(connection: socket.socket, file: BinaryIO, start: int, length: int) -> int:
    if not isinstance(connection, ssl.SSLSocket):
        return connection.sendfile(file, start, length)
    sent = 0  # over TLS, `sendfile` would read 8 kB at a time, from a position that threads share
    while chunk := os.pread(file.fileno(), min(length - sent, _FILE_CHUNK), start + sent):
        _send(connection, memoryview(chunk))
        sent += len(chunk)
    return sent


def _send(connection: socket.socket, view: memoryview) -> None:
    """`sendall` would count the timeout from the first byte."""
    while view:
        view = view[connection.send(view) :]
