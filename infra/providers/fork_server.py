"""The fork server of this machine's agents. It loads torch once, and each agent is a fork of it."""

import os
import socket
import sys
from pathlib import Path

from regrow.core.config.spec import JobSpec
from regrow.core.recovery import scaling
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.workers import preload
from regrow.infra.system import forking, imports

with imports.gc_frozen():
    import torch

    from regrow.infra.agent.main import run_agent


def share_of_gpus(gpus: list[str], slot: int, spec: JobSpec) -> list[str]:
    """Return one local node's share of the GPUs. With too few to go round, nodes share them."""
    even = max(len(gpus) // (scaling.sizes(spec)[-1] + spec.spares), 1)
    each = min(even if spec.procs_per_node == "auto" else spec.procs_per_node, len(gpus))
    return [gpus[(slot * each + index) % len(gpus)] for index in range(each)]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()  # asks NVML, and so leaves CUDA untouched
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def main() -> None:
    """Serve fork requests. Only a forked child goes on, and it becomes an agent."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    spec = JobSpec.model_validate_json(Path(sys.argv[2]).read_bytes())
    tied = sys.argv[3:]
    for descriptor in tied:
        os.set_inheritable(int(descriptor), False)
    script = preload.preload(spec)
    request = forking.serve(channel, outlive_client=not tied)

    os.setsid()
    [log] = request.descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    settings = AgentSettings.model_validate_json(request.body)
    if not settings.launcher and (gpus := share_of_gpus(_visible_gpus(), settings.slot, spec)):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    run_agent(settings, spec, script)


if __name__ == "__main__":
    main()
