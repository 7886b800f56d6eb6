"""Drills: injects real faults into a running job's processes, without telling its controller."""

import contextlib
import os
import signal

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.core.job.fold import fold
from regrow.core.protocol.messages import DRILL_FILE
from regrow.infra.jobs.status import NodeSummary, read_status
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.local_agents import agent_of, kernel_log_of
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder, replace_file
from regrow.infra.system import processes

_SIGNALS = {
    "kill-worker": signal.SIGKILL,
    "kill-node": signal.SIGKILL,
    "freeze-worker": signal.SIGSTOP,
    "freeze-node": signal.SIGSTOP,
}
# The node's first worker carries these out, inside a step.
_IN_A_STEP = {
    "hang": "will hang in its next backward pass",
    "slow-node": "is three times as slow from now on",
    "nan": "makes NaN gradients from now on",
    "flip-bits": "flips bits in its gradients from now on",
}
KINDS = (*_SIGNALS, "cut-node", "gpu-error", *_IN_A_STEP)
_XID = "NVRM: Xid (PCI:0000:00:00): 79, pid=0, name=drill, GPU has fallen off the bus."


def inject(folder: JobFolder, kind: str, node_id: str | None = None) -> str:
    """Cause a fault of this kind on a node, by default the last, and return what was done."""
    if kind not in KINDS:
        raise BadInput(f"{kind!r} is not a kind of fault. Choose one of: {', '.join(KINDS)}.")
    node = _choose(folder, node_id)
    if spec := lookup.unreleased(folder):
        return _on_another_machine(spec, kind, node)
    if agent := agent_of(folder, node.id):
        if kind == "gpu-error":
            with contextlib.suppress(OSError), kernel_log_of(folder, node.id).open("a") as log:
                print(_XID, file=log)
                return f"wrote an Xid 79 to the kernel log of {node.id}"
        elif kind == "cut-node":
            _leave_drill_file(folder, kind, node)
            return f"{node.id} drops what its peers send from now on"
        elif kind in _IN_A_STEP:
            return _in_a_step(folder, kind, node)
        elif (number := _SIGNALS[kind]) and kind.endswith("-node"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(agent.pid, number)
                return f"sent {number.name} to every process of {node.id}"
        elif workers := [
            one for one in processes.with_descendants(agent) if one.pid in node.worker_pids
        ]:
            processes.send_signal(workers[:1], number)
            return f"sent {number.name} to worker {workers[0].pid} on {node.id}"
    raise BadInput(f"{node.id} has no such process just now. Try again, or name another --node.")


def _in_a_step(folder: JobFolder, kind: str, node: NodeSummary) -> str:
    if not fold(journal.JournalReader(folder.journal).read()).adapter.reports_steps:
        raise BadInput(
            f"{kind} acts inside a backward pass, and the job {folder.name} has not reached a "
            "protected loop or a @regrow.resilient function. For any other, try freeze-worker."
        )
    _leave_drill_file(folder, kind, node)
    return f"the first worker of {node.id} {_IN_A_STEP[kind]}"


def _leave_drill_file(folder: JobFolder, kind: str, node: NodeSummary) -> None:
    try:
        replace_file(folder.nodes / node.id / DRILL_FILE, kind)
    except OSError as error:
        raise BadInput(f"{node.id} cannot be reached: {error.strerror}. Try again.") from None


def _on_another_machine(spec: JobSpec, kind: str, node: NodeSummary) -> str:
    if kind != "kill-node":
        raise BadInput(
            f"{kind} needs a node on this machine. On {spec.provider.kind}, use kill-node."
        )
    if not node.machine:
        raise BadInput(f"{node.id} has no machine yet. Try again, or name another --node.")
    try:
        return f"{lookup.remote_provider(spec).kill(node.machine)}, which is {node.id}"
    except ProviderError as error:
        raise BadInput(f"{node.id}: {error}") from None


def _choose(folder: JobFolder, node_id: str | None) -> NodeSummary:
    status = read_status(folder)
    nodes = [node for node in status.nodes if node.role != "out"] if folder.running else []
    active = sorted((node for node in nodes if node.ranks), key=lambda node: node.ranks)
    if not (nodes if node_id else active):
        raise BadInput(f"The job {folder.name} has no active node: its state is {status.state}.")
    for node in nodes:
        if node.id == (node_id or active[-1].id):
            return node
    names = ", ".join(node.id for node in nodes)
    raise BadInput(f"--node {node_id}: the job {folder.name} has no such node. It has: {names}.")
