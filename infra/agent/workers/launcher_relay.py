"""Serves `regrow launch`: sets torchrun's further variables, and relays the workers' output."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from regrow.infra.agent.common.settings import LauncherSettings

_HEADER = struct.Struct("iiii")
_PACKET_BYTES = 2**16


class OutputChunk(NamedTuple):
    """Bytes that a worker wrote to its stdout (stream 1) or stderr (stream 2)."""

    stream: int
    attempt: int
    local_rank: int
    rank: int
    data: bytes  # empty when the worker has ended


def receive(connection: socket.socket) -> OutputChunk | None:
    """Read one chunk in the launcher, or None once the agent has gone."""
    if not (packet := connection.recv(_HEADER.size + _PACKET_BYTES)):
        return None
    stream, attempt, local_rank, rank = _HEADER.unpack_from(packet)
    return OutputChunk(stream, attempt, local_rank, rank, packet[_HEADER.size :])


class LauncherRelay:
    """The agent's connection to the launcher that started it."""

    def __init__(self, launcher: LauncherSettings, redact: Callable[[str], str]) -> None:
        self._launcher = launcher
        self._redact = redact
        self._connection = socket.socket(fileno=launcher.output)

    def send(self, chunk: OutputChunk) -> None:
        """Pass a worker's output to the launcher, with secrets redacted."""
        data = os.fsencode(self._redact(os.fsdecode(chunk.data)))
        with contextlib.suppress(OSError):  # the launcher has died, and this node goes with it
            for start in range(0, len(data) or 1, _PACKET_BYTES):
                self._connection.send(
                    _HEADER.pack(*chunk[:4]) + data[start : start + _PACKET_BYTES]
                )

    def variables(self, attempt: int, local_rank: int) -> dict[str, str]:
        """Return the variables that torchrun sets beyond those that every worker gets."""
        launcher, error_file = self._launcher, ""
        if launcher.logs:
            folder = Path(launcher.logs, f"attempt_{attempt}", str(local_rank))
            error_file = str(folder / "error.json")
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        values = {
            "ROLE_NAME": launcher.role,
            "TORCHELASTIC_RUN_ID": launcher.run_id,
            "TORCHELASTIC_ERROR_FILE": error_file,
        }
        if launcher.virtual_local_rank:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = [str(local_rank)] if listed is None else listed.split(",")
            values |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": gpus[local_rank % len(gpus)]}
        return values
