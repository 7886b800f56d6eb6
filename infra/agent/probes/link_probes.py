"""One node's half of a check by a pair of nodes: timed all-reduces with a known sum."""

import math
import time
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from regrow.core.common.model import Model
from regrow.core.config.check_spec import format_rate
from regrow.core.health import grading
from regrow.core.job import events as ev
from regrow.core.protocol.messages import Address

COLLECTIVE_SECONDS = 30.0
BYTES = {"gloo": 4 * 2**20, "nccl": 256 * 2**20}
_MIN_ROUNDS = 3  # the first one also connects


class PairProbe(Model):
    """Describes one rank's part in a pair's probe."""

    kind: Literal["link"] = "link"
    name: Literal["collective", "nccl"]
    store: Address
    rank: int
    seconds: float


def count_gpus() -> int:
    """Return the number of GPUs that torch can use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def run(link: PairProbe) -> list[ev.Probe]:
    """Measure the link to the peer.

    NCCL is tried only if both have GPUs. Each GPU is paired with the peer's of the same index, and
    the slowest pair counts.
    """
    timeout = timedelta(seconds=COLLECTIVE_SECONDS)
    try:
        client = dist.TCPStore(link.store.host, link.store.port, is_master=False, timeout=timeout)
        store = dist.PrefixStore(link.name, client)
        rates = []
        for device in _devices(link, store):
            backend = "nccl" if device.type == "cuda" else "gloo"
            if device.type == "cuda":
                torch.cuda.set_device(device)
            own = dist.PrefixStore(str(device), store)
            dist.init_process_group(
                backend, store=own, rank=link.rank, world_size=2, timeout=timeout
            )
            rates.append(measure(device, BYTES[backend], link.seconds))
            _swap(own, link.rank, "done", 0)  # leaving early would fail the peer's half
            dist.destroy_process_group()
    except (RuntimeError, OSError, MemoryError) as error:
        return [grading.doubtful(link.name, str(error))]
    if not rates:
        return []
    if None in rates:
        return [grading.failed(link.name, "an all-reduce with its peer gave a wrong sum")]
    rate = min(filter(None, rates))
    detail = f"all-reduce over {backend} at {format_rate(rate)}"
    return [ev.Probe(name=link.name, passed=True, detail=detail, bandwidth=rate)]


def _devices(link: PairProbe, store: dist.Store) -> list[torch.device]:
    if link.name == "collective":
        return [torch.device("cpu")]
    gpus = count_gpus()
    shared = min(gpus, _swap(store, link.rank, "gpus", gpus))
    return [torch.device("cuda", index) for index in range(shared)]


def _swap(store: dist.Store, rank: int, key: str, number: int) -> int:
    store.set(f"{key}/{rank}", str(number))
    return int(store.get(f"{key}/{1 - rank}"))


def measure(device: torch.device, size: int, seconds: float) -> float | None:
    """Return the bytes per second of the fastest all-reduce, or None if a sum is wrong.

    The fastest round is the one that other work disturbed least.
    """
    ramp = torch.arange(size // 8, device=device)
    known, fastest, rounds = sum(range(dist.get_world_size() + 1)) * ramp, math.inf, 0
    deadline = time.monotonic() + seconds
    while True:
        values = ramp * (dist.get_rank() + 1)
        began = time.perf_counter()
        dist.all_reduce(values)
        values[-1].item()  # waits for a GPU
        took = time.perf_counter() - began
        rounds += 1
        more = rounds < _MIN_ROUNDS or time.monotonic() < deadline
        # All must stop in the same round, and should report the same.
        agreed = torch.tensor([took, more, not torch.equal(values, known)], device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        took, more, wrong = agreed.tolist()
        fastest = min(fastest, took)
        if wrong or not more:
            return None if wrong else size / fastest
