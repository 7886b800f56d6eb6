"""A worker's connections to the vaults of the job's nodes."""

import contextlib
import functools
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch

from regrow.core import vault_messages as vm
from regrow.core.memory import Copy
from regrow.core.messages import Vault
from regrow.training.encoding import as_bytes
from regrow.training.threads import map_in_threads


@functools.cache
def _tls_context(key: str) -> ssl.SSLContext:
    """It shows the key's certificate, and trusts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    # `ssl` reads keys only from a path. This one is never on a disk.
    with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(key.encode())
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context


class Line:
    """One request at a time."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._socket = socket.socket(socket.AF_INET6 if ":" in vault.host else socket.AF_INET)
        self._incoming = self._socket.makefile("rb")  # it keeps the descriptor while it is in use
        self._closed = False
        self._lock = threading.Lock()

    def connect(self, key: str) -> None:
        self._socket.settimeout(vm.SILENCE_SECONDS)
        for option in vm.SOCKET_OPTIONS:
            self._socket.setsockopt(*option)
        self._socket.connect((self._vault.host, self._vault.port))
        if self._socket.getsockname()[0] == self._socket.getpeername()[0]:  # so over no network
            self._socket.sendall(vm.local_greeting(key))
            return
        context, name = _tls_context(key), vm.server_name(key)
        with self._lock:
            if self._closed:
                raise ConnectionError("it is no longer wanted")
            self._socket = secured = context.wrap_socket(
                self._socket, server_hostname=name, do_handshake_on_connect=False
            )
            self._incoming = secured.makefile("rb")
        secured.do_handshake()

    def ask(self, request: vm.Request) -> vm.Answer:
        if isinstance(request, vm.WriteAll):
            request = vm.with_vault_key(request, "")
        lengthy = isinstance(request, vm.Commit | vm.Reserve | vm.Writing)
        self._socket.settimeout(None if lengthy else vm.SILENCE_SECONDS)
        with self._as_connection_error():
            self._socket.sendall(vm.line_of(request))
        return self.hear()

    def hear(self) -> vm.Answer:
        with self._as_connection_error():
            return vm.answer_in(self._incoming.readline(vm.LONGEST_LINE), self._vault)

    def read_into(self, target: torch.Tensor | bytearray) -> None:
        """A tensor must be contiguous, and on the CPU."""
        memory = target if isinstance(target, bytearray) else as_bytes(target).numpy().data
        with self._as_connection_error():
            if self._incoming.readinto(memory) < len(memory):
                raise ConnectionError(f"{self._vault.node} is gone")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            with contextlib.suppress(OSError):
                # SSLSocket's own would turn TLS off under a thread that is still sending.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            self._socket.close()

    @contextlib.contextmanager
    def _as_connection_error(self) -> Iterator[None]:
        """On which callers turn to another copy."""
        try:
            yield
        except ssl.SSLError as error:
            raise ConnectionError(f"{self._vault.node} is gone: {error}") from None


class Lines:
    """Closing them frees every thread that waits on one."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._open: list[Line] = []
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def to(self, vault: Vault) -> Line:
        with self._lock:
            if self._closed:
                raise ConnectionError("it is no longer wanted")
            self._open.append(line := Line(vault))
        try:
            line.connect(self._key)
        except OSError as error:
            raise ConnectionError(f"{vault.node} is out of reach: {error}") from None
        return line

    def ask(self, vault: Vault, request: vm.Request) -> vm.Answer:
        with self.borrowed(vault) as line:
            return line.ask(request)

    @contextlib.contextmanager
    def borrowed(self, vault: Vault) -> Iterator[Line]:
        line = self.to(vault)
        try:
            yield line
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._open.remove(line)
            line.close()

    def copies_at(
        self,
        needed: Sequence[Vault],
        optional: Sequence[Vault],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> list[Copy]:
        """An optional vault that does not answer counts as empty."""

        def look(vault: Vault) -> list[Copy]:
            try:
                found = self.ask(vault, vm.Listing()).copies
            except OSError:
                if vault in needed:
                    raise
                return []
            return [Copy(vault=vault, id=number, label=label) for number, label in found]

        listed = map_in_threads(look, [*needed, *optional], while_waiting)
        return [copy for copies in listed for copy in copies]

    def close(self) -> None:
        with self._lock:
            self._closed, lines, self._open = True, self._open, []
        for line in lines:
            line.close()
