"""Tests which nodes can reach each other, to find a network partition."""

import asyncio
import contextlib
import socket
from pathlib import Path

from regrow.core.protocol import messages as msg

# The kernel would send a lost SYN again only after a second.
_RETRY_SECONDS = 0.25


class ReachabilityPort:
    """A port that accepts connections and closes them, and the client that tries other nodes'
    ports.
    """

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._cut_off = False
        self.address = msg.Address(host=host, port=self._listener.getsockname()[1])
        asyncio.get_running_loop().add_reader(self._listener, self._accept_and_close)

    async def reach(self, command: msg.ProbePeers) -> list[str]:
        """Return the peers that accept a connection in time."""
        attempts = (self._reaches(peer, command.seconds) for peer in command.peers.values())
        found = await asyncio.gather(*attempts)
        return [node for node, reached in zip(command.peers, found, strict=True) if reached]

    async def await_drill(self, drill: Path) -> None:
        """Drop all packets once `regrow fault` cuts this node off.

        Local nodes share one network, so the drill works socket by socket.
        """
        while not self._cut_off:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(OSError):
                self._cut_off = drill.read_bytes() == b"cut-node"
        self._listener.setsockopt(*msg.DROP_PACKETS_OPTION)

    def _accept_and_close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.accept()[0].close()

    async def _reaches(self, peer: msg.Address, seconds: float) -> bool:
        """Count attempts and not seconds, so that an agent that is delayed blames nobody."""
        with contextlib.ExitStack() as stack:
            tries = []
            for _ in range(max(round(seconds / _RETRY_SECONDS), 2)):
                tries.append(attempt := stack.enter_context(socket.socket()))
                attempt.setblocking(False)
                if self._cut_off:
                    attempt.setsockopt(*msg.DROP_PACKETS_OPTION)
                attempt.connect_ex((peer.host, peer.port))
                await asyncio.sleep(_RETRY_SECONDS)
                for one in tries:
                    with contextlib.suppress(OSError):
                        return bool(one.getpeername())
        return False
