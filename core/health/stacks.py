"""Tells a stack in the script's own code from one in a part of training that never pauses."""

import re
from collections.abc import Iterable

from regrow.core.common.package import path_suffix

StackFrame = tuple[str, str]  # a frame's file and function

_FILES = re.compile(
    r"/torch/(autograd|optim|nn/parallel|distributed/(fsdp|optim|pipelining|tensor))/"
    r"|/torch/(nn/functional|nn/utils/clip_grad|amp/grad_scaler|distributed/distributed_c10d)\.py"
)
_REDUCTION_FILES = (
    path_suffix("regrow.training.reduction.exact"),
    path_suffix("regrow.training.reduction.exchange"),
    path_suffix("regrow.training.reduction.external"),
    path_suffix("regrow.training.distributed.transfer"),
)
# `Module.__call__`, and what the Trainer and Lightning call their forward pass.
_FUNCTIONS = {"_call_impl", "forward", "backward", "training_step", "compute_loss"}
_DUMPED = re.compile(r'File "(.*)", line \S+ in (.*)')


def is_own_code(calls: Iterable[StackFrame]) -> bool:
    """Whether the stack is outside forward, backward, the optimizer and collectives."""
    return not any(
        function in _FUNCTIONS or _FILES.search(file) or file.endswith(_REDUCTION_FILES)
        for file, function in calls
    )


def from_dump(lines: Iterable[str]) -> list[StackFrame]:
    """Parse the frames that `faulthandler` has written."""
    return [(found[1], found[2]) for found in map(_DUMPED.search, lines) if found]
