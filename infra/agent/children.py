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
from functools import partial

from pydantic import ValidationError

from regrow.core import json_lines
from regrow.core import messages as msg
from regrow.infra import forker
from regrow.infra.agent.runner import Errand

_READ_BYTES = 2**16
_LONGEST_LINE = 2**16
_TAIL_LINES = 40
_DRAWING_SECONDS = 10.0
# Something that the child started may write for ever, so the last reading has an end.
_LAST_READS = 32


class _Lines:
    """The text of one pipe."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._line = ""
        self._next_drawing = 0.0

    def take(self, data: bytes) -> list[str]:
        *lines, rest = (self._line + self._decoder.decode(data)).split("\n")
        # A progress bar redraws its line after a carriage return. Few drawings are kept.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        redrawn, _, current = rest.removesuffix("\r").rpartition("\r")
        self._line = current + "\r" * rest.endswith("\r")
        if redrawn and time.monotonic() > self._next_drawing:
            self._next_drawing = time.monotonic() + _DRAWING_SECONDS
            lines.append(redrawn.rpartition("\r")[2])
        if len(self._line) > _LONGEST_LINE:
            lines, self._line = [*lines, self._line], ""
        return lines

    def finish(self) -> list[str]:
        return self.take(b"\n") if self._line else []


class Child:
    """All that it wrote is handed over before its exit is."""

    def __init__(self, link: socket.socket, outputs: list[int]) -> None:
        self.on_message: Callable[[msg.WorkerMessage], None] = lambda _: None
        self.on_lines: Callable[[list[str]], None] = lambda _: None
        # With the stream's number, and with no bytes at its end.
        self.on_bytes: Callable[[int, bytes], None] = lambda *_: None
        self.on_exit: Callable[[int], None] = lambda _: None
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._loop = asyncio.get_running_loop()
        self.pid: asyncio.Future[int] = self._loop.create_future()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        self._link = link
        self._outputs = {stream: (pipe, _Lines()) for stream, pipe in enumerate(outputs, start=1)}
        self._received, self._unsent = json_lines.LineBuffer(), b""
        link.setblocking(False)
        self._loop.add_reader(link, self._read_link)
        for stream, (pipe, _) in self._outputs.items():
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read_output, stream)

    def send(self, order: msg.WorkerOrder) -> None:
        if not self.exit_code.done():
            self._unsent += json_lines.encode(order)
            self._write_link()

    def signal(self, number: signal.Signals) -> None:
        def deliver(pid: asyncio.Future[int]) -> None:
            if not self.exit_code.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid.result(), number)

        self.pid.add_done_callback(deliver)

    def exited(self, code: int) -> None:
        outputs = [partial(self._read_output, stream) for stream in self._outputs]
        for read in [partial(self._read_link), *outputs]:
            for _ in range(_LAST_READS):
                if not read():
                    break
        for stream, (pipe, text) in self._outputs.items():
            self._take_lines(text.finish())
            self.on_bytes(stream, b"")
            self._loop.remove_reader(pipe)
            os.close(pipe)
        self._loop.remove_reader(self._link)
        self._loop.remove_writer(self._link)
        self._link.close()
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
        for line in self._received.feed(data):
            try:
                self.on_message(json_lines.decode(msg.FROM_WORKER, line))
            except ValidationError:
                self.on_lines(["regrow: a message from this worker was not understood"])
        return bool(data)

    def _read_output(self, stream: int) -> bool:
        pipe, text = self._outputs[stream]
        if data := self._read(pipe):
            self.on_bytes(stream, data)
            self._take_lines(text.take(data))
        return bool(data)

    def _take_lines(self, lines: list[str]) -> None:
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

    def fork(self, errand: Errand, *, split_output: bool = False) -> Child:
        link, their_link = socket.socketpair()
        pipes = [os.pipe() for _ in range(1 + split_output)]
        with their_link, contextlib.ExitStack() as theirs:
            for _, end in pipes:
                theirs.callback(os.close, end)
            forker.ask(self._channel, errand, [their_link.fileno(), *(end for _, end in pipes)])
        self._starting.append(Child(link, [end for end, _ in pipes]))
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
