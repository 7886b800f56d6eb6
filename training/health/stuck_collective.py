"""Detects a main thread that will never return from a collective of a disconnected group.

When a connection ends, gloo fails the messages that are queued, but forgets one that is halfway
through. Its collective then lasts until the group's timeout. The larger the tensors, the likelier
that is. Under NCCL, torch goes on polling a call that an abort has overtaken, and an abort waits
for a communicator that is still starting.
"""

import sys
import threading
import time
from pathlib import Path

import torch

from regrow.training import torch_compat
from regrow.training.distributed import nccl, process_group, transfer

_TORCH = Path(torch.__file__).parent
_TRANSFER = transfer.__file__
# Where the thread can wait for a peer. Destroying a group waits for its collectives too.
_BLOCKING_FILES = (
    _TRANSFER,
    process_group.__file__,
    nccl.__file__,
    *(f"{_TORCH}/{path}" for path in torch_compat.BLOCKING_PATHS),
)
_CPU_SECONDS = 0.4
# With a GPU, the main thread also sleeps while the device works.
_GPU_SECONDS = 30.0
# So many polls are needed too, so that a pause of the whole process does not count.
_MIN_POLLS = 6


class StuckCollectiveDetector:
    """Watches the main thread's stack and CPU time, from another thread."""

    def __init__(self) -> None:
        self._thread = threading.main_thread().ident or 0
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._used, self._since, self._polls = 0, time.monotonic(), 0

    def is_stuck(self, *, freeing: bool, over_nccl: bool) -> bool:
        """Poll the main thread.

        `freeing` says that it is collecting garbage, the group included.
        """
        used, frame = time.clock_gettime_ns(self._clock), sys._current_frames()[self._thread]
        file = frame.f_code.co_filename
        working = used != self._used and not over_nccl  # there it spins while it waits
        if working or not (freeing or file.startswith(_BLOCKING_FILES)):
            self._used, self._since, self._polls = used, time.monotonic(), 0
        self._polls += 1
        timeout = (
            _GPU_SECONDS if torch.cuda.is_initialized() and file != _TRANSFER else _CPU_SECONDS
        )
        timeout = nccl.RELEASE_SECONDS if over_nccl else timeout
        return self._polls > _MIN_POLLS and time.monotonic() > self._since + timeout
