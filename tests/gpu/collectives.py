"""One rank of plain torch: `collectives.py BACKEND RANK SIZE`, with a store in this folder."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

_LARGE = 2**24  # floats


def check_values(rank, size, device):
    own = torch.full([size], rank + 1.0, device=device)
    each, total = [one + 1.0 for one in range(size)], size * (size + 1) / 2
    print("trying all_reduce", flush=True)
    dist.all_reduce(found := own.clone())
    assert found.tolist() == [total] * size, found
    print("trying broadcast", flush=True)
    dist.broadcast(found := own.clone(), 0)
    assert found.tolist() == [1.0] * size, found
    print("trying all_gather", flush=True)
    dist.all_gather_into_tensor(found := torch.empty_like(own), own[:1])
    assert found.tolist() == each, found
    print("trying reduce_scatter", flush=True)
    dist.reduce_scatter_tensor(found := own.new_empty(1), own)
    assert found.tolist() == [total], found
    print("trying all_to_all", flush=True)
    dist.all_to_all_single(found := torch.empty_like(own), own)
    assert found.tolist() == each, found


def seconds_to_reduce(length, device):
    print(f"trying all_reduce of {length} floats", flush=True)
    values, times = torch.zeros(length, device=device), []
    for _ in range(3):
        began = time.perf_counter()
        dist.all_reduce(values)
        values[-1].item()  # waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)


def main(backend, rank, size):
    print("trying the start", flush=True)
    device = torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(
        backend, store=dist.FileStore("store", size), rank=rank, world_size=size
    )
    check_values(rank, size, device)
    seen = {
        "host": os.environ.get("NCCL_HOSTID"),
        "latency": seconds_to_reduce(1, device),
        "rate": 4 * _LARGE / seconds_to_reduce(_LARGE, device),
    }
    Path(f"rank-{rank}.json").write_text(json.dumps(seen))
    print("trying the end", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
