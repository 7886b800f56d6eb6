"""On a job's PYTHONPATH, it makes a node's next checks go as `NODE.probe-faults` lists."""

import os
import signal
from pathlib import Path

from regrow.infra.agent.health import probe_runner
from regrow.infra.agent.probes import link_probes, machine_probes

examine = machine_probes._examine
probe = probe_runner.ProbeRunner._probe


def pending_faults(node):
    path = Path(f"{node}.probe-faults")
    return path.read_text().split() if path.exists() else []


def examine_with_fault(machine):
    node = os.environ["REGROW_NODE"]
    fault, *rest = pending_faults(node) or [None]
    Path(f"{node}.probe-faults").write_text(" ".join(rest))
    match fault:
        case "nothing":
            os._exit(0)
        case "error":
            raise ValueError("the driver is not ready")
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            signal.pause()
        case "no-gpu":
            link_probes.count_gpus, machine_probes.is_fitted = lambda: 0, lambda **_: True
    return examine(machine)


def probe_impatiently(self, name, assignment, limit):
    if name == "compute" and pending_faults(self._node)[:1] == ["hang"]:
        limit = 0.2
    return probe(self, name, assignment, limit)


machine_probes._examine, probe_runner.ProbeRunner._probe = examine_with_fault, probe_impatiently
