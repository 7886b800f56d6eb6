"""The checks that a node passes before it joins. They run in a forked child, never in the agent."""

import os
import platform
import shutil
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from regrow.core import events as ev
from regrow.core.messages import Address, Findings
from regrow.core.model import Model

COLLECTIVE_SECONDS = 30.0
_MATRIX_SIZE = 192
_MIB = 2**20
_PATTERN_BYTES = 16 * _MIB
_MIN_FREE_BYTES = 64 * _MIB


class Assignment(Model):
    store: Address
    rank: int
    scratch: str | None  # None for a node that only serves as the peer


class ProbeFailed(Exception):
    pass


def run(assignment: Assignment) -> Findings:
    probes = [_attempt("collective", lambda: collective(assignment.store, assignment.rank))]
    if assignment.scratch is None:
        return Findings(probes=probes)
    scratch = Path(assignment.scratch)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]
    own = [
        _attempt("compute", lambda: compute(devices)),
        _attempt("memory", lambda: memory(devices)),
        _attempt("disk", lambda: disk(scratch)),
    ]
    return Findings(probes=own + probes, platform=_platform(gpus), gpus=gpus)


def _attempt(name: str, probe: Callable[[], str]) -> ev.Probe:
    try:
        return ev.Probe(name=name, passed=True, detail=probe())
    except (ProbeFailed, RuntimeError, OSError, MemoryError) as error:
        return ev.Probe(name=name, passed=False, detail=str(error).partition("\n")[0][:300])


def compute(devices: list[torch.device]) -> str:
    """Entry (i, j) of the product is the sum over k of (i + k)(k - j), which has a closed form.

    Every partial sum is a whole number below 2**24, so the answer is exact in any order.
    """
    n = _MATRIX_SIZE
    index = torch.arange(n)
    i, j = index[:, None], index[None, :]
    known = (i - j) * (n * (n - 1) // 2) + (n - 1) * n * (2 * n - 1) // 6 - n * i * j
    for device in devices:
        product = (i + j).float().to(device) @ (i - j).float().to(device)
        if wrong := int((product.cpu() != known).sum()):
            raise ProbeFailed(f"{wrong} of {n * n} entries of a product are wrong on {device}")
    return f"known answer on {', '.join(map(str, devices))}"


def memory(devices: list[torch.device]) -> str:
    free = psutil.virtual_memory().available
    if free < _MIN_FREE_BYTES:
        raise ProbeFailed(f"only {free // _MIB} MiB of memory is free")
    for device in devices:
        cells = torch.empty(_PATTERN_BYTES // 8, dtype=torch.int64, device=device)
        for pattern in (0x5555_5555_5555_5555, ~0x5555_5555_5555_5555):
            if not bool((cells.fill_(pattern) == pattern).all()):
                raise ProbeFailed(f"memory on {device} did not keep a pattern")
    return f"{free / 2**30:.1f} GiB of memory free"


def disk(scratch: Path) -> str:
    scratch.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(scratch).free
    if free < _MIN_FREE_BYTES:
        raise ProbeFailed(f"only {free // _MIB} MiB is free in {scratch}")
    path, content = scratch / "probe", os.urandom(_MIB)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # to read it from the disk
    same = path.read_bytes() == content
    path.unlink()
    if not same:
        raise ProbeFailed(f"a file in {scratch} read back differently")
    return f"{free / 2**30:.1f} GiB of disk free"


def collective(address: Address, rank: int) -> str:
    timeout = timedelta(seconds=COLLECTIVE_SECONDS)
    store = dist.TCPStore(address.host, address.port, is_master=False, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    ramp = torch.arange(2**16)
    values = ramp * (rank + 1)
    dist.all_reduce(values)
    store.set(f"done/{rank}", "")
    store.wait([f"done/{1 - rank}"])  # leaving early would fail the peer's half
    if not torch.equal(values, 3 * ramp):
        raise ProbeFailed("an all-reduce with its peer gave a wrong sum")
    return "all-reduce with a peer"


def _platform(gpus: int) -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    device = torch.cuda.get_device_name(0) if gpus else cpu
    return f"torch {torch.__version__} on {device} with OMP_NUM_THREADS={torch.get_num_threads()}"
