"""An ordinary torchrun script. It knows nothing of Regrow, and keeps its own checkpoint.

Arguments: an output folder, then faults as STEP:RANK:kill or STEP:RANK:kill-node.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

out = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
entry = {
    **{name: int(os.environ[name]) for name in names},
    "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "visits": store.add(f"visits/{rank}", 1),
    "random": torch.rand(()).item(),
}
with (out / "entries.jsonl").open("a") as file:
    file.write(json.dumps(entry) + "\n")

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
done = 0
if (out / "own.pt").exists():
    saved = torch.load(out / "own.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

for step in range(done + 1, 31):
    for fault in sys.argv[2:]:
        if fault.startswith(f"{step}:{rank}:") and not (out / f"fired-{step}").exists():
            (out / f"fired-{step}").touch()
            os.kill(0 if fault.endswith("node") else os.getpid(), signal.SIGKILL)
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * world_size + rank))
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world_size
    optimizer.step()
    if rank == 0 and step % 3 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, out / "own.tmp")
        (out / "own.tmp").replace(out / "own.pt")
dist.barrier()
dist.destroy_process_group()
