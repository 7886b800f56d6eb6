"""Serves a node's snapshots to the job's workers and to other vaults, a thread to a connection."""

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

from regrow.core import checkpoint as layout
from regrow.core import vault_messages as vm
from regrow.core.messages import Vault
from regrow.infra import identity, network
from regrow.infra.agent.vault import Slot, Slots

_GREETING_SECONDS = 10
# Callers who have not yet shown the key. Each costs the agent a thread and a descriptor.
_MOST_STRANGERS = 64
_TLS_HANDSHAKE = b"\x16"
_HELLO_BYTES = 4096
_FILE_CHUNK = 2**20


class VaultServer:
    def __init__(
        self, node: str, host: str, key: str, slots: Slots, write: Callable[[vm.Writing], vm.Answer]
    ) -> None:
        self._key = key
        self._greeting, self._name = vm.local_greeting(key), vm.server_name(key)
        self._slots = slots
        self._write = write
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        # So an honest caller's first bytes are there already, and strangers cannot crowd it out.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _GREETING_SECONDS)
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self.address = Vault(node=node, host=host, port=self._listener.getsockname()[1])
        vm.REQUEST.rebuild()
        threading.Thread(target=self._accept, name="regrow-vault", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                connection = self._listener.accept()[0]
                known = self._looks_known(connection)
                if known or self._strangers.acquire(blocking=False):
                    serving = [connection, known]
                    threading.Thread(target=self._serve, args=serving, daemon=True).start()
                else:
                    connection.close()

    def _looks_known(self, connection: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            shown = connection.recv(_HELLO_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            greeted = hmac.compare_digest(shown[: len(self._greeting)], self._greeting)
            return greeted or self._name.encode() in shown
        return False

    def _serve(self, connection: socket.socket, known: bool) -> None:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            try:
                connection, incoming = self._admit(stack.enter_context(connection), stack)
            finally:
                if not known:
                    self._strangers.release()
            connection.settimeout(None)
            while line := incoming.readline(vm.LONGEST_LINE):
                connection.settimeout(vm.SILENCE_SECONDS)
                _Exchange(connection, incoming, stack, self).answer(vm.REQUEST.validate_json(line))
                connection.settimeout(None)

    def _admit(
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

    def _dial(self, other: Vault, stack: contextlib.ExitStack) -> socket.socket:
        address = other.host, other.port
        connection = stack.enter_context(socket.create_connection(address, vm.SILENCE_SECONDS))
        _tune(connection)
        if network.stays_on_this_machine(connection):
            connection.sendall(self._greeting)
            return connection
        secured = self._as_client.wrap_socket(connection, server_hostname=self._name)
        return stack.enter_context(secured)

    @cached_property
    def _as_server(self) -> ssl.SSLContext:
        context = identity.tls_context(self._key, server=True)
        context.num_tickets = 0  # no caller resumes a session
        return context

    @cached_property
    def _as_client(self) -> ssl.SSLContext:
        return identity.tls_context(self._key, server=False)


class _Exchange:
    """One request. An error is told only before any raw byte, and else ends the connection."""

    def __init__(
        self,
        connection: socket.socket,
        incoming: io.BufferedReader,
        lasting: contextlib.ExitStack,
        server: VaultServer,
    ) -> None:
        self._connection = connection
        self._incoming = incoming
        self._lasting = lasting
        self._server = server
        self._slots = server._slots
        self._answered = False

    def answer(self, request: vm.Request) -> None:
        try:
            self._carry_out(request)
        except OSError as error:
            if self._answered:
                raise
            self._say(vm.Answer(error=error.strerror or str(error)))

    def _carry_out(self, request: vm.Request) -> None:
        slots = self._slots
        match request:
            case vm.Reserve():
                slot = slots.reserve(request)
                path, inode = slot.buffer.path if slot.manifest is None else "", slot.buffer.inode
                self._say(vm.Answer(id=slot.id, path=path, inode=inode, buffers=slots.inodes()))
            case vm.Commit():
                self._commit(request)
            case vm.Put():
                self._receive(request)
            case vm.Listing():
                self._say(vm.Answer(copies=slots.listing()))
            case vm.Hold():
                self._lasting.enter_context(slots.holding(request.key))
                self._say(vm.Answer())
            case vm.Describe():
                with slots.using(request.id) as slot:
                    self._say(vm.Answer(manifest=slot.manifest or ""))
            case vm.Read():
                self._read(request)
            case vm.ReadFile():
                self._read_file(request)
            case _:
                self._say(self._server._write(request))

    def _say(self, answer: vm.Answer) -> None:
        self._answered = True
        self._connection.sendall(vm.line_of(answer))

    def _commit(self, request: vm.Commit) -> None:
        with self._slots.using(request.id) as slot:
            slot.manifest = request.manifest
            with contextlib.suppress(OSError):
                self._say(vm.Answer())
            if request.buddy:
                self._answered = False
                self._say(self._forward(slot, request.buddy))

    def _read(self, request: vm.Read) -> None:
        with self._slots.using(request.id) as slot:
            self._say(vm.Answer())
            view = slot.buffer.view()
            # Not with sendfile, which would leave pages in the socket that may be written again.
            for start, length in request.spans:
                _send(self._connection, view[start : start + length])

    def _read_file(self, request: vm.ReadFile) -> None:
        path = Path(request.path)
        if not path.with_name(layout.MARKER).is_file():
            raise OSError(f"{path.parent} is not a checkpoint")
        with path.open("rb") as file:
            length = request.length or os.fstat(file.fileno()).st_size
            self._say(vm.Answer(length=length))
            if _send_file(self._connection, file, request.start, length) < length:
                raise OSError(f"{path} is cut short")

    def _receive(self, put: vm.Put) -> None:
        began = time.thread_time()
        with self._slots.using(self._slots.reserve(put.room).id) as slot:
            self._say(vm.Answer())
            if self._incoming.readinto(slot.buffer.view()) < put.room.size:
                raise OSError("the ward is gone")
            slot.manifest = put.manifest
        self._say(vm.Answer(cpu_seconds=time.thread_time() - began))

    def _forward(self, slot: Slot, buddy: Vault) -> vm.Answer:
        """The agent sends it, so that it arrives even if the worker dies meanwhile."""
        assert slot.manifest is not None
        began, room = time.thread_time(), slot.room.model_copy(update={"optional": True})
        put = vm.line_of(vm.Put(room=room, manifest=slot.manifest))
        with contextlib.ExitStack() as stack:
            connection = self._server._dial(buddy, stack)
            incoming = stack.enter_context(connection.makefile("rb"))
            connection.sendall(put)
            vm.answer_in(incoming.readline(), buddy)
            slot.in_socket = not isinstance(connection, ssl.SSLSocket)
            _send_file(connection, slot.buffer.file, 0, room.size)
            theirs = vm.answer_in(incoming.readline(), buddy).cpu_seconds
            slot.in_socket = False
        return vm.Answer(cpu_seconds=theirs + time.thread_time() - began)


def _tune(connection: socket.socket) -> None:
    for option in vm.SOCKET_OPTIONS:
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
