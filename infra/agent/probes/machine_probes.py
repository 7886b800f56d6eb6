"""The probes of a node's compute, memory and disk. They run in a forked child, not the agent."""

import contextlib
import os
import platform
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import psutil
import torch

from regrow.core.common.model import Model
from regrow.core.common.units import count
from regrow.core.config.check_spec import CheckSpec, UserProbe
from regrow.core.health import grading
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ProbeResults
from regrow.infra.agent.probes import link_probes, nccl_probes, program_probes

_MATRIX_SIZE = 192
_HADAMARD_SIZES = {"cpu": 128, "cuda": 4096}
_MIB = 2**20
_PATTERN_BYTES = 16 * _MIB
_BLOCK_BYTES = 256 * _MIB
_HOST_PATTERN_BYTES = 1024 * _MIB
_MIN_FREE_BYTES = 64 * _MIB
_THOROUGH_SECONDS = 1.0
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class MachineProbe(Model):
    """Describes the probes that need no peer."""

    kind: Literal["machine"] = "machine"
    spec: CheckSpec
    scratch: str
    dedicated: bool


ProbeSpec = (
    MachineProbe
    | link_probes.PairProbe
    | nccl_probes.NcclProbe
    | program_probes.DcgmProbe
    | UserProbe
)


class ProbeFailed(Exception):
    """A probe has shown that the machine is faulty."""

    pass


def run(probe_spec: ProbeSpec) -> ProbeResults:
    """Run a probe of any kind in this process."""
    match probe_spec:
        case MachineProbe():
            return _examine(probe_spec)
        case link_probes.PairProbe():
            return ProbeResults(probes=link_probes.run(probe_spec))
        case nccl_probes.NcclProbe():
            return ProbeResults(probes=nccl_probes.run(probe_spec))
        case program_probes.DcgmProbe():
            return ProbeResults(probes=[program_probes.run_diag(probe_spec)])
        case UserProbe():
            return ProbeResults(probes=[program_probes.run_user_probe(probe_spec)])


def _examine(machine: MachineProbe) -> ProbeResults:
    gpus = link_probes.count_gpus()
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]
    seconds = machine.spec.stress_seconds(dedicated=machine.dedicated, gpus=gpus)
    thorough = machine.dedicated and seconds >= _THOROUGH_SECONDS
    probes = [
        grading.of_gpus(gpus, machine.spec.gpus, fitted=is_fitted(dedicated=machine.dedicated)),
        _attempt("compute", lambda: compute(devices, seconds)),
        _attempt("memory", lambda: memory(devices, thorough=thorough)),
        _attempt("disk", lambda: disk(Path(machine.scratch))),
    ]
    try:
        return ProbeResults(probes=probes, platform=_platform(gpus), gpus=gpus)
    except RuntimeError as error:
        return ProbeResults(probes=[grading.doubtful("gpus", str(error)), *probes[1:]])


def _attempt(name: str, probe: Callable[[], str]) -> ev.Probe:
    try:
        return grading.passed(name, probe())
    except ProbeFailed as error:
        return grading.failed(name, str(error))
    except (RuntimeError, OSError, MemoryError) as error:
        return grading.doubtful(name, f"{type(error).__name__}: {error}")


def is_fitted(*, dedicated: bool) -> bool:
    """Return whether the machine has a GPU for torch, without asking a driver that may be down."""
    if not torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A container sees its host's bus, so the bus tells only on a machine of the node's own.
    for device in _PCI_DEVICES.glob("*") if dedicated else ():
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return any(Path("/dev").glob("nvidia[0-9]*"))


def compute(devices: list[torch.device], seconds: float = 0.0) -> str:
    """Check matrix products on all devices at once, as weak power or cooling shows only then."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    problems = [(device, problem) for device in devices for problem in _problems(device)]
    deadline, products = time.monotonic() + seconds, 0
    while not products or time.monotonic() < deadline:
        # Reading a count waits for its GPU, so all are started first.
        counts = [(left @ right != known).sum() for _, (left, right, known) in problems]
        for (device, (*_, known)), wrong in zip(problems, counts, strict=True):
            if wrong:
                entries = f"{int(wrong)} of {known.numel()} entries"
                raise ProbeFailed(f"{entries} of a product are wrong on {device}")
        products += len(problems)
    return f"{count(products, 'known answer')} on {', '.join(map(str, devices))}"


def _problems(device: torch.device) -> list[list[torch.Tensor]]:
    """Make factors and their products. Each sum is an integer below 2**24, and so is exact."""
    # Entry (i, j) is the sum over k of (i + k)(k - j), which has a closed form and uses many bits.
    n = _MATRIX_SIZE
    index = torch.arange(n)
    i, j = index[:, None], index[None, :]
    known = (i - j) * (n * (n - 1) // 2) + (n - 1) * n * (2 * n - 1) // 6 - n * i * j
    problems = [[one.float().to(device) for one in (i + j, i - j, known)]]
    # A Hadamard matrix squares to n times the identity, at any size and in bfloat16 too.
    n, signs = _HADAMARD_SIZES[device.type], torch.ones(1, 1, device=device)
    while len(signs) < n:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    for dtype in [torch.float32, *([torch.bfloat16] if device.type == "cuda" else [])]:
        problems.append([one.to(dtype) for one in (signs, signs, n * torch.eye(n, device=device))])
    return problems


def memory(devices: list[torch.device], *, thorough: bool = False) -> str:
    """Check that memory is free, and that each device keeps bit patterns."""
    free = psutil.virtual_memory().available
    if free < _MIN_FREE_BYTES:
        raise ProbeFailed(f"only {free // _MIB} MiB of memory is free")
    for device in devices:
        if not thorough:
            _keep_patterns(device, _PATTERN_BYTES)
        elif device.type == "cuda":
            _keep_patterns(device, torch.cuda.mem_get_info(device)[0] * 3 // 4)
        else:
            _keep_patterns(device, min(free // 8, _HOST_PATTERN_BYTES))
    return f"{free / 2**30:.1f} GiB of memory free"


def _keep_patterns(device: torch.device, size: int) -> None:
    """Write distinct values to all blocks before reading any, so that an overlap shows."""
    cells = min(size, _BLOCK_BYTES) // 8
    number = max(size // _BLOCK_BYTES, 1)
    blocks = [torch.empty(cells, dtype=torch.int64, device=device) for _ in range(number)]
    for pattern in (0x5555_5555_5555_5555, ~0x5555_5555_5555_5555):
        for index, block in enumerate(blocks):
            block.fill_(pattern ^ index)
        if not all((block == pattern ^ index).all() for index, block in enumerate(blocks)):
            raise ProbeFailed(f"memory on {device} did not keep a pattern")


def disk(scratch: Path) -> str:
    """Check that the folder has room, and that a file reads back as it was written."""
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


def _platform(gpus: int) -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    device = torch.cuda.get_device_name(0) if gpus else cpu
    return f"torch {torch.__version__} on {device} with OMP_NUM_THREADS={torch.get_num_threads()}"
