"""`regrow.elastic_event_detected`, for a script that keeps its own loop and checkpoints."""

import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist

from regrow.core.protocol.messages import MAILBOX_VARIABLE, Flag
from regrow.training.util import sigterm
from regrow.training.util.agent_link import AgentLink


def elastic_event_detected() -> bool:
    """Return True when the script should save and exit: for a resize, a preemption or a stop.

    It is a collective. Call it on every rank at the same point, such as the end of each step.
    Outside `regrow run` it is always False.
    """
    if MAILBOX_VARIABLE not in os.environ:
        return False
    _listen()
    raised = _file("raised").exists()
    if dist.is_initialized():
        device = "cpu" if "cpu:" in dist.get_backend_config() else _own_gpu()
        dist.all_reduce(votes := torch.tensor([int(raised)], device=device))
        raised = bool(votes)
    if raised:  # its agent may not have heard yet, and would take the exit for the job's end
        _file("seen").touch()
    return raised


def _own_gpu() -> str:
    """Return this rank's GPU. A script may move its tensors there and never call `set_device`."""
    by_rank = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    return f"cuda:{torch.cuda.current_device() or by_rank}"


@functools.cache
def _listen() -> None:
    # A scheduler signals every process of a node, and this one is needed for the save.
    if (link := AgentLink.inherited()) and sigterm.guard(link):
        _file("guarded").touch()
    _file("listening").touch()


def _file(flag: Flag) -> Path:
    return Path(f"{os.environ[MAILBOX_VARIABLE]}.{flag}")
