"""The process group over which Regrow's own messages go.

Under `@regrow.resilient` it is the default group. A protected script makes the default group
itself, perhaps without gloo, later or never, so there Regrow forms one of its own.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Faults are found from exits and heartbeats, so a wait may last as long as a rank works.
FOREVER = timedelta(days=7)

_own: Any = None


def form(store: dist.Store, rank: int, world_size: int) -> None:
    """Form a gloo group that torch does not register, so that the script cannot destroy it."""
    global _own
    prefixed = dist.PrefixStore("regrow/control", store)
    _own = dist.ProcessGroupGloo(prefixed, rank, world_size, FOREVER)


def exists() -> bool:
    """Whether there is a group."""
    return _own is not None or dist.is_initialized()


def rank() -> int:
    """Return this worker's rank."""
    return dist.get_rank() if _own is None else _own.rank()


def size() -> int:
    """Return the number of workers."""
    return dist.get_world_size() if _own is None else _own.size()


def isend(
    tensor: torch.Tensor, peer: int, tag: int = 0, group: dist.ProcessGroup | None = None
) -> dist.Work | None:
    """Start sending a tensor. `group` is the default one, for a thread that may outlive it."""
    return dist.isend(tensor, peer, group, tag) if _own is None else _own.send([tensor], peer, tag)


def irecv(
    tensor: torch.Tensor, peer: int, tag: int = 0, group: dist.ProcessGroup | None = None
) -> dist.Work | None:
    """Start receiving into a tensor, which may be longer than the message."""
    return dist.irecv(tensor, peer, group, tag) if _own is None else _own.recv([tensor], peer, tag)
