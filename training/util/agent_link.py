"""A worker's link to its agent: JSON lines over an inherited socket."""

import contextlib
import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable

from regrow.core.job import events as ev
from regrow.core.protocol import json_lines
from regrow.core.protocol.messages import (
    TO_WORKER,
    WORKER_LINK_VARIABLE,
    StoreReply,
    StoreRequest,
    WorkerCommand,
    WorkerMessage,
)

_POLL_SECONDS = 0.05
_sending = threading.Lock()  # a process may have several links, which are all one socket


def _unlock() -> None:
    global _sending
    _sending = threading.Lock()


os.register_at_fork(after_in_child=_unlock)


class AgentLink:
    """A worker's connection to its agent. Any thread may send on it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._replies: queue.SimpleQueue[StoreReply] = queue.SimpleQueue()
        self._ids = itertools.count(1)

    @classmethod
    def inherited(cls) -> "AgentLink | None":
        """Open the agent's socket. None outside `regrow run`, and in a worker's subprocess."""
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
        with _sending:
            self._connection.sendall(json_lines.encode(message))

    def ask(self, request: StoreRequest, while_waiting: Callable[[], None]) -> StoreReply:
        """Send a request and wait for its reply. `while_waiting` may raise, to give up."""
        number = next(self._ids)
        self.send(request.model_copy(update={"id": number}))
        while True:
            with contextlib.suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)).id == number:
                    return reply
            while_waiting()

    def listen(self, on_command: Callable[[WorkerCommand], None]) -> None:
        """Pass each of the agent's commands to `on_command`, from a new thread."""
        threading.Thread(target=self._read, args=[on_command], name="regrow", daemon=True).start()

    def _read(self, on_command: Callable[[WorkerCommand], None]) -> None:
        try:
            for command in json_lines.decode_all(TO_WORKER, self._connection.makefile("rb")):
                if isinstance(command, StoreReply):
                    self._replies.put(command)
                else:
                    on_command(command)
        finally:
            os._exit(1)  # the agent is gone, and with it the node


def notify(text: str) -> None:
    """Show the user rank 0's `text`, under `regrow run`."""
    if os.environ.get("RANK") == "0" and (link := AgentLink.inherited()):
        link.send(ev.Notice(reason=text))
