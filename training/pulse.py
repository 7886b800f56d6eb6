"""A thread in each worker that tells the agent where the main thread is, and how far it has got."""

import atexit
import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from regrow.core.errors import BadInput
from regrow.core.units import parse_seconds
from regrow.core.vitals import STACK_SIGNAL, GpuState, Pace, Pulse, Source
from regrow.training import devices, drills, frames, nccl, recorder, sockets
from regrow.training.link import Link

_PULSE_SECONDS = 0.25
# A script with its own loop counts as past its set-up after so many collectives.
_SETTLED_COLLECTIVES = 10
_ALWAYS_BUSY = 99  # per cent


@dataclass
class Board:
    """What the main thread posts for the pulse to carry."""

    done: int = 0
    looping: bool | None = None  # None for a script with its own loop
    pace: Pace | None = None
    sections: list[float] = field(default_factory=list)  # when each one's excuse runs out
    old_groups: frozenset[str] = frozenset()
    beating_in: int = 0  # the process


board = Board()


@contextlib.contextmanager
def long_section(timeout: float | str | None = None) -> Iterator[None]:
    """Inside, this rank does not count as hung, however idle it looks.

    `timeout` is seconds, or has a unit (`"20m"`). After it the usual rules apply again.
    """
    try:
        until = float("inf") if timeout is None else time.monotonic() + parse_seconds(timeout)
    except ValueError as error:
        raise BadInput(f"regrow.long_section: timeout is {timeout!r}. It {error}.") from None
    board.sections.append(until)
    try:
        yield
    finally:
        board.sections.remove(until)


def start() -> None:
    if board.beating_in != os.getpid() and (link := Link.inherited()):
        board.beating_in, over = os.getpid(), threading.Event()
        thread = threading.Thread(target=_beat, args=[link, over], name="regrow-pulse", daemon=True)
        thread.start()
        # A thread that is inside torch when the interpreter ends takes the process down.
        atexit.register(thread.join, 1)
        atexit.register(over.set)  # the last to be registered runs first


def begin_generation() -> None:
    """A collective that a fault has cut short stays on record as pending."""
    board.done, board.looping, board.pace = 0, False, None
    board.old_groups = frozenset(recorder.read("gloo") | recorder.read("nccl"))


def _beat(link: Link, over: threading.Event) -> None:
    descriptor = os.memfd_create("stacks")
    faulthandler.register(STACK_SIGNAL, descriptor)
    source = Source(pid=os.getpid(), thread=threading.get_native_id(), descriptor=descriptor)
    before = None
    with contextlib.suppress(OSError):  # the agent is gone, or the script has closed the link
        while not over.wait(_PULSE_SECONDS):
            drills.look()
            pulse = _take(source, before)
            link.send(pulse)
            before = pulse.progress


def _take(source: Source, before: int | None) -> Pulse:
    over_gloo, over_nccl = _current(recorder.read("gloo")), _current(recorder.read("nccl"))
    completed = sum(max(one.completed, 0) for one in over_gloo + over_nccl)
    pulse = Pulse(
        source=source,
        progress=completed + board.done,
        done=board.done,
        looping=completed >= _SETTLED_COLLECTIVES if board.looping is None else board.looping,
        excused=max(board.sections, default=0) > time.monotonic(),
        pace=board.pace,
    )
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if pulse.progress != before or frame is None:
        return pulse
    gpu, pending = _nccl_state(over_nccl), any(one.enqueued > one.completed for one in over_gloo)
    if over_nccl and not gpu and frames.is_in_transfer(frame):
        gpu = "finished"
    waiting = gpu != "stalled" if gpu else frames.is_waiting(frame, pending=pending)
    (stack, place), spinning = frames.describe(frame), frames.is_spinning(frame)
    del frame  # or it would keep that function's tensors alive
    used = devices.Utilization() if waiting else devices.utilization()
    if used is None:  # so nothing shows that the GPU is not working
        waiting, gpu, used = gpu is not None, gpu and "queued", devices.Utilization()
    elif not waiting and (used.touches_memory or used.kernels >= _ALWAYS_BUSY):
        gpu = None if used.touches_memory else "stalled"
    facts = {
        "waiting": waiting,
        "stack": stack,
        "place": place,
        # A thread that waits for CUDA uses a whole core.
        "spinning": spinning or gpu == "stalled" or bool(used.kernels and not used.touches_memory),
        "device_active": used.touches_memory,
        "gpu": gpu,
        "socket_bytes": sockets.bytes_moved(),
    }
    return pulse.model_copy(update=facts)


def _current(groups: dict[str, recorder.Status]) -> list[recorder.Status]:
    return [one for name, one in groups.items() if name not in board.old_groups]


def _nccl_state(groups: list[recorder.Status]) -> GpuState | None:
    """The host runs ahead, so only a collective that has started on the GPU waits for a peer."""
    if groups and nccl.has_failed():
        return "failed"
    if not any(one.enqueued > one.completed for one in groups):
        return None
    if all(one.started < 0 for one in groups):
        return "queued"
    return "in_collective" if any(one.started > one.completed for one in groups) else "stalled"
