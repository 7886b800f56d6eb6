"""A fork server: a preloaded, single-threaded process that makes copies of itself on request.

The local provider forks agents from one, and each agent forks its workers from one.
"""

import contextlib
import os
import selectors
import signal
import socket
from collections.abc import Sequence
from typing import NamedTuple

from regrow.core.common.model import Model
from regrow.infra.system import processes

_MAX_PACKET = 2**20
_MAX_DESCRIPTORS = 4


class ForkRequest(NamedTuple):
    """What a client has asked a child to be, with the descriptors that it has passed."""

    body: bytes
    descriptors: list[int]


class ChildStatus(Model):
    """The server's report that a child has started (in the order of the requests) or ended."""

    pid: int
    exit_code: int | None = None  # negative for a signal


def channel() -> tuple[socket.socket, socket.socket]:
    """Return the client's and the server's ends of a new connection."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def request_fork(client: socket.socket, body: Model, descriptors: Sequence[int]) -> None:
    """Ask the server to fork a child."""
    socket.send_fds(client, [body.model_dump_json().encode()], descriptors)


def read_status(client: socket.socket) -> ChildStatus:
    """Wait for the server's next report."""
    if not (packet := client.recv(_MAX_PACKET)):
        raise ConnectionResetError("the fork server has exited")
    return ChildStatus.model_validate_json(packet)


def serve(server: socket.socket, *, outlive_client: bool) -> ForkRequest:
    """Fork a child for each request. Returns that request in the child, and never in the server."""
    processes.adopt_orphans()
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the client decides what a SIGTERM means
    selector = selectors.PollSelector()
    for source in (server, wake):
        selector.register(source, selectors.EVENT_READ)
    children: set[int] = set()
    while server in selector.get_map() or (outlive_client and children):
        for key, _ in selector.select():
            if key.fileobj is wake:
                wake.recv(_MAX_PACKET)
                _reap(server, children)
            elif (request := _receive(server)) is None:
                selector.unregister(server)
            elif pid := os.fork():
                children.add(pid)
                for descriptor in request.descriptors:
                    os.close(descriptor)
                _notify(server, ChildStatus(pid=pid))
            else:
                _become_child(server, wake, waker)
                return request
    _end_children()
    os._exit(0)


def _become_child(*sockets: socket.socket) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for one in sockets:
        one.close()


def _receive(server: socket.socket) -> ForkRequest | None:
    with contextlib.suppress(ConnectionError):
        body, descriptors, _, _ = socket.recv_fds(server, _MAX_PACKET, _MAX_DESCRIPTORS)
        return ForkRequest(body, descriptors) if body else None
    return None


def _notify(server: socket.socket, event: ChildStatus) -> None:
    with contextlib.suppress(ConnectionError):
        server.send(event.model_dump_json().encode())


def _reap(server: socket.socket, children: set[int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
            failed = code == -signal.SIGKILL or (pid in children and code != 0)
            if pid in children:
                children.remove(pid)
                _notify(server, ChildStatus(pid=pid, exit_code=code))
            if failed:  # what it had started would otherwise keep its memory and its GPU
                processes.kill_children(spared=children)


def _end_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            processes.kill_children()
            os.wait()
