"""Finds gloo's sockets in this process, to free a rank that is blocked on a lost peer.

gloo tells only a dead rank's neighbours, and its `abort()` does not end a pending collective.
Shutting down the group's connections does, within milliseconds.
"""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from regrow.core.protocol.messages import DROP_PACKETS_OPTION

_TIMEVAL_BYTES = 16
_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


def open_sockets() -> frozenset[int]:
    """Return the inodes of this process's sockets."""
    return frozenset(inode for inode, _ in _descriptors())


def disconnect_group(exempt: frozenset[int], store_port: int) -> None:
    """Shut down gloo's and the store's connections, but none whose inode is in `exempt`."""
    for inode, descriptor in _descriptors():
        if inode not in exempt:
            with contextlib.suppress(OSError), _duplicated(descriptor, inode) as connection:
                if _belongs_to_group(connection, store_port):
                    connection.shutdown(socket.SHUT_RDWR)


def drop_group_packets() -> None:
    """Make gloo's sockets drop all that they receive, for a network partition drill."""
    for inode, descriptor in _descriptors():
        with contextlib.suppress(OSError), _duplicated(descriptor, inode) as connection:
            if _belongs_to_group(connection, store_port=0):
                connection.setsockopt(*DROP_PACKETS_OPTION)


def _descriptors() -> Iterator[tuple[int, int]]:
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            status = os.fstat(int(path.name))
            if stat.S_ISSOCK(status.st_mode):
                yield status.st_ino, int(path.name)


@contextlib.contextmanager
def _duplicated(descriptor: int, inode: int) -> Iterator[socket.socket]:
    # The number may be closed and reused at any moment. A duplicate keeps hold of one socket.
    duplicate = os.dup(descriptor)
    try:
        if os.fstat(duplicate).st_ino != inode:
            raise OSError("it has been closed")
        # Saying SOCK_NONBLOCK keeps Python from changing the mode of a socket that is not ours.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        connection = socket.socket(socket.AF_INET6, kind, 0, duplicate)
        try:
            yield connection
        finally:
            connection.detach()
    finally:
        os.close(duplicate)


def _belongs_to_group(connection: socket.socket, store_port: int) -> bool:
    if connection.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) != socket.IPPROTO_TCP:
        return False
    # This raises for a listener, which must be left alone: gloo aborts if its own is shut down.
    peer_port = connection.getpeername()[1]
    # gloo sets a receive timeout in the kernel. Python's sockets, such as a tracker's, never do.
    timeout = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL_BYTES)
    return peer_port == store_port or any(timeout)


def bytes_moved() -> int:
    """Return the traffic of the open TCP connections, which a process's I/O counts leave out."""
    total = 0
    for inode, descriptor in _descriptors():
        with (
            contextlib.suppress(OSError, struct.error),
            _duplicated(descriptor, inode) as connection,
        ):
            facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
            total += sum(_BYTE_COUNTS.unpack(facts))
    return total
