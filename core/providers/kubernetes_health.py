"""Decides what the state of a pod and of its machine means for a node."""

from collections.abc import Collection

from regrow.core.common.text import one_line
from regrow.core.config.providers.kubernetes import Json
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding
from regrow.core.job.state import JobState
from regrow.core.recovery import node_pool, scaling

HEALTH_LABEL = "sagemaker.amazonaws.com/node-health-status"
REPAIRS = {"reboot": "UnschedulablePendingReboot", "replace": "UnschedulablePendingReplacement"}
UNHEALTHY = ("Unschedulable", *REPAIRS.values())

_DISRUPTIONS = {
    "PreemptionByScheduler": "preempted",
    "EvictionByEvictionAPI": "evicted",
    "TerminationByKubelet": "evicted by the kubelet",
    "DeletionByTaintManager": "evicted for a taint",
    "WorkloadEvicted": "evicted by Kueue",
}
# The kubelet would try for ever, and hold the machine meanwhile.
_CANNOT_START = {
    *("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"),
    *("CreateContainerConfigError", "CreateContainerError"),
}
_MESSAGE_LENGTH = 400


def _condition(resource: Json, kind: str) -> Json:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((one for one in conditions if one.get("type") == kind), {})


def machine_of(pod: Json) -> str | None:
    """Return the machine to which the pod is bound, if any."""
    return pod["spec"].get("nodeName") or None


def why_pending(pod: Json) -> str | None:
    """Say why the pod has no machine, or return None until the scheduler has tried."""
    if gates := pod["spec"].get("schedulingGates"):
        return f"its pod waits to be admitted ({', '.join(gate['name'] for gate in gates)})"
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") != "False":
        return None
    message = scheduled.get("message", "").partition(" preemption:")[0]
    message = message.removesuffix(" no new claims to deallocate,").rstrip(". ")
    return f"the scheduler has no machine for its pod: {one_line(message, _MESSAGE_LENGTH)}"


def disruption(pod: Json) -> str | None:
    """Say how the cluster or a user has taken the pod away, which is no fault of its machine."""
    for kind in ("DisruptionTarget", "TerminationTarget"):
        if (target := _condition(pod, kind)).get("status") == "True":
            return _DISRUPTIONS.get(target.get("reason", ""), "evicted")
    if pod.get("status", {}).get("reason") in ("Evicted", "Preempting"):
        return "evicted by the kubelet"
    return "deleted" if pod["metadata"].get("deletionTimestamp") else None


def why_ended(pod: Json, container: str, *, exists: bool) -> str | None:
    """Say why the agent does not run and never will. The text follows the words `its pod`."""
    status = pod.get("status", {})
    stuck = [one.get("state", {}) for one in status.get("initContainerStatuses") or []]
    own = [one for one in status.get("containerStatuses") or [] if one.get("name") == container]
    state = own[0].get("state", {}) if own else {}
    over = not exists or "terminated" in state or status.get("phase") in ("Failed", "Succeeded")
    if over and (how := disruption(pod) or (None if exists else "deleted")):
        return f"was {how}"
    if ended := state.get("terminated"):
        last = "; ".join(ended.get("message", "").strip().splitlines()[-2:])
        return f"exited with code {ended.get('exitCode')}{_in_brackets(ended.get('reason'), last)}"
    if over:
        return f"has failed{_in_brackets(status.get('reason'), status.get('message'))}"
    for waiting in (one.get("waiting", {}) for one in [*stuck, state]):
        if waiting.get("reason") in _CANNOT_START:
            return f"cannot start{_in_brackets(waiting['reason'], waiting.get('message'))}"
    return None


def out_of_memory(pod: Json, container: str) -> str | None:
    """Describe the container's OOM kill, if it had one.

    With cgroup v2 the kernel kills the whole container, so no agent is left to report it.
    """
    own = [
        one
        for one in pod.get("status", {}).get("containerStatuses") or []
        if one.get("name") == container
    ]
    if not own or own[0].get("state", {}).get("terminated", {}).get("reason") != "OOMKilled":
        return None
    [asked] = [one for one in pod["spec"]["containers"] if one["name"] == container]
    limit = asked.get("resources", {}).get("limits", {}).get("memory")
    return (
        f"ran out of memory, with {f'a limit of {limit}' if limit else 'no limit'} on its container"
    )


def _in_brackets(reason: str | None, message: str | None) -> str:
    words = ": ".join(filter(None, [reason, message]))
    return f" ({one_line(words, _MESSAGE_LENGTH)})" if words else ""


def is_down(machine: Json | None) -> bool:
    """Whether the machine is known to be NotReady."""
    return machine is not None and _condition(machine, "Ready").get("status", "True") != "True"


def health_of(machine: Json | None) -> str | None:
    """Return HyperPod's health label of the machine, or None on any other cluster."""
    return machine["metadata"].get("labels", {}).get(HEALTH_LABEL) if machine else None


def warning(node: str, pod: Json, machine: Json | None, now: float) -> NodeFinding | None:
    """Return why the node must leave its machine, which the cluster then deals with by itself."""
    name, health = machine_of(pod), health_of(machine)
    if pod["metadata"].get("deletionTimestamp"):
        deadline = now + pod["metadata"].get("deletionGracePeriodSeconds", 0)
        detail = f"is losing its pod, which was {disruption(pod)}"
        return NodeFinding(node, "release", detail, deadline, signalled=True)
    if health in UNHEALTHY:
        repair_begins = now if health in REPAIRS.values() else None
        detail = f"is on {name}, which HyperPod has marked {health}"
        return NodeFinding(node, "release", detail, repair_begins)
    if is_down(machine):  # perhaps only its kubelet is. If not, the agent's silence tells sooner
        return NodeFinding(node, "release", f"is on {name}, which is NotReady")
    return None


def replace_low_priority(
    state: JobState, spec: JobSpec, low: Collection[str], now: float
) -> NodeFinding | None:
    """Name a low-priority node to replace, if too few pods have the job's own priority.

    A shrink can cause that, and a pod's priority cannot be raised. The node keeps its ranks until
    its replacement is ready.
    """
    if state.phase != "training" or state.elasticity.resize or state.closing:
        return None
    if state.nodes_with("requested") or node_pool.requests(
        state, spec, now
    ):  # the next pod makes up for it
        return None
    healthy = [node.id for node in state.nodes_with("joined", "admitted") if not node.warning]
    low_members = [node for node in state.members if node in low and node in healthy]
    if not low_members or sum(node not in low for node in healthy) >= scaling.sizes(spec)[0]:
        return None
    return NodeFinding(
        low_members[-1], "release", "has the low priority, and the job's minimum needs it"
    )
