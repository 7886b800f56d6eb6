"""The Llama as an ordinary script, in DDP or FSDP2, which keeps its own checkpoints with DCP."""

import os
import shutil
from pathlib import Path

import llama_workload
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workload
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl" if os.environ["BENCH_BACKEND"] == "nccl" else "gloo")
sharded, dataset = os.environ["BENCH_LAYOUT"] == "fsdp", llama_workload.make_data(device)
done = max((int(path.parent.name) for path in Path().glob("saved/*/.metadata")), default=0)
model = llama_workload.make_model(device, sharded=sharded, resuming=done > 0)
if not sharded:  # a checkpoint makes the ranks alike, with no broadcast
    model = DistributedDataParallel(model, init_sync=not done, broadcast_buffers=False)
optimizer = llama_workload.make_optimizer(model)


def state() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load() -> None:
    dcp.load(saved := state(), checkpoint_id=f"saved/{done}")
    loaded = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
    set_state_dict(model, optimizer, **loaded)


if done:
    load()
for step in range(done + 1, workload.STEPS + 1):
    tokens = dataset[torch.randint(len(dataset), [llama_workload.BATCH_PER_WORKER])]
    optimizer.zero_grad()
    llama_workload.loss_of(model, tokens.to(device)).backward()
    optimizer.step()
    llama_workload.note_step(step, model, device)
    if step % workload.CHECKPOINT_EVERY == 0:
        dcp.save(state(), checkpoint_id=f"saved/{step}")
        if dist.get_rank() == 0:
            shutil.rmtree(f"saved/{step - workload.CHECKPOINT_EVERY}", ignore_errors=True)
