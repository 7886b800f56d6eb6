"""The socket at which submitted jobs reach their governor. Only the same user gets an answer."""

import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from regrow.core import json_lines
from regrow.core.sharing.leases import Demand, Introduction, Supply
from regrow.infra import network
from regrow.infra.home import home


def _address() -> str:
    """It has no file, so a killed governor leaves none, and the home's path may be long."""
    return f"\0regrow-{os.getuid()}-{hashlib.sha256(os.fsencode(home())).hexdigest()}"


def dial() -> socket.socket:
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
    link.sendall(json_lines.encode(message))


class Caller:
    """A job on the line. One that has frozen holds up only its own thread."""

    def __init__(self, link: socket.socket, introduction: Introduction, demand: Demand) -> None:
        self.introduction = introduction
        self.demand = demand
        self._link = link
        self._supply: Supply | None = None
        self._news = threading.Event()
        self._over = False
        threading.Thread(target=self._keep_telling, daemon=True).start()

    def tell(self, supply: Supply) -> None:
        if supply != self._supply:
            self._supply = supply
            self._news.set()

    def hang_up(self) -> None:
        self._over = True
        self._news.set()
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _keep_telling(self) -> None:
        with contextlib.suppress(OSError):
            while self._news.wait() and not self._over:
                self._news.clear()
                assert self._supply
                send(self._link, self._supply)


class Desk:
    def __init__(self, on_news: Callable[[], None]) -> None:
        self.callers: dict[str, Caller] = {}  # a job's last word stands after it has hung up
        self._on_news = on_news
        self._listener = socket.create_server(
            _address(), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for caller in list(self.callers.values()):
            caller.hang_up()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._listen, args=[link], daemon=True).start()

    def _listen(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as lines, contextlib.suppress(OSError, ValidationError):
            if not network.is_own_user(link):
                return
            introduction = json_lines.decode(Introduction, lines.readline())
            caller = Caller(link, introduction, json_lines.decode(Demand, lines.readline()))
            self.callers[introduction.spec.name] = caller
            self._on_news()
            try:
                for demand in json_lines.decode_all(Demand, lines):
                    caller.demand = demand
                    self._on_news()
            finally:
                caller.hang_up()
