"""Finds and ends the processes that Regrow started, and no others."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5.0
_POLL_SECONDS = 0.01
_SUSPEND_SECONDS = 5.0
_SUSPEND_POLL_SECONDS = 0.001


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, whatever its process group."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def on_parent_death(number: signal.Signals) -> None:
    """Have the kernel send this process a signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def _identity(pid: int) -> str:
    """Add the start time and boot id to a pid, as a pid alone is reused."""
    started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{pid} {int(started)} {boot}"


def write_pid_file(path: Path, pid: int) -> None:
    """Write a pid file that a later process with the same pid does not match."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        path.write_text(_identity(pid))


def read_pid_file(path: Path) -> psutil.Process | None:
    """Return the process that a pid file names, if it still runs."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        written = path.read_text()
        process = psutil.Process(int(written.partition(" ")[0]))
        if _identity(process.pid) == written and is_alive(process):
            return process
    return None


def is_alive(process: psutil.Process) -> bool:
    """Whether the process runs, and is no zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    """Return the process and all of its descendants."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    """Signal each process that still exists and may be signalled."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


def wait_gone(processes: Collection[psutil.Process], seconds: float) -> bool:
    """Wait for the processes to end, and return whether they did in time."""
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _is_resource_tracker(process: psutil.Process) -> bool:
    """These free the shared memory of dead processes, and then exit by themselves."""
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return (
            "multiprocessing.resource_tracker import" in command or "torch_shm_manager" in command
        )
    return False


def _kill_except_trackers(members: list[psutil.Process]) -> None:
    send_signal([one for one in members if not _is_resource_tracker(one)], signal.SIGKILL)
    send_signal(members, signal.SIGCONT)


def _is_on_cpu(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_RUNNING
    return False


def _suspend(members: list[psutil.Process], deadline: float) -> None:
    """A fork that is under way outlasts the signal, so this waits for the signal to act."""
    others = [one for one in members if one.pid != os.getpid() and not _is_resource_tracker(one)]
    send_signal(others, signal.SIGSTOP)
    while any(map(_is_on_cpu, others)) and time.monotonic() < deadline:
        time.sleep(_SUSPEND_POLL_SECONDS)


def kill_tree(process: psutil.Process) -> None:
    """Kill the process and its descendants, letting resource trackers clean up first."""
    members: list[psutil.Process] = []
    deadline = time.monotonic() + _SUSPEND_SECONDS  # another user's process cannot be stopped
    try:
        # Stopped first, as a child that is forked after the listing would outlive its parent.
        while new := [one for one in with_descendants(process) if one not in members]:
            members += new
            if time.monotonic() > deadline:
                break
            _suspend(new, deadline)
    finally:  # or an interrupt would leave them stopped
        _kill_except_trackers(members)
    if not wait_gone(members, _KILL_SECONDS):
        send_signal(members, signal.SIGKILL)


def kill_children(spared: Collection[int] = ()) -> None:
    """Kill this process's children and their descendants. The caller must adopt orphans."""
    ended: set[psutil.Process] = set()
    while True:  # one may fork between being listed and being killed
        members = [one for child in _children(spared) for one in with_descendants(child)]
        members += _children(spared)  # with those that were orphaned meanwhile
        if not (new := [one for one in dict.fromkeys(members) if one not in ended]):
            return
        _kill_except_trackers(new)
        ended.update(new)


def _children(spared: Collection[int]) -> list[psutil.Process]:
    pid, found = os.getpid(), []
    try:  # far quicker than psutil's walk over every process, where the kernel offers it
        children = list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except FileNotFoundError:
        children = [child.pid for child in psutil.Process().children()]
    for child in children:
        if child not in spared:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(child))
    return found


def handles(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
