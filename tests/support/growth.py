"""What a running job holds, counted now and then, and how that changes with its faults."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from regrow.core.checkpoint.layout import ARCHIVE
from regrow.infra.analysis import overview

_LOOKS = 5
_LOOK_SECONDS = 0.1
_KINDS_OF_FILE = {"journal.jsonl": "journal", "curve.jsonl": "curve", ".log": "logs"}


class Change(NamedTuple):
    """The medians of the first and the last third of a series."""

    role: str
    pid: int | None
    measure: str
    early: float
    late: float
    apart: float  # in faults
    watched: int  # for so many faults


class Census:
    def __init__(self, job, temporary):
        self._job, self._temporary = job, temporary
        self._shared = set()  # the inodes in /dev/shm that the job has had
        self.series = defaultdict(dict)  # by role, pid and measure: the value after so many faults

    def take(self, faults, state):
        """The least of a few looks, as a checkpoint or a request to Prefect may be under way."""
        everyone, looks = self._job.site.processes(), []
        self._shared.update(*map(_shared_inodes, everyone))
        owners = self._owners(state)
        for _ in range(_LOOKS):
            looks.append({("job", None, k): v for k, v in self._of_the_job(owners).items()})
            for process, role in owners.items():
                with contextlib.suppress(psutil.Error, OSError):
                    looks[-1] |= {(role, process.pid, k): v for k, v in _held(process).items()}
            time.sleep(_LOOK_SECONDS)
        for key in set.intersection(*map(set, looks)):
            self.series[key][faults] = min(look[key] for look in looks)

    def changes(self, least_faults):
        """Of all that was watched for so many faults."""
        for key, values in sorted(self.series.items()):
            counts = sorted(values)[1:]  # at first it is still loading code and filling pools
            if len(counts) > 1 and (watched := counts[-1] - min(values)) >= least_faults:
                third = max(len(counts) // 3, 1)
                early, late = counts[:third], counts[-third:]
                figures = (median(values[count] for count in part) for part in (early, late))
                yield Change(*key, *figures, median(late) - median(early), watched)

    def left_in_shared_memory(self):
        """Other tests use /dev/shm too."""
        return [entry for entry in os.scandir("/dev/shm") if entry.inode() in self._shared]

    def _owners(self, state):
        roles = {psutil.Process(self._job.process.pid): "controller"}
        for node in state.nodes_with("admitted"):
            with contextlib.suppress(psutil.Error):
                agent = psutil.Process(node.pid)
                roles |= {agent: "agent", agent.parent(): "agent fork server"}
                roles |= dict.fromkeys(agent.children(), "worker fork server")
                roles |= dict.fromkeys(map(psutil.Process, node.worker_pids), "worker")
        return roles

    def _of_the_job(self, owners):
        everyone = {process.pid for process in self._job.site.processes()}
        # A zombie has no environment to be known by.
        parents = {one.pid: one.info["ppid"] for one in psutil.process_iter(["ppid"])}
        everyone |= {pid for pid, parent in parents.items() if parent in everyone}
        # A dead controller's fork server stays for as long as one of its nodes does.
        fork_servers = {one.pid for one, role in owners.items() if role == "agent fork server"}
        everyone -= {pid for pid in fork_servers if parents.get(pid) != self._job.process.pid}
        found = Counter(processes=sum(not _draws_artifacts(pid) for pid in everyone))
        found["files in /dev/shm"] = len(self.left_in_shared_memory())
        for top in (self._job.site.home, self._temporary):
            for folder, folders, files in os.walk(top):
                folders[:] = set(folders) - {ARCHIVE}
                found["files"] += len(folders) + len(files)
                for name in files:
                    kind = _KINDS_OF_FILE.get(name) or _KINDS_OF_FILE.get(Path(name).suffix)
                    with contextlib.suppress(FileNotFoundError):
                        found[f"{kind or 'other'} kB"] += Path(folder, name).lstat().st_size / 1e3
        return found


def _draws_artifacts(pid):
    """One such process comes and goes, once the journal is long."""
    with contextlib.suppress(psutil.Error):
        return overview.__name__ in psutil.Process(pid).cmdline()
    return False


def _held(process):
    """Memory is what no file backs: a library's pages come in as its code is first run."""
    memory, in_snapshots = process.memory_info(), 0
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(descriptor.readlink()).startswith("/memfd:"):
                in_snapshots += descriptor.stat().st_size
    return {
        "memory kB": (memory.rss - memory.shared + in_snapshots) / 1e3,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }


def _shared_inodes(process):
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return {int(line.split()[4]) for line in maps if " /dev/shm/" in line}
    return set()
