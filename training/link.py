"""A worker's link to its agent: JSON lines over an inherited socket."""

import os
import socket
import threading
from collections.abc import Callable

from regrow.core.messages import TO_WORKER, WORKER_LINK_VARIABLE, WorkerMessage, WorkerOrder


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    @classmethod
    def inherited(cls) -> "Link | None":
        """None outside `regrow run`, and in a program that a worker started."""
        try:
            descriptor, inode = map(int, os.environ[WORKER_LINK_VARIABLE].split(":"))
            if os.fstat(descriptor).st_ino != inode:
                return None
        except (KeyError, OSError):
            return None
        connection = socket.socket(fileno=os.dup(descriptor))
        connection.setblocking(True)
        return cls(connection)

    def send(self, message: WorkerMessage) -> None:
        with self._sending:
            self._connection.sendall(message.model_dump_json().encode() + b"\n")

    def listen(self, on_order: Callable[[WorkerOrder], None]) -> None:
        threading.Thread(target=self._read, args=[on_order], name="regrow", daemon=True).start()

    def _read(self, on_order: Callable[[WorkerOrder], None]) -> None:
        try:
            for line in self._connection.makefile("rb"):
                on_order(TO_WORKER.validate_json(line))
        finally:
            os._exit(1)  # the agent is gone, and with it the node
