"""Reads how far each process group's collectives have come, from torch's flight recorder."""

import contextlib
import json
from typing import Literal, NamedTuple

from regrow.training import torch_compat


class GroupStatus(NamedTuple):
    """The sequence numbers of a group's latest collectives, or -1."""

    enqueued: int
    started: int  # on the GPU. Known only for NCCL, and with TORCH_NCCL_ENABLE_TIMING
    completed: int  # or failed


def read(backend: Literal["gloo", "nccl"]) -> dict[str, GroupStatus]:
    """Return each group's status. Empty if the recorder is off, or torch has changed its format.

    It leaves out the single collectives. To list those, torch would query the GPU while it holds
    the GIL, and no thread could abort a collective if that query hung.
    """
    with contextlib.suppress(AttributeError, TypeError, KeyError, ValueError, RuntimeError):
        record = json.loads(torch_compat.dump_flight_recorder(backend))
        return {
            backend + group: GroupStatus(
                *(int(one[f"last_{at}_collective"]) for at in GroupStatus._fields)
            )
            for group, one in record["pg_status"].items()
        }
    return {}
