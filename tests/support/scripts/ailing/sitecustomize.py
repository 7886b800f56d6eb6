"""On a job's PYTHONPATH, it makes the next checks of a node go as the file `NODE.ails` lists."""

import os
import signal
from pathlib import Path

from regrow.infra.agent.health import probe_runner
from regrow.infra.agent.probes import link_probes, machine_probes

examine = machine_probes._examine
probe = probe_runner.ProbeRunner._probe


def ailments(node):
    path = Path(f"{node}.ails")
    return path.read_text().split() if path.exists() else []


def examine_ailing(machine):
    node = os.environ["REGROW_NODE"]
    ailment, *rest = ailments(node) or [None]
    Path(f"{node}.ails").write_text(" ".join(rest))
    match ailment:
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
    if name == "compute" and ailments(self._node)[:1] == ["hang"]:
        limit = 0.2
    return probe(self, name, assignment, limit)


machine_probes._examine, probe_runner.ProbeRunner._probe = examine_ailing, probe_impatiently
