"""Which GPU a worker gets, copies from it, and its readings."""

import torch

import stand_in
from gpu.rows.recovery import TWO_KILLS, finished
from regrow.infra.agent.health import nvml

_CYCLES = 2 * 10**9  # about a second of a GPU's


def per_local_rank(bench):
    env = {"CUDA_VISIBLE_DEVICES": ",".join(bench.gpus)}
    job = bench.trainer({"faults": TWO_KILLS[:1]}, procs_per_node=2, env=env)
    finished(job)
    seen = sorted({(entry["local_rank"], entry["device"]) for entry in job.notes("entries")})
    count = len(bench.gpus)
    assert seen == [(local, f"cuda:{local % count}" if count else "cpu") for local in range(2)]
    return ", ".join(f"local rank {local} on {device}" for local, device in seen)


def side_stream(_):
    device = torch.device("cuda", 0)
    tensors, side = {"model.weight": torch.ones(2**22, device=device)}, torch.cuda.Stream(device)
    weight = tensors["model.weight"]
    with stand_in.stage_for(tensors, device) as stage:
        [view] = stage.prepare(tensors)
        assert view.is_pinned(), "CUDA would not pin the buffer"

        def copy_late():
            with torch.cuda.stream(side):
                torch.cuda._sleep(_CYCLES)
            return stage.fill(tensors, side)

        # Loading a kernel, or pinning memory, waits for every stream.
        weight.add_(0)
        copy_late().synchronize()
        copied = copy_late()
        assert not copied.query(), "the copy held up its caller"
        torch.cuda.current_stream(device).wait_event(copied)
        weight.add_(1)
        copied.synchronize()
        assert view.eq(1).all(), "an update that waited for the copy got into it"
        copied = copy_late()
        weight.add_(1)
        assert stand_in.is_refused(copied), "a write during the copy went unnoticed"
    return "pinned, asynchronous, and dropped if a weight is written meanwhile"


def readings(bench):
    found = nvml.read() if nvml.start() else {}
    assert len(found) >= len(bench.gpus), f"NVML lists {len(found)} GPUs"
    return "; ".join(f"{address} at {gpu.degrees} C" for address, gpu in found.items())
