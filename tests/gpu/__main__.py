"""`python tests/gpu`. The environment is set before torch is imported, and every row has it."""

import os
import sys
from pathlib import Path

_TESTS = Path(__file__).resolve().parents[1]
_PATHS = [str(_TESTS), str(_TESTS / "support"), str(_TESTS / "support" / "scripts")]
sys.path[:1] = _PATHS
os.environ.pop("PREFECT_API_URL", None)
os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [*_PATHS, os.environ.get("PYTHONPATH")])),
    PYTHONUNBUFFERED="1",
    OMP_NUM_THREADS="1",  # to round as the workers do
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
)

from gpu.check import main  # noqa: E402
from gpu.parts import PARTS  # noqa: E402

sys.exit(main(PARTS, sys.argv[1:]))
