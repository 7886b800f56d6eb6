"""Describes the signs of a fault, and tells its victims' reports from its culprit's."""

import re

from regrow.core.job import events as ev
from regrow.core.job.state import FaultSign

_LOST_PEER = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed|Application timeout caused pair closure"
    r"|Dist(Network|Store)Error|NCCL (error|communicator was aborted)|ncclRemoteError"
    r"|Watchdog caught collective operation timeout"
    r"|retrieving ncclUniqueId|NCCL communicator encountered error"
)


def mentions_lost_peer(text: str) -> bool:
    """Whether an error's text is one that gloo or NCCL gives when another rank has gone."""
    return _LOST_PEER.search(text) is not None


def is_victim(sign: FaultSign) -> bool:
    """Whether the sign only says that some other rank went away."""
    if isinstance(sign, ev.NodeLost) or sign.how not in ("error", "exit"):
        return False
    return mentions_lost_peer(f"{sign.error}\n{sign.traceback}")


def describe(sign: FaultSign) -> str:
    """Return one line that says what failed, and where."""
    if isinstance(sign, ev.NodeLost):
        return f"{sign.node} {sign.reason}"
    where = f"rank {sign.rank} on {sign.node}"
    if is_victim(sign):
        return f"{where} lost its connection to a peer"
    if sign.how in ("nonfinite", "corruption", "diverged"):
        return sign.error
    if sign.how in ("exit", "signal", "oom", "log_rule", "hang"):
        return f"{where} {sign.error}"
    at = "" if sign.step is None else f" in step {sign.step}"
    first_line = sign.error.partition("\n")[0].rstrip(".")
    return f"{where} failed{at}: {first_line:.300}"
