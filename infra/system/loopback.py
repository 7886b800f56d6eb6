"""Restricts a TCP port on loopback to one user. Every user of a machine can reach 127.0.0.1."""

import contextlib
import errno
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
Address = tuple[str, int]

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_HEADER = struct.Struct("=IHHII")
_QUESTION = struct.Struct("=BBxxI36sIq")
_ANSWER = struct.Struct("=4x4s56xII")
_MAPPED = bytes(10) + b"\xff\xff"  # how an IPv6 socket spells an IPv4 address


def listen(port: int) -> socket.socket:
    """Listen on a port, which this user may have reserved. Raises OSError if it is taken."""
    with socket.socket() as probe:  # or two servers of one user would share the port
        probe.settimeout(1)
        if port and probe.connect_ex((HOST, port)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    return socket.create_server((HOST, port), backlog=socket.SOMAXCONN, reuse_port=True)


def reserve(port: int) -> None:
    """Keep other users from taking the port until this process ends, even if its server dies."""
    with socket.socket() as holder, contextlib.suppress(OSError):
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind((HOST, port))
        holder.detach()


class OwnListener(socket.socket):
    """A socket that accepts only this user and root, as whom port forwarders run."""

    refusal = b""

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        with contextlib.suppress(OSError):
            if owner(peer, connection.getsockname()) in (os.geteuid(), 0):
                return connection, peer
            connection.send(self.refusal, socket.MSG_DONTWAIT)
        connection.close()
        raise ConnectionAbortedError  # which asyncio takes for a caller who has hung up


def owner(source: Address, target: Address) -> int | None:
    """Return the user who holds the socket from `source` to `target`, or None if it is closed."""
    try:
        uid, inode = _ask_kernel(source, target)
    except OSError:  # it is gone, or this kernel has no sock_diag
        uid, inode = _search_tables(source, target)
    return uid if inode else None  # a closed socket lingers, and passes for root's


def _ask_kernel(source: Address, target: Address) -> tuple[int, int]:
    hosts = (socket.inet_aton(host) for host, _ in (source, target))
    ends = struct.pack("!HH16s16s", source[1], target[1], *hosts)
    question = _QUESTION.pack(socket.AF_INET, socket.IPPROTO_TCP, 0xFFFFFFFF, ends, 0, -1)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + question)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("sock_diag has no answer")
    ports, uid, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # With no such connection, the kernel describes whatever listens at `source`.
    return (uid, inode) if ports == ends[:4] else (0, 0)


def _search_tables(source: Address, target: Address) -> tuple[int, int]:
    for table, prefix in (("tcp", b""), ("tcp6", _MAPPED)):
        ends = [_as_in_tables(prefix, one) for one in (source, target)]
        with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == ends:
                    return int(fields[7]), int(fields[9])
    return 0, 0


def _as_in_tables(prefix: bytes, address: Address) -> str:
    raw = prefix + socket.inet_aton(address[0])
    words = (int.from_bytes(raw[at : at + 4], sys.byteorder) for at in range(0, len(raw), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"
