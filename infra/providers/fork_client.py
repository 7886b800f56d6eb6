"""Starts the fork server of this machine's agents, and asks it for new ones."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.system import forking

# With -P, a `random.py` in the user's folder cannot stand in for the library's.
_PROGRAM = [sys.executable, "-P", "-u", "-m", "regrow.infra.providers.fork_server"]
_STDERR = 2


class AgentForkClient:
    """Owns a fork server process. With `tied_to`, agents get that descriptor and die with it.

    Such agents also keep their owner's standard input.
    """

    def __init__(
        self,
        spec: Path,
        workdir: str,
        environment: Mapping[str, str],
        *,
        log: Path | None = None,
        tied_to: int | None = None,
    ) -> None:
        self._channel, theirs = forking.channel()
        tied = [] if tied_to is None else [tied_to]
        with theirs, open(log or _STDERR, "ab", closefd=bool(log)) as output:
            self.process = subprocess.Popen(
                [*_PROGRAM, str(theirs.fileno()), str(spec), *map(str, tied)],
                cwd=workdir,
                env=environment,
                stdin=None if tied else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), *tied],
                start_new_session=True,
            )

    def fork(self, settings: AgentSettings, log: Path | None) -> int:
        """Start an agent, and return its pid."""
        with open(log or _STDERR, "ab", closefd=bool(log)) as output:
            forking.request_fork(self._channel, settings, [output.fileno()])
        while (reply := forking.read_status(self._channel)).exit_code is not None:
            pass
        return reply.pid

    def interrupt(self) -> None:
        """Make a `fork` that is waiting for the server return with an error."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Wait for the server, which exits once its agents have."""
        self._channel.close()
        self.process.wait()
