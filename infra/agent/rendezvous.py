"""The c10d stores through which the ranks of a generation or of a probe find each other."""

import contextlib
import socket

import torch.distributed as dist

from regrow.core.protocol.messages import Address


class RendezvousStores:
    """A node's open stores. Each generation has a new one, so no rank reads a stale key."""

    def __init__(self, host: str, first_port: int = 0) -> None:
        self._host = host
        self._first_port = first_port
        self._stores: dict[str, dist.TCPStore] = {}

    def open(self, purpose: str) -> Address:
        """Open the store for a purpose such as "generation 3", and close the last of its kind."""
        if purpose not in self._stores:
            kind = purpose.partition(" ")[0]
            self._stores = {p: s for p, s in self._stores.items() if not p.startswith(kind)}
            # Only the first has the user's port, so that no stale rank finds a later one.
            port = self._first_port if kind == "generation" else 0
            self._first_port -= port
            self._stores[purpose] = _open_store(self._host, port)
        return Address(host=self._host, port=self._stores[purpose].port)

    def of_generation(self, generation: int) -> dist.TCPStore | None:
        """Return the generation's store, if it is open on this node."""
        return self._stores.get(f"generation {generation}")


def _open_store(host: str, wanted_port: int) -> dist.TCPStore:
    listener = _listen(host, wanted_port)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _listen(host: str, wanted_port: int) -> socket.socket:
    """Bind to one address. Left to itself, torch would listen on every interface."""
    with contextlib.suppress(OSError):
        return socket.create_server((host, wanted_port), backlog=socket.SOMAXCONN)
    return socket.create_server((host, 0), backlog=socket.SOMAXCONN)
