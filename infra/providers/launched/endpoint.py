"""The rendezvous endpoint: which node listens there, and how the others connect and authenticate.

On loopback it is a Unix socket, whose other end must be the same user's. Elsewhere it is TLS, and
each side proves that it holds the secret.
"""

import contextlib
import errno
import hashlib
import hmac
import os
import secrets
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.sync.connection import Connection
from websockets.sync.server import Server, ServerConnection, serve

from regrow.core.common.errors import BadInput
from regrow.core.common.units import format_seconds
from regrow.core.compat.launch_flags import RendezvousOptions
from regrow.infra.providers.launched import secret
from regrow.infra.providers.launched.protocol import (
    FROM_SERVER,
    HANDSHAKE_SECONDS,
    QUIET,
    ExitRequest,
    Proof,
    ServerAddress,
)
from regrow.infra.state.identity import new_identity
from regrow.infra.system import network

_LOOPBACK = "127.0.0.1"
_BEYOND_THE_GATEWAY = "192.0.2.1"  # only looked up in the routing table
_RETRY_SECONDS = 0.25
_QUIET_SECONDS = 5.0
_CONNECT_SECONDS = 5.0
_T = TypeVar("_T")


class RendezvousTimeout(Exception):
    """No launcher answered at the endpoint within the join timeout."""

    pass


class ConnectFailed(Exception):
    """One attempt to reach the server has failed, and the message says how."""


