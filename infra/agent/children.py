"""The agent's side of its fork server: child processes, their links and their output."""

import asyncio
import codecs
import contextlib
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable

from pydantic import ValidationError

from regrow.core import messages as msg
from regrow.infra import forker
from regrow.infra.agent.runner import Errand

_READ_BYTES = 2**16
_LONGEST_LINE = 2**16
_TAIL_LINES = 40
_DRAWING_SECONDS = 10.0
# Something that the child started may write for ever, so the last reading has an end.
_LAST_READS = 32


class Child:
    """All that it wrote is handed over before its exit is."""

    def __init__(self, link: socket.socket, output: int) -> None:
        self.on_message: Callable[[msg.WorkerMessage], None] = lambda _: None
        self.on_lines: Callable[[list[str]], None] = lambda _: None
        self.on_exit: Callable[[int], None] = lambda _: None
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._loop = asyncio.get_running_loop()
        self.pid: asyncio.Future[int] = self._loop.create_future()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        self._link, self._output = link, output
        self._heard, self._unsent, self._line = b"", b"", ""
        self._next_drawing = 0.0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        link.setblocking(False)
        os.set_blocking(output, False)
        self._loop.add_reader(link, self._read_link)
        self._loop.add_reader(output, self._read_output)

    def send(self, order: msg.WorkerOrder) -> None:
        if not self.exit_code.done():
            self._unsent += order.model_dump_json().encode() + b"\n"
            self._write_link()

    def signal(self, number: signal.Signals) -> None:
        def deliver(pid: asyncio.Future[int]) -> None:
            if not self.exit_code.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid.result(), number)

        self.pid.add_done_callback(deliver)

    def exited(self, code: int) -> None:
        for read in (self._read_link, self._read_output):
            for _ in range(_LAST_READS):
                if not read():
                    break
        self._take_text("\n" if self._line else "")
        self._loop.remove_reader(self._link)
        self._loop.remove_writer(self._link)
        self._loop.remove_reader(self._output)
        self._link.close()
        os.close(self._output)
        self.exit_code.set_result(code)
        self.on_exit(code)

    def _write_link(self) -> None:
        try:
            self._unsent = self._unsent[self._link.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # it has died, and its exit is on the way
            self._unsent = b""
        if self._unsent:
            self._loop.add_writer(self._link, self._write_link)
        else:
            self._loop.remove_writer(self._link)

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(descriptor)
        return data

    def _read_link(self) -> bool:
        data = self._read(self._link.fileno())
        *lines, self._heard = (self._heard + data).split(b"\n")
        for line in lines:
            try:
                self.on_message(msg.FROM_WORKER.validate_json(line))
            except ValidationError:
                self.on_lines(["regrow: a message from this worker was not understood"])
        return bool(data)

    def _read_output(self) -> bool:
        data = self._read(self._output)
        self._take_text(self._decoder.decode(data))
        return bool(data)

    def _take_text(self, text: str) -> None:
        *lines, rest = (self._line + text).split("\n")
        # A progress bar redraws its line after a carriage return. Few drawings are kept.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        redrawn, _, current = rest.removesuffix("\r").rpartition("\r")
        self._line = current + "\r" * rest.endswith("\r")
        if redrawn and time.monotonic() > self._next_drawing:
            self._next_drawing = time.monotonic() + _DRAWING_SECONDS
            lines.append(redrawn.rpartition("\r")[2])
        if len(self._line) > _LONGEST_LINE:
            lines, self._line = [*lines, self._line], ""
        if lines:
            self.tail.extend(lines)
            self.on_lines(lines)


class Template:
    """The preloaded process that children are forked from. The agent has threads, so it cannot."""

    def __init__(self, channel: socket.socket, on_lost: Callable[[], None]) -> None:
        self._channel = channel
        self._on_lost = on_lost
        self._starting: deque[Child] = deque()
        self._running: dict[int, Child] = {}
        asyncio.get_running_loop().add_reader(channel, self._read)

    def fork(self, errand: Errand) -> Child:
        link, their_link = socket.socketpair()
        output, their_output = os.pipe()
        with their_link, os.fdopen(their_output, "wb"):
            forker.ask(self._channel, errand, [their_link.fileno(), their_output])
        self._starting.append(Child(link, output))
        return self._starting[-1]

    def _read(self) -> None:
        try:
            news = forker.hear(self._channel)
        except OSError:
            asyncio.get_running_loop().remove_reader(self._channel)
            self._on_lost()
            return
        if news.exit_code is None:
            child = self._running[news.pid] = self._starting.popleft()
            child.pid.set_result(news.pid)
        else:
            self._running.pop(news.pid).exited(news.exit_code)
