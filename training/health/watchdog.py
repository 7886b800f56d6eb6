"""The watchdog: a thread that tells the agent where the main thread is, and how far it has got."""

import atexit
import contextlib
import faulthandler
import mmap
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.utils.hooks import RemovableHandle

from regrow.core.common.errors import BadInput
from regrow.core.common.units import parse_seconds
from regrow.core.protocol.vitals import (
    STACK_SIGNAL,
    GpuState,
    StackSource,
    StepTiming,
    WatchdogReport,
)
from regrow.training.distributed import ddp_teardown, flight_recorder, nccl
from regrow.training.health import drills, stack_frames
from regrow.training.health.step_counter import StepCounter
from regrow.training.util import devices, sockets, verify_run
from regrow.training.util.agent_link import AgentLink

_REPORT_SECONDS = 0.25
# An unprotected script counts as past its set-up after so many collectives.
_SETTLED_COLLECTIVES = 10
_ALWAYS_BUSY = 99  # per cent


@dataclass
class WorkerStatus:
    """What the main thread publishes for the watchdog to report."""

    done: int = 0
    looping: bool | None = None  # None for an unprotected script
    pace: StepTiming | None = None
    long_sections: list[float] = field(default_factory=list)  # when each long section times out
    old_groups: frozenset[str] = frozenset()
    watchdog_pid: int = 0  # the process that has a watchdog
    # Shared with the agent, which must read it when native code holds the interpreter.
    in_micro_batch: mmap.mmap | bytearray = field(default_factory=lambda: bytearray(1))
    counter: StepCounter | None = None  # with `hooks`, for an unprotected script
    hooks: list[RemovableHandle] = field(default_factory=list)


status = WorkerStatus()


@contextlib.contextmanager
def long_section(timeout: float | str | None = None) -> Iterator[None]:
    """Mark a block in which this rank does not count as hung, however idle it looks.

    `timeout` is seconds, or has a unit (`"20m"`). After it the usual rules apply again.
    """
    try:
        until = float("inf") if timeout is None else time.monotonic() + parse_seconds(timeout)
    except ValueError as error:
        raise BadInput(f"regrow.long_section: timeout is {timeout!r}. It {error}.") from None
    status.long_sections.append(until)
    try:
        yield
    finally:
        status.long_sections.remove(until)


@contextlib.contextmanager
def micro_batch() -> Iterator[None]:
    """Mark a block in which all that the script does counts as its forward pass."""
    status.in_micro_batch[0] = 1
    try:
        yield
    finally:
        status.in_micro_batch[0] = 0


def start() -> None:
    """Start the watchdog. Call it before the script, and again if that uses the training API."""
    if status.watchdog_pid != os.getpid() and (link := AgentLink.inherited()):
        status.watchdog_pid, stopped = os.getpid(), threading.Event()
        os.ftruncate(flag := os.memfd_create("in-micro-batch"), 1)
        status.in_micro_batch = mmap.mmap(flag, 1)
        thread = threading.Thread(
            target=_watch, args=[link, stopped, flag], name="regrow-watchdog", daemon=True
        )
        thread.start()
        # A thread that is inside torch when the interpreter ends takes the process down.
        atexit.register(thread.join, 1)
        atexit.register(stopped.set)  # the last to be registered runs first
        status.counter = StepCounter(link)
        status.counter.hooks += verify_run.hold_unprotected_steps()
        status.hooks = [ddp_teardown.keep_groups(), *status.counter.hooks]
    if status.looping is not None:
        status.counter = None
        while status.hooks:
            status.hooks.pop().remove()


def stop_counting_steps() -> None:
    """Leave the steps to a protected loop, which reports them itself."""
    counter, status.counter, status.looping = status.counter, None, False
    for hook in counter.hooks if counter else ():
        hook.remove()


def begin_generation() -> None:
    """Reset the status, and ignore earlier groups, whose interrupted collectives stay pending."""
    status.done, status.looping, status.pace = 0, False, None
    status.in_micro_batch[0] = 0
    status.old_groups = frozenset(flight_recorder.read("gloo") | flight_recorder.read("nccl"))


def _watch(link: AgentLink, stopped: threading.Event, flag: int) -> None:
    descriptor = os.memfd_create("stacks")
    faulthandler.register(STACK_SIGNAL, descriptor)
    thread = threading.get_native_id()
    source = StackSource(pid=os.getpid(), thread=thread, descriptor=descriptor, flag=flag)
    before = None
    with contextlib.suppress(OSError):  # the agent is gone, or the script has closed the link
        while not stopped.wait(_REPORT_SECONDS):
            drills.poll()
            report = _observe(source, before)
            link.send(report)
            before = report.progress
            _report_steps()
        _report_steps()
        # multiprocessing has yet to wait for these, and one may be uploading the result.
        awaited = any(not child.daemon for child in multiprocessing.active_children())
        link.send(WatchdogReport(progress=-1, exiting=not awaited))


def _report_steps() -> None:
    if counter := status.counter:
        counter.flush()


def _observe(source: StackSource, before: int | None) -> WatchdogReport:
    over_gloo, over_nccl = (
        _current(flight_recorder.read("gloo")),
        _current(flight_recorder.read("nccl")),
    )
    completed = sum(max(one.completed, 0) for one in over_gloo + over_nccl)
    report = WatchdogReport(
        source=source,
        progress=completed + status.done,
        done=status.done,
        looping=completed >= _SETTLED_COLLECTIVES if status.looping is None else status.looping,
        in_long_section=max(status.long_sections, default=0) > time.monotonic(),
        pace=status.pace,
    )
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if report.progress != before or frame is None:
        return report
    gpu, pending = _nccl_state(over_nccl), any(one.enqueued > one.completed for one in over_gloo)
    if over_nccl and not gpu and stack_frames.is_in_transfer(frame):
        gpu = "finished"
    waiting = gpu != "stalled" if gpu else stack_frames.is_waiting(frame, pending=pending)
    (stack, location), spinning = stack_frames.describe(frame), stack_frames.is_spinning(frame)
    loop = counter.loop if (counter := status.counter) else []
    own_code = not (waiting or status.in_micro_batch[0]) and stack_frames.is_in_own_code(
        frame, loop
    )
    del frame  # or it would keep that function's tensors alive
    used = devices.GpuUtilization() if waiting else devices.utilization()
    if used is None:  # so nothing shows that the GPU is not working
        waiting, gpu, used = gpu is not None, gpu and "queued", devices.GpuUtilization()
    elif not waiting and (used.touches_memory or used.kernels >= _ALWAYS_BUSY):
        gpu = None if used.touches_memory else "stalled"
    facts = {
        "waiting": waiting,
        "stack": stack,
        "place": location,
        "own_code": own_code,
        # A thread that waits for CUDA uses a whole core.
        "spinning": spinning or gpu == "stalled" or bool(used.kernels and not used.touches_memory),
        "device_active": used.touches_memory,
        "gpu": gpu,
        "socket_bytes": sockets.bytes_moved(),
    }
    return report.model_copy(update=facts)


def _current(groups: dict[str, flight_recorder.GroupStatus]) -> list[flight_recorder.GroupStatus]:
    return [one for name, one in groups.items() if name not in status.old_groups]


def _nccl_state(groups: list[flight_recorder.GroupStatus]) -> GpuState | None:
    """The host runs ahead, so only a collective that has started on the GPU waits for a peer."""
    if groups and nccl.has_failed():
        return "failed"
    if not any(one.enqueued > one.completed for one in groups):
        return None
    if all(one.started < 0 for one in groups):
        return "queued"
    return "in_collective" if any(one.started > one.completed for one in groups) else "stalled"
