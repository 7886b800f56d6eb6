"""Finds this machine's addresses, and checks who is at the other end of a connection."""

import os
import socket
import ssl
import struct
from urllib.parse import urlsplit

import psutil

_HANDSHAKE_SECONDS = 5.0


def address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def interface(address: str) -> str:
    """Return the name of the network interface that has this address."""
    owners = psutil.net_if_addrs().items()
    return next(name for name, found in owners if address in [one.address for one in found])


def socket_names(address: str) -> dict[str, str]:
    """Return variables that bind gloo and NCCL to this address. They may pick a wrong one."""
    return dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface(address))


def pinned_to(certificate: str) -> ssl.SSLContext:
    """Return a TLS context that trusts only this certificate, and so checks no host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return context


def controller_answers(url: str, certificate: str) -> bool | None:
    """Whether a controller on this machine accepts connections.

    None for one on another machine, where a security group may hide it.
    """
    where = urlsplit(url)
    if not is_own(str(where.hostname)):
        return None
    try:
        with socket.create_connection((where.hostname, where.port or 0), _HANDSHAKE_SECONDS) as raw:
            pinned_to(certificate).wrap_socket(raw).close()
    except OSError:
        return False
    return True


def is_own_user(link: socket.socket) -> bool:
    """Whether this user runs the process at the other end of a Unix socket."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


def stays_on_this_machine(link: socket.socket) -> bool:
    """Whether a TCP connection has the same address at both ends, and so crosses no network."""
    return bool(link.getsockname()[0] == link.getpeername()[0])


def is_own(host: str) -> bool:
    """Whether the host name is one of this machine's."""
    try:
        socket.create_server((socket.gethostbyname(host), 0)).close()
    except OSError:
        return False
    return True
