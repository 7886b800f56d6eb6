"""The agent's client of its fork server, and its handle on each child process."""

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

from regrow.core.protocol import json_lines
from regrow.core.protocol import messages as msg
from regrow.infra.agent.workers.child_main import ChildSpec
from regrow.infra.system import forking

_READ_BYTES = 2**16
_LONGEST_LINE = 2**16
_TAIL_LINES = 40
_REDRAW_SECONDS = 10.0
# Something that the child started may write for ever, so the reads after its exit are bounded.
_LAST_READS = 32
_LOG_STREAM = 0  # the pipe for Regrow's own log lines; 1 and 2 are stdout and stderr


class _Lines:
    """Splits the bytes of one pipe into lines."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._line = ""
        self._next_redraw = 0.0

    def take(self, data: bytes) -> list[str]:
        *lines, rest = (self._line + self._decoder.decode(data)).split("\n")
        # A progress bar redraws its line after a carriage return. Few redraws are kept.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        redrawn, _, current = rest.removesuffix("\r").rpartition("\r")
        self._line = current + "\r" * rest.endswith("\r")
        if redrawn and time.monotonic() > self._next_redraw:
            self._next_redraw = time.monotonic() + _REDRAW_SECONDS
            lines.append(redrawn.rpartition("\r")[2])
        if len(self._line) > _LONGEST_LINE:
            lines, self._line = [*lines, self._line], ""
        return lines

    def finish(self) -> list[str]:
        return self.take(b"\n") if self._line else []


class ChildProcess:
    """A forked child, with its message socket and output pipes.

    All its output precedes its exit.
    """

    def __init__(self, link: socket.socket, outputs: dict[int, int]) -> None:
        self.on_message: Callable[[msg.WorkerMessage], None] = lambda _: None
        self.on_lines: Callable[[list[str]], None] = lambda _: None
        self.on_log_lines: Callable[[list[str]], None] = lambda _: None
        # Takes the stream's number. Empty bytes mean that the stream has ended.
        self.on_bytes: Callable[[int, bytes], None] = lambda *_: None
        self.on_exit: Callable[[int], None] = lambda _: None
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._loop = asyncio.get_running_loop()
        self.pid: asyncio.Future[int] = self._loop.create_future()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        self._link = link
        self._outputs = {stream: (pipe, _Lines()) for stream, pipe in outputs.items()}
        self._received, self._unsent = json_lines.LineBuffer(), b""
        link.setblocking(False)
        self._loop.add_reader(link, self._read_link)
        for stream, (pipe, _) in self._outputs.items():
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read_output, stream)

    def send(self, command: msg.WorkerCommand | ChildSpec) -> None:
        """Queue a message for the child, without blocking."""
        if not self.exit_code.done():
            self._unsent += json_lines.encode(command)
            self._write_link()

    def signal(self, number: signal.Signals) -> None:
        """Signal the child as soon as its pid is known, unless it has exited."""

        def deliver(pid: asyncio.Future[int]) -> None:
            if not self.exit_code.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid.result(), number)

        self.pid.add_done_callback(deliver)

    def exited(self, code: int) -> None:
        """Read what the child has left in its pipes, close them, and report its exit."""
        outputs = [partial(self._read_output, stream) for stream in self._outputs]
        for read in [partial(self._read_link), *outputs]:
            for _ in range(_LAST_READS):
                if not read():
                    break
        for stream, (pipe, text) in self._outputs.items():
            self._deliver(stream, b"", text.finish())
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
            self._deliver(stream, data, text.take(data))
        return bool(data)

    def _deliver(self, stream: int, data: bytes, lines: list[str]) -> None:
        if stream != _LOG_STREAM:
            self.on_bytes(stream, data)
            self.tail.extend(lines)
        if lines:
            (self.on_log_lines if stream == _LOG_STREAM else self.on_lines)(lines)


class ForkServer:
    """The preloaded process that forks the agent's children.

    The agent has threads, so it cannot.
    """

    def __init__(self, channel: socket.socket, on_lost: Callable[[], None]) -> None:
        self._channel = channel
        self._on_lost = on_lost
        self._starting: deque[ChildProcess] = deque()
        self._running: dict[int, ChildProcess] = {}
        asyncio.get_running_loop().add_reader(channel, self._read)

    def fork(self, spec: ChildSpec, *, split_output: bool = False) -> ChildProcess:
        """Start a child. With `split_output`, its stdout and stderr have a pipe each."""
        link, their_link = socket.socketpair()
        streams = [1, *[2] * split_output, *[_LOG_STREAM] * bool(spec.log_level)]
        pipes = {stream: os.pipe() for stream in streams}
        write_ends = [end for _, end in pipes.values()]
        with their_link, contextlib.ExitStack() as theirs:
            for end in write_ends:
                theirs.callback(os.close, end)
            forking.request_fork(self._channel, spec, [their_link.fileno(), *write_ends])
        self._starting.append(
            ChildProcess(link, {stream: end for stream, (end, _) in pipes.items()})
        )
        return self._starting[-1]

    def _read(self) -> None:
        try:
            event = forking.read_status(self._channel)
        except OSError:
            asyncio.get_running_loop().remove_reader(self._channel)
            self._on_lost()
            return
        if event.exit_code is None:
            child = self._running[event.pid] = self._starting.popleft()
            child.pid.set_result(event.pid)
        else:
            self._running.pop(event.pid).exited(event.exit_code)