class RendezvousEndpoint:
    """Makes the authenticated connections of a rendezvous, as the server or as a participant."""

    def __init__(self, plan: RendezvousOptions, say: Callable[[str], None]) -> None:
        self.plan = plan
        self.one_machine = plan.endpoint.on_loopback or not plan.endpoint.port
        self._say = say
        self._began = time.monotonic()
        self._reported_wait = False
        self._secret = None if self.one_machine else secret.load()
        self._certificate = b""
        name = f"{plan.endpoint.port or secrets.token_hex()} {plan.id}".encode(errors="replace")
        self._socket_name = f"\0regrow-{os.getuid()}-{hashlib.sha256(name).hexdigest()}"
        self._endpoint_address = _LOOPBACK if self.one_machine else ""
        self.address = _LOOPBACK if self.one_machine else self._given_address()

    def _given_address(self) -> str:
        if (given := self.plan.local_address) and not network.is_own(given):
            raise BadInput(
                f"--local-addr {given:.80}: it is not an IPv4 address of this machine. Name "
                "the one that the other nodes can reach, or remove the flag."
            )
        return socket.gethostbyname(given) if given else ""

    def find_address(self, location: ServerAddress | None) -> None:
        """Set `address` to the one at which the other nodes reach this one."""
        target = location.address if location else self._resolve()
        self.address = self.address or self._address_towards(target)

    def _resolve(self) -> str:
        """A pod's name turns up in DNS some time after the pod does, and goes with it."""
        try:
            name = self._endpoint_address or self.plan.endpoint.host
            self._endpoint_address = socket.gethostbyname(name)
        except (OSError, UnicodeError) as error:
            raise ConnectFailed(f"its name is not known ({error})") from None
        return self._endpoint_address

    def _address_towards(self, target: str) -> str:
        # Debian gives a machine's own name a loopback address, which is of no use to its peers.
        towards = _BEYOND_THE_GATEWAY if target.startswith("127.") else target
        with contextlib.suppress(OSError):
            return network.address_towards(towards)
        if towards == target:
            raise BadInput(f"This machine has no route to {self.plan.endpoint}. Check the address.")
        return _LOOPBACK

    def listen(
        self, listener: socket.socket, handler: Callable[[ServerConnection], None], timeout: float
    ) -> Server:
        """Make a server that passes only authenticated connections to `handler`."""
        identity = new_identity() if self._secret else None
        self._certificate = ssl.PEM_cert_to_DER_cert(identity.certificate) if identity else b""

        def admit(connection: ServerConnection) -> None:
            with contextlib.suppress(WebSocketException, ValidationError, OSError):
                if self._authenticate(connection):
                    handler(connection)

        context = identity.context() if identity else None
        return serve(
            admit, sock=listener, ssl=context, unix=not context, ping_timeout=timeout, logger=QUIET
        )

    def bind_endpoint(self) -> socket.socket | None:
        """Bind the endpoint's address, or return None if another node is to have it."""
        plan, target = self.plan, self._resolve()
        if plan.is_host is False or not (plan.is_host or network.is_own(target)):
            return None
        # The endpoint may be a name for this machine that only the other nodes can follow.
        interface = target if target == self.address else ""
        try:
            return self._bind(ServerAddress(address=interface, port=plan.endpoint.port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE and not plan.is_host:
                return None
            problem = os.strerror(error.errno or 0)
            raise BadInput(
                f"Cannot listen at {plan.endpoint}: {problem}. Give another port, or give each "
                "node a --node-rank of its own."
            ) from None

    def bind_own(self) -> tuple[socket.socket, ServerAddress]:
        """Bind an address for a node that takes the job over, on the endpoint's port if free."""
        location = ServerAddress(address=self.address, port=self.plan.endpoint.port)
        with contextlib.suppress(OSError):
            return self._bind(location), location
        other = secrets.randbits(48) if self.one_machine else 0
        listener = self._bind(ServerAddress(address=self.address, port=other))
        return listener, ServerAddress(
            address=self.address, port=other or listener.getsockname()[1]
        )

    def _bind(self, location: ServerAddress) -> socket.socket:
        family = socket.AF_UNIX if self.one_machine else socket.AF_INET
        return socket.create_server(self._name(location), family=family, backlog=socket.SOMAXCONN)

    def _name(self, location: ServerAddress) -> Any:
        return (
            f"{self._socket_name} {location.port}"
            if self.one_machine
            else (location.address, location.port)
        )

    def _authenticate(self, connection: ServerConnection) -> bool:
        if not self._secret:
            return network.is_own_user(connection.socket)
        shown = Proof.model_validate_json(connection.recv(HANDSHAKE_SECONDS))
        # The two labels are part of the proofs, and must be the same in every release.
        wanted, own = (
            self._secret.proof(side, self._certificate, shown.nonce) for side in ("guest", "host")
        )
        if not hmac.compare_digest(shown.digest, wanted):
            self._say(f"a node at {connection.remote_address[0]} does not hold the secret")
            own = ""
        connection.send(Proof(digest=own).model_dump_json())
        return bool(own)

    def connect_to(self, location: ServerAddress | None, timeout: float) -> ClientConnection:
        """Connect to the server at `location`, or else at the endpoint."""
        if not location:
            address = self.address if self._certificate else self._resolve()
            location = ServerAddress(address=address, port=self.plan.endpoint.port)
        try:
            return self._connect(location, timeout)
        except TimeoutError:
            raise ConnectFailed("nothing answers there") from None
        except (OSError, WebSocketException, ValidationError) as error:
            why = getattr(error, "strerror", None)
            raise ConnectFailed(why or "something else answers there") from None

    def _connect(self, location: ServerAddress, timeout: float) -> ClientConnection:
        with contextlib.ExitStack() as undo:
            family = socket.AF_INET if self._secret else socket.AF_UNIX
            raw = undo.enter_context(socket.socket(family))
            raw.settimeout(_CONNECT_SECONDS)
            raw.connect(self._name(location))
            raw.settimeout(None)
            connection = connect(
                "wss://regrow" if self._secret else "ws://regrow",
                sock=raw,
                ssl=_any_certificate() if self._secret else None,
                unix=not self._secret,
                ping_timeout=timeout,
                logger=QUIET,
            )
            undo.callback(connection.close)
            self._authenticate_server(connection)
            undo.pop_all()
            return connection

    def _authenticate_server(self, connection: ClientConnection) -> None:
        if not self._secret:
            if not network.is_own_user(connection.socket):
                raise BadInput(f"Another user has {self.plan.endpoint}. Give another port.")
            return
        assert isinstance(connection.socket, ssl.SSLSocket)
        certificate = connection.socket.getpeercert(binary_form=True) or b""
        nonce = secrets.token_hex()
        own = self._secret.proof("guest", certificate, nonce)
        connection.send(Proof(nonce=nonce, digest=own).model_dump_json())
        shown = FROM_SERVER.validate_json(connection.recv(HANDSHAKE_SECONDS))
        wanted = self._secret.proof("host", certificate, nonce)
        if not (isinstance(shown, Proof) and hmac.compare_digest(shown.digest, wanted)):
            raise BadInput(
                f"The node at {self.plan.endpoint} does not hold the secret that this one has in "
                f"{self._secret.source}, and off loopback no job runs without one. Put "
                f"REGROW_HOME on a filesystem that the nodes share, or give each the same "
                f"{secret.VARIABLE}, such as one from `openssl rand -hex 32`."
            )

    def retry(self, attempt: Callable[[], _T]) -> _T:
        """Repeat `attempt` while it raises `ConnectFailed`, up to the join timeout."""
        while True:
            try:
                return attempt()
            except ConnectFailed as error:
                self._wait(str(error))

    def _wait(self, why: str) -> None:
        waited, limit = time.monotonic() - self._began, self.plan.join_seconds
        if waited > limit:
            raise RendezvousTimeout(
                f"no `regrow launch` answered at {self.plan.endpoint} within "
                f"{format_seconds(limit)} (--rdzv-conf join_timeout): {why}"
            )
        if waited > _QUIET_SECONDS and not self._reported_wait:
            self._reported_wait = True
            self._say(f"waiting for the node at {self.plan.endpoint}: {why}")
        time.sleep(_RETRY_SECONDS)


def request_exit(connection: Connection, code: int, reason: str) -> None:
    """Tell the launcher at the other end to exit with this code."""
    with contextlib.suppress(WebSocketException):
        connection.send(ExitRequest(code=code, reason=reason).model_dump_json())


def _any_certificate() -> ssl.SSLContext:
    """The proofs, which are bound to the certificate, stand in for its check."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
