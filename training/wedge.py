"""Tells when the main thread will never come back from a group that has been cut.

When a connection ends, gloo fails the messages that wait for their turn, but forgets one that is
halfway through. Its collective then lasts until the group's timeout. The larger the tensors, the
likelier that is. Under NCCL, torch goes on polling a call that an abort has overtaken, and an abort
waits for a communicator that is still starting.
"""

import sys
import threading
import time
from pathlib import Path

import torch

from regrow.training import group, nccl, torch_compat, transfer

_TORCH = Path(torch.__file__).parent
_TRANSFER = transfer.__file__
# Where it can wait for a peer. Destroying a group waits for its collectives too.
_FILES = (
    _TRANSFER,
    group.__file__,
    nccl.__file__,
    *(f"{_TORCH}/{path}" for path in torch_compat.BLOCKING_PATHS),
)
_SECONDS = 0.4
# There the main thread also sleeps while the device works.
_GPU_SECONDS = 30.0
# So that a pause of the whole process does not pass for it.
_LOOKS = 6


class WedgeWatch:
    def __init__(self) -> None:
        self._thread = threading.main_thread().ident or 0
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._used, self._since, self._looks = 0, time.monotonic(), 0

    def is_wedged(self, *, freeing: bool, over_nccl: bool) -> bool:
        """Ask again and again. `freeing`: it is collecting garbage, among which is the group."""
        used, frame = time.clock_gettime_ns(self._clock), sys._current_frames()[self._thread]
        file = frame.f_code.co_filename
        working = used != self._used and not over_nccl  # there it spins while it waits
        if working or not (freeing or file.startswith(_FILES)):
            self._used, self._since, self._looks = used, time.monotonic(), 0
        self._looks += 1
        patience = _GPU_SECONDS if torch.cuda.is_initialized() and file != _TRANSFER else _SECONDS
        patience = nccl.RELEASE_SECONDS if over_nccl else patience
        return self._looks > _LOOKS and time.monotonic() > self._since + patience
