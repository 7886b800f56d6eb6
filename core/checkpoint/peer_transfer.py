"""Plans how ranks that hold the newest state send it to the peers that lack it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from regrow.core.common.model import Model
from regrow.core.protocol.messages import EncodedValues

# More would not fill one receiver's link any better.
MAX_SENDERS = 4
# Below this, one more sender costs more time than it saves.
MIN_BYTES_PER_SENDER = 2**23


class SavedValues(Model):
    """Rank 0's `run.state`, as every rank's snapshot carries it."""

    now: EncodedValues = {}


class PeerTransfer(NamedTuple):
    """One rank receiving the state from one or more others."""

    senders: list[int]
    receiver: int


def holders(held: Sequence[int | None], _: None = None) -> list[int]:
    """Returns the ranks with the newest complete step. Survivors can be one step apart."""
    newest = max((step for step in held if step is not None), default=-1)
    return [rank for rank, step in enumerate(held) if step == newest]


def plan_transfers(have: Iterable[int], world_size: int) -> Iterator[PeerTransfer]:
    """Yields the transfers in order.

    Each receiver becomes a sender, so holders double each round.
    """
    senders = list(have)
    waiting = sorted(set(range(world_size)) - set(senders))
    while waiting:
        served, waiting = waiting[: len(senders)], waiting[len(senders) :]
        each = min(len(senders) // len(served), MAX_SENDERS)
        for turn, receiver in enumerate(served):
            yield PeerTransfer(senders[turn :: len(served)][:each], receiver)
        senders = senders + served
