"""Writes a launcher's worker output to the console, and to a log folder laid out as torchrun's."""

import contextlib
import os
import queue
import re
import socket
import tempfile
import threading
import uuid
from pathlib import Path

from regrow.core.common.text import printable
from regrow.core.compat.launch_logs import STDERR, STREAM_NAMES, LogOptions, LogRoute
from regrow.infra.agent.workers import launcher_relay
from regrow.infra.state.home import make_folder

# With a console that nobody reads, output is dropped here rather than hold up the job.
_BACKLOG_BYTES = 2**27
_PAUSE_SECONDS = 0.05
_LONGEST_LINE = 2**16


def say(text: str) -> None:
    """Print one of Regrow's own messages to standard error.

    Standard output is the workers' alone.
    """
    _write(STDERR, f"regrow: {printable(text)}\n".encode(errors="backslashreplace"))


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)


class LauncherConsole:
    """Receives the workers' output from the agent, and routes it as torchrun's flags say."""

    say = staticmethod(say)

    def __init__(self, logs: LogOptions, run_id: str | None) -> None:
        self.run_id = run_id or str(uuid.uuid4())
        self.folder = _new_folder(logs.folder, self.run_id)
        self._logs = logs
        self._reading_end, self._writing_end = socket.socketpair(
            socket.AF_UNIX, socket.SOCK_SEQPACKET
        )
        self.output_fd = self._writing_end.fileno()
        self._pieces: queue.SimpleQueue[launcher_relay.OutputChunk | None] = queue.SimpleQueue()
        self._received = self._written = self._dropped = 0
        self._unfinished: dict[tuple[int, int], bytes] = {}
        self._writer = threading.Thread(target=self._write_pieces, daemon=True)
        threading.Thread(target=self._receive_pieces, daemon=True).start()
        self._writer.start()

    def close(self) -> None:
        """Return once everything that the workers wrote has been written out."""
        self._writing_end.shutdown(socket.SHUT_WR)
        self._writer.join()
        if self._dropped:
            say(f"{self._dropped} bytes of output came too fast to show. See `regrow logs`")
        if self.folder and not self._logs.folder:
            for folder, _, _ in os.walk(self.folder, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()

    def _receive_pieces(self) -> None:
        while piece := launcher_relay.receive(self._reading_end):
            if self._received - self._written > _BACKLOG_BYTES:
                self._dropped += len(piece.data)
            else:
                self._received += len(piece.data)
                self._pieces.put(piece)
        self._pieces.put(None)

    def _write_pieces(self) -> None:
        while piece := self._next_piece():
            route = self._logs.route(piece.stream, piece.local_rank, piece.rank)
            name = f"{STREAM_NAMES[piece.stream]}.log"
            if route.to_file:
                self._append(piece, f"{piece.local_rank}/{name}", piece.data)
            if route.to_console and (lines := self._lines(piece, route)):
                _write(piece.stream, b"".join(lines))
                if route.filters:
                    wanted = [os.fsencode(text) for text in route.filters]
                    kept = [line for line in lines if any(text in line for text in wanted)]
                    self._append(piece, f"filtered_{name}", b"".join(kept))
            self._written += len(piece.data)

    def _next_piece(self) -> launcher_relay.OutputChunk | None:
        """A prompt or a progress bar has no end of line, and is shown once nothing follows it."""
        with contextlib.suppress(queue.Empty):
            return self._pieces.get(timeout=_PAUSE_SECONDS)
        for stream, local_rank in list(self._unfinished):
            if not self._logs.route(stream, local_rank, 0).prefix:
                _write(stream, self._unfinished.pop((stream, local_rank)))
        return self._pieces.get()

    def _lines(self, piece: launcher_relay.OutputChunk, route: LogRoute) -> list[bytes]:
        """Return whole lines only, so that lines of different ranks do not run into each other."""
        source = (piece.stream, piece.local_rank)
        lines = (self._unfinished.pop(source, b"") + piece.data).splitlines(keepends=True)
        if piece.data and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE:
            self._unfinished[source] = lines.pop()
        return [os.fsencode(route.prefix) + line for line in lines]

    def _append(self, piece: launcher_relay.OutputChunk, name: str, data: bytes) -> None:
        if self.folder:
            path = self.folder / f"attempt_{piece.attempt}" / name
            with contextlib.suppress(OSError):  # a full disk must not end the job
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(data)


def _new_folder(given: str | None, run_id: str) -> Path | None:
    if given == os.devnull:
        return None
    parent = make_folder(Path(given), "--log-dir") if given else None
    prefix = re.sub(r"[^\w.-]", "-", run_id)[:60]
    prefix = f"{prefix}_" if given else f"torchelastic_{prefix}_"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
