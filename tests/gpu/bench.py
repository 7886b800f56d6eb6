"""What a row is given: a working folder, and jobs whose ranks land on the right GPUs."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from harness import SCRIPTS, Site

_HOSTS_APART = Path(__file__).parent / "hostid"
# Ranks that pass for different hosts must meet over sockets, which are kept on loopback.
_SOCKETS_ONLY = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


@dataclass
class Bench:
    site: Site
    gpus: list[str]  # none, in a rehearsal on the CPU
    nccl: int = 0  # as in `Row`
    spares: int = 0

    @property
    def backend(self):
        return "nccl" if self.gpus and self.nccl else "gloo"

    @property
    def shares_a_gpu(self):
        return not self.nccl or len(self.gpus) < self.nccl + self.spares

    def environment(self):
        """For the ranks, or a process that starts them."""
        env = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[:1] if self.shares_a_gpu else self.gpus)}
        if self.nccl:
            env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(self.site.folder / "nccl-%p.log")}
        if self.nccl and self.shares_a_gpu:
            paths = filter(None, [str(_HOSTS_APART), os.environ.get("PYTHONPATH")])
            env |= _SOCKETS_ONLY | {"PYTHONPATH": os.pathsep.join(paths)}
        return env

    def describe(self):
        if not self.gpus:
            return "gloo on CPUs"
        return f"{self.backend} on {'one GPU' if self.shares_a_gpu else 'a GPU for each rank'}"

    def fields(self, env=None, **fields):
        return {"procs_per_node": 1, "env": self.environment() | (env or {}), **fields}

    def trainer(self, options, **fields):
        return self.site.trainer(options, **self.fields(**fields))

    def script(self, name, options, **fields):
        (out := self.site.folder / "out").mkdir()
        command = [SCRIPTS / name, json.dumps({"out": str(out), **options})]
        job = self.site.job(command, **self.fields(**fields))
        job.options, job.out = options, out
        return job

    def assert_backend(self, job):
        """Or a row would pass without having tried what it is named for."""
        found = {(one["backend"], one["device"].partition(":")[0]) for one in job.notes("entries")}
        assert found == {(self.backend, "cuda" if self.gpus else "cpu")}, f"the ranks used {found}"
        return self.backend

    def nccl_said(self, pattern):
        """The distinct matches in the logs of all processes that have used NCCL."""
        logs = sorted(self.site.folder.glob("nccl-*.log"))
        found = (
            one for log in logs for one in re.findall(pattern, log.read_text(errors="replace"))
        )
        return list(dict.fromkeys(found))
