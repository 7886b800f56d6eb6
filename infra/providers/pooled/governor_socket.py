"""The Unix socket over which submitted jobs reach their governor. It serves only the same user."""

import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from regrow.core.protocol import json_lines
from regrow.core.scheduler.governor_messages import Demand, JobRegistration, Supply
from regrow.infra.state.home import home
from regrow.infra.system import network


def _address() -> str:
    """It has no file, so a killed governor leaves none, and the home's path may be long."""
    return f"\0regrow-{os.getuid()}-{hashlib.sha256(os.fsencode(home())).hexdigest()}"


def connect() -> socket.socket:
    """Connect to the governor of this home."""
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(_address())
        if not network.is_own_user(link):
            raise PermissionError(0, "another user has the governor's socket")
    except OSError:
        link.close()
        raise
    return link


def send(link: socket.socket, message: BaseModel) -> None:
    """Send one message as a line of JSON."""
    link.sendall(json_lines.encode(message))


class JobConnection:
    """The governor's connection to one job. A frozen job blocks only this connection's thread."""

    def __init__(self, link: socket.socket, introduction: JobRegistration, demand: Demand) -> None:
        self.registration = introduction
        self.demand = demand
        self._link = link
        self._supply: Supply | None = None
        self._changed = threading.Event()
        self._closed = False
        threading.Thread(target=self._send_updates, daemon=True).start()

    def send_supply(self, supply: Supply) -> None:
        """Send the job its supply if that has changed, without blocking."""
        if supply != self._supply:
            self._supply = supply
            self._changed.set()

    def close(self) -> None:
        """Close the connection."""
        self._closed = True
        self._changed.set()
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _send_updates(self) -> None:
        with contextlib.suppress(OSError):
            while self._changed.wait() and not self._closed:
                self._changed.clear()
                assert self._supply
                send(self._link, self._supply)


class GovernorServer:
    """Accepts jobs' connections, and keeps each job's latest demand."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.connections: dict[
            str, JobConnection
        ] = {}  # a job's last demand stands after it has disconnected
        self._on_change = on_change
        self._listener = socket.create_server(
            _address(), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Stop listening, and close every connection."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in list(self.connections.values()):
            connection.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as lines, contextlib.suppress(OSError, ValidationError):
            if not network.is_own_user(link):
                return
            introduction = json_lines.decode(JobRegistration, lines.readline())
            connection = JobConnection(
                link, introduction, json_lines.decode(Demand, lines.readline())
            )
            self.connections[introduction.spec.name] = connection
            self._on_change()
            try:
                for demand in json_lines.decode_all(Demand, lines):
                    connection.demand = demand
                    self._on_change()
            finally:
                connection.close()
