"""A worker's connections to the snapshot stores of the job's nodes."""

import contextlib
import functools
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch

from regrow.core.checkpoint import snapshot_protocol
from regrow.core.checkpoint.snapshot_policy import SnapshotCopy
from regrow.core.protocol.messages import SnapshotAddress
from regrow.training.state.encoding import as_bytes
from regrow.training.util.threads import map_in_threads


@functools.cache
def _tls_context(key: str) -> ssl.SSLContext:
    """Returns a context that shows the snapshot key's certificate, and trusts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    # `ssl` reads keys only from a path. This one is never on a disk.
    with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(key.encode())
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context


class SnapshotConnection:
    """A connection to one snapshot store, for one request at a time."""

    def __init__(self, address: SnapshotAddress) -> None:
        self._address = address
        self._socket = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        self._incoming = self._socket.makefile("rb")  # it keeps the descriptor while it is in use
        self._closed = False
        self._lock = threading.Lock()

    def connect(self, key: str) -> None:
        """Connects and authenticates, over TLS unless the store is on this machine."""
        self._socket.settimeout(snapshot_protocol.IDLE_TIMEOUT_SECONDS)
        for option in snapshot_protocol.SOCKET_OPTIONS:
            self._socket.setsockopt(*option)
        self._socket.connect((self._address.host, self._address.port))
        if self._socket.getsockname()[0] == self._socket.getpeername()[0]:  # so over no network
            self._socket.sendall(snapshot_protocol.local_greeting(key))
            return
        context, name = _tls_context(key), snapshot_protocol.server_name(key)
        with self._lock:
            if self._closed:
                raise ConnectionError("the client has been closed")
            self._socket = secured = context.wrap_socket(
                self._socket, server_hostname=name, do_handshake_on_connect=False
            )
            self._incoming = secured.makefile("rb")
        secured.do_handshake()

    def request(
        self, message: snapshot_protocol.SnapshotRequest
    ) -> snapshot_protocol.SnapshotReply:
        """Sends a request, and returns its first reply."""
        if isinstance(message, snapshot_protocol.WriteAll):
            message = snapshot_protocol.with_snapshot_key(message, "")
        lengthy = isinstance(
            message,
            snapshot_protocol.Commit | snapshot_protocol.Reserve | snapshot_protocol.WriteRequest,
        )
        self._socket.settimeout(None if lengthy else snapshot_protocol.IDLE_TIMEOUT_SECONDS)
        with self._as_connection_error():
            self._socket.sendall(snapshot_protocol.line_of(message))
        return self.read_reply()

    def read_reply(self) -> snapshot_protocol.SnapshotReply:
        """Reads the next reply."""
        with self._as_connection_error():
            return snapshot_protocol.parse_reply(
                self._incoming.readline(snapshot_protocol.MAX_LINE_BYTES), self._address
            )

    def read_into(self, target: torch.Tensor | bytearray) -> None:
        """Reads the raw bytes after a reply. A tensor must be contiguous, and on the CPU."""
        memory = target if isinstance(target, bytearray) else as_bytes(target).numpy().data
        with self._as_connection_error():
            if self._incoming.readinto(memory) < len(memory):
                raise ConnectionError(f"{self._address.node} is gone")

    def close(self) -> None:
        """Closes the connection, which frees any thread that waits on it."""
        with self._lock:
            self._closed = True
            with contextlib.suppress(OSError):
                # SSLSocket's own would turn TLS off under a thread that is still sending.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            self._socket.close()

    @contextlib.contextmanager
    def _as_connection_error(self) -> Iterator[None]:
        """On a `ConnectionError`, callers turn to another copy."""
        try:
            yield
        except ssl.SSLError as error:
            raise ConnectionError(f"{self._address.node} is gone: {error}") from None


class SnapshotClient:
    """Opens connections to snapshot stores. Closing it frees every thread that waits on one."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._open: list[SnapshotConnection] = []
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self, address: SnapshotAddress) -> SnapshotConnection:
        """Opens a connection that lasts until the client is closed."""
        with self._lock:
            if self._closed:
                raise ConnectionError("the client has been closed")
            self._open.append(connection := SnapshotConnection(address))
        try:
            connection.connect(self._key)
        except OSError as error:
            raise ConnectionError(f"{address.node} is out of reach: {error}") from None
        return connection

    def request(
        self, address: SnapshotAddress, request: snapshot_protocol.SnapshotRequest
    ) -> snapshot_protocol.SnapshotReply:
        """Makes one request, on a connection of its own."""
        with self.connected(address) as connection:
            return connection.request(request)

    @contextlib.contextmanager
    def connected(self, address: SnapshotAddress) -> Iterator[SnapshotConnection]:
        """Yields a connection, and closes it afterwards."""
        connection = self.connect(address)
        try:
            yield connection
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._open.remove(connection)
            connection.close()

    def list_copies(
        self,
        needed: Sequence[SnapshotAddress],
        optional: Sequence[SnapshotAddress],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> list[SnapshotCopy]:
        """Lists the snapshots in these stores. An optional one that is down counts as empty."""

        def list_one(address: SnapshotAddress) -> list[SnapshotCopy]:
            try:
                found = self.request(address, snapshot_protocol.ListSnapshots()).copies
            except OSError:
                if address in needed:
                    raise
                return []
            return [
                SnapshotCopy(address=address, id=number, label=label) for number, label in found
            ]

        listed = map_in_threads(list_one, [*needed, *optional], while_waiting)
        return [copy for copies in listed for copy in copies]

    def close(self) -> None:
        """Closes every connection, and refuses new ones."""
        with self._lock:
            self._closed, connections, self._open = True, self._open, []
        for connection in connections:
            connection.close()
