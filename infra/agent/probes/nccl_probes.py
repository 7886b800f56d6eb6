"""One GPU's part in an all-reduce over NCCL that may hang, and so has a process of its own."""

import os
import tempfile
import threading
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from regrow.core.common.model import Model
from regrow.core.common.units import format_seconds
from regrow.core.config.check_spec import format_rate
from regrow.core.health import grading, nccl
from regrow.core.job import events as ev
from regrow.core.protocol.messages import Address
from regrow.infra.agent.probes import link_probes

# Opening CUDA in many processes at once is slow.
RENDEZVOUS_SECONDS = 60.0
_BACKEND = "nccl"
_OVER_THE_NETWORK = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
# Errors that say nothing of a link.
_NOT_TRIED = ("out of memory", "Failed to CUDA", "Duplicate GPU")
_VERBS = Path("/sys/class/infiniband_verbs")
_DEVICES = Path("/dev/infiniband")


class NcclProbe(Model):
    """Describes one rank's part in an NCCL probe."""

    kind: Literal["all_reduce"] = "all_reduce"
    name: str
    store: Address
    group: str  # the same for all of its ranks, and for no other
    rank: int
    ranks: int
    gpu: int
    size: int  # in bytes
    seconds: float = 0.0  # for which it is repeated
    limit: float  # from when all of its ranks have met
    over_network: bool = False  # even between two GPUs of one machine
    needs_fabric: bool = False  # and over the fast one, if the machine has any


def run(probe: NcclProbe) -> list[ev.Probe]:
    """Run the all-reduce.

    The result is doubtful if it could not be tried. Once all ranks have met, a hang is a failure.
    """
    os.environ["NCCL_NVLS_ENABLE"] = "0"  # it is slow to start, and no probe needs it
    os.environ.pop("NCCL_ALGO", None)
    if not probe.over_network:
        return [_try(probe)]
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
        os.environ.update(_OVER_THE_NETWORK | logging, NCCL_DEBUG_FILE=file.name)
        found, log = _try(probe), file.read()
    fabric = _fabric() if probe.needs_fabric else None
    return [nccl.with_network(found, log, fabric, os.environ), *nccl.plugin_warnings(log)]


def _try(probe: NcclProbe) -> ev.Probe:
    outcome: Future[ev.Probe] = Future()

    def all_reduce() -> None:
        try:
            outcome.set_result(_all_reduce(probe, device, store))
        except RuntimeError as error:
            tried = not any(text in str(error) for text in _NOT_TRIED)
            grade = grading.failed if tried else grading.doubtful
            outcome.set_result(grade(probe.name, str(error)))

    try:
        device = _open_gpu(probe.gpu)
        store = _connect(probe)
        _barrier(probe, store, "ready")
    except RuntimeError as error:
        return grading.doubtful(probe.name, str(error))
    threading.Thread(target=all_reduce, daemon=True).start()
    try:
        return outcome.result(probe.limit)
    except TimeoutError:
        return grading.failed(probe.name, f"no answer in {format_seconds(probe.limit)}")


def _open_gpu(index: int) -> torch.device:
    if index >= link_probes.count_gpus():
        raise RuntimeError(f"torch sees no GPU {index}")
    return torch.zeros(1, device=torch.device("cuda", index)).device


def _connect(probe: NcclProbe) -> dist.Store:
    timeout = timedelta(seconds=RENDEZVOUS_SECONDS)
    client = dist.TCPStore(probe.store.host, probe.store.port, is_master=False, timeout=timeout)
    return dist.PrefixStore(probe.group, client)


def _barrier(probe: NcclProbe, store: dist.Store, key: str) -> None:
    store.set(f"{key}/{probe.rank}", "")
    store.wait([f"{key}/{rank}" for rank in range(probe.ranks)])


def _all_reduce(probe: NcclProbe, device: torch.device, store: dist.Store) -> ev.Probe:
    torch.get_device_module(device).set_device(device)
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # or an error ends the process unreported
    dist.init_process_group(_BACKEND, store=store, rank=probe.rank, world_size=probe.ranks)
    rate = link_probes.measure(device, probe.size, probe.seconds)
    _barrier(probe, store, "done")  # leaving early would fail a peer's part
    if rate is None:
        return grading.failed(probe.name, "an all-reduce gave a wrong sum")
    if probe.ranks == 1:
        return grading.passed(probe.name, "NCCL starts")
    detail = f"all-reduce among {probe.ranks} GPUs at {format_rate(rate)}"
    return ev.Probe(name=probe.name, passed=True, detail=detail, bandwidth=rate)


def _fabric() -> str | None:
    """Name the machine's fast network, if it has one.

    A container sees all of its host's adapters in /sys, but only its own in /dev.
    """
    for device in _DEVICES.glob("uverbs*"):
        adapter = _VERBS / device.name / "device"
        if (adapter / "driver").resolve().name == "efa":
            return "EFA"
        for port in adapter.glob("infiniband/*/ports/*"):
            layer, state = ((port / name).read_text() for name in ("link_layer", "state"))
            if layer.startswith("InfiniBand") and "ACTIVE" in state:
                return "InfiniBand"
    return None
