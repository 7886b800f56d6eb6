"""Injects the faults that `regrow fault` asks of a worker, into its real gradients and sockets."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from regrow.core.protocol.messages import DRILL_VARIABLE
from regrow.training.util import sockets

_SLOWDOWN = 3
_kind = ""
_last_woke: float | None = None


def poll() -> None:
    """Read which drill is wanted. The watchdog's thread does, so that no step waits for a file."""
    global _kind
    if path := os.environ.get(DRILL_VARIABLE):
        with contextlib.suppress(OSError):
            _kind = Path(path).read_text()
    if _kind == "cut-node":
        sockets.drop_group_packets()


@contextlib.contextmanager
def injecting(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inject the current drill's fault into the backward pass inside."""
    if _kind == "hang":
        Path(os.environ[DRILL_VARIABLE]).unlink(missing_ok=True)
        # A new source location each time, or a second drill would pass for a known pause.
        stuck = compile("never.wait()", f"<fire drill at {time.time():.0f}>", "exec")
        exec(stuck, {"never": threading.Event()})
    elif _kind == "slow-node":
        _slow_down()
    corrupt = {"nan": _with_nan, "flip-bits": _with_a_bit_flipped}.get(_kind)
    with contextlib.ExitStack() as hooks:
        for parameter in parameters if corrupt else ():
            hooks.enter_context(parameter.register_hook(corrupt))
        yield


def _slow_down() -> None:
    global _last_woke
    time.sleep((_SLOWDOWN - 1) * min(time.monotonic() - _last_woke, 1) if _last_woke else 0)
    _last_woke = time.monotonic()


def _with_nan(gradient: torch.Tensor) -> torch.Tensor:
    return gradient * float("nan")


def _with_a_bit_flipped(gradient: torch.Tensor) -> torch.Tensor:
    """Flip a bit of the mantissa, which leaves the number finite and plausible."""
    if gradient.is_sparse or not gradient.numel():
        return gradient
    flipped = gradient.clone(memory_format=torch.contiguous_format)
    flipped.view(-1).view(torch.uint8)[gradient.element_size() - 2] ^= 0b1000
    return flipped
