"""A generation's NCCL communicators: starting them, confirming their results and aborting them.

An aborted kernel stops copying but still signals its peers. So a collective can end in garbage,
with no error, on a rank that has not aborted and has not yet heard of any fault.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist

from regrow.core.health import nccl
from regrow.training import torch_compat
from regrow.training.distributed import flight_recorder, transfer
from regrow.training.util import devices
from regrow.training.util.background_thread import BackgroundThread

BACKEND = "cpu:gloo,cuda:nccl"
# After an abort, a worker gets this long to return from NCCL, and its GPU to go idle.
RELEASE_SECONDS = 10.0
# Where no recovery waits for it, a slow abort does no harm.
ABORT_SECONDS = 60.0
_POLL_SECONDS = 0.002
_CLOSE_SECONDS = 0.5
_BARRIER_TAG = 0x52660000  # far from a script's, and below those of the gradients


def gpu_id(device: torch.device) -> str | None:
    """Identify a GPU as NCCL does, which refuses two ranks with the same ID.

    To NCCL, another NCCL_HOSTID means another machine.
    """
    if device.type != "cuda":
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def is_in_use() -> bool:
    """Whether the default process group has an NCCL backend."""
    return "nccl" in dist.get_backend_config()


def has_failed() -> bool:
    """Whether NCCL has reported an error. With torch's handling off, nothing else would tell."""
    for group in torch_compat.all_process_groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # a group over gloo alone
            if torch_compat.cuda_backend(group).get_error().name != "SUCCESS":
                return True
    return False


class Communicators:
    """The NCCL communicators of the default group and its sub-groups. Any thread may abort them."""

    def __init__(self, device: torch.device) -> None:
        self.warning = nccl.nvls_warning(os.environ)
        self._device = device
        self._confirmed: dict[str, int] = {}
        self._aborted_at: float | None = None
        self._aborts: dict[dist.ProcessGroup, threading.Thread] = {}
        self._draining: threading.Thread | None = None
        self._barriers = BackgroundThread("regrow-barriers")
        self._last_barrier: Future[torch.Tensor] | None = None
        torch.get_device_module(device).set_device(device)  # each thread has its own
        os.environ.update(nccl.settings(os.environ))

    def start(self) -> None:
        """Start the communicator now, and not at the first collective, after the slowest set-up.

        torch cannot abort a communicator that waits for its peers to start theirs.
        """
        dist.all_reduce(torch.zeros(1, device=self._device))

    @property
    def aborted(self) -> bool:
        return self._aborted_at is not None

    @property
    def is_confirmed(self) -> bool:
        """Whether this rank has queued no collective since `confirm`."""
        return bool(self._confirmed) and self._confirmed == _enqueued()

    def confirm(self) -> None:
        """Raise unless every rank has finished its collectives so far without an abort."""
        enqueued = _enqueued()
        self.finish()
        self.join_barrier()
        self.wait_for_barriers()
        self._confirmed = enqueued

    def join_barrier(self) -> None:
        """Answer the other ranks' `confirm`, over gloo, which does report a lost peer.

        gloo's own barrier would mix with the collectives of the script's threads, such as those of
        `dcp.async_save`.
        """
        group, token = dist.group.WORLD, torch.zeros(1, device="cpu")
        self._last_barrier = self._barriers.run(
            lambda: transfer.tree_sum(token, _BARRIER_TAG, group)
        )

    def wait_for_barriers(self) -> None:
        """Wait for the barriers joined. A rank must before it returns, as a slower one needs it."""
        if self._last_barrier:
            transfer.wait_for_thread(self._last_barrier, self._require_unaborted)

    def finish(self) -> None:
        """Wait for this rank's collectives on all streams, and raise if any was cut short."""
        self._synchronize()
        self._require_unaborted()
        if has_failed():
            raise dist.DistBackendError("NCCL communicator encountered error")

    def _require_unaborted(self) -> None:
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")

    def abort(self) -> None:
        """Start aborting every group, all at once, as one abort can wait for another's kernels.

        The groups stay registered, so that the script's next collective fails as a victim's.
        """
        self._aborted_at = self._aborted_at or time.monotonic()
        for group in set(torch_compat.all_process_groups()) - self._aborts.keys():
            self._aborts[group] = _in_thread(group.abort)
        self._draining = self._draining or _in_thread(self._synchronize)

    def wait_for_abort(self) -> bool:
        """Wait until the aborts have ended and the GPU is idle. False if that takes too long."""
        assert self._aborted_at
        while not self.is_drained or any(map(threading.Thread.is_alive, [*self._aborts.values()])):
            if time.monotonic() > self._aborted_at + ABORT_SECONDS:
                return False
            time.sleep(_POLL_SECONDS)  # in this file, where `StuckCollectiveDetector` looks
        return True

    def wait_until_drained(self) -> bool:
        """Wait for the GPU to finish what was queued before the abort. False if it does not."""
        assert self._draining
        self._draining.join(RELEASE_SECONDS)
        return self.is_drained

    def close(self) -> None:
        self._barriers.close(_CLOSE_SECONDS)  # gloo can forget a message that was cut short
        self._aborts.clear()

    @property
    def is_drained(self) -> bool:
        """Whether the GPU has finished all that was queued before the abort."""
        return self._draining is not None and not self._draining.is_alive()

    @property
    def has_hung_gpu(self) -> bool:
        """Whether a kernel is stuck. An abort ends every kernel that only waits for a peer."""
        waited = time.monotonic() - (self._aborted_at or time.monotonic())
        if waited < RELEASE_SECONDS or self.is_drained:
            return False
        used = devices.utilization()
        return used is not None and not used.touches_memory

    def _synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize(self._device)


def _enqueued() -> dict[str, int]:
    return {group: status.enqueued for group, status in flight_recorder.read("nccl").items()}


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(RuntimeError):  # a broken device, which the main thread finds too
            work()

    thread = threading.Thread(target=run, name="regrow-abort", daemon=True)
    thread.start()
    return thread
