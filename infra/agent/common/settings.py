"""An agent's settings. They hold the job's token, so they are never put on a command line."""

from regrow.core.common.model import Model
from regrow.core.protocol.messages import ControllerEndpoint

WORKER_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # read when torch is imported, so it cannot wait for the fork
    "PYTHONUNBUFFERED": "1",
    # A preloaded library may ask whether there is a GPU. Asking CUDA would break it in every fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Records which collectives have started, which tells a hung GPU from those that wait for it.
    "TORCH_NCCL_ENABLE_TIMING": "1",
}
# Inherited from a launcher around Regrow itself, these would reach a spare's workers.
RANK_VARIABLES = ("RANK", "ROLE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


class LauncherSettings(Model):
    """The settings of the `regrow launch` that an agent runs under."""

    output: int  # an inherited socket, for what the workers write
    role: str
    run_id: str
    logs: str | None
    virtual_local_rank: bool
    store_port: int  # to try first


class AgentSettings(Model):
    """What an agent needs to know before it has reached the controller."""

    node: str
    host: str  # where peers reach this node
    controller: ControllerEndpoint
    scratch: str
    kernel_log: str
    slot: int = 0  # among the nodes that share a machine
    launcher: LauncherSettings | None = None
