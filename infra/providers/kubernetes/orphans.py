"""Finds a job's pods by their labels, for a process that is not their controller."""

import time

from regrow.core.config.providers.kubernetes import Json
from regrow.core.config.spec import JobSpec
from regrow.core.providers import kubernetes_health, kubernetes_pods
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.kubernetes.api import KubernetesApi, ignoring
from regrow.infra.providers.kubernetes.lease import JobLease

# With 0, the scheduler would hand out the GPUs before the kubelet has freed them.
MIN_GRACE_SECONDS = 1
_SAVE_SECONDS = 900.0
_POLL_SECONDS = 0.5


def _listed(api: KubernetesApi, spec: JobSpec) -> dict[str, Json]:
    found, _ = api.list(
        api.pods,
        f"{kubernetes_pods.JOB_LABEL}={kubernetes_pods.slug(spec.name)},{kubernetes_pods.NODE_LABEL}",
    )
    return {f"{api.pods}/{pod['metadata']['name']}": pod for pod in found}


def end(api: KubernetesApi, spec: JobSpec, *, save: bool) -> int:
    """Delete the pods of earlier runs, and return how many there were.

    An agent that gets SIGTERM with no controller saves, and then exits.
    """
    lease = JobLease(api, spec.name)
    abandoned, found = lease.abandoned(), _listed(api, spec)
    left = {
        path: pod
        for path, pod in found.items()
        if pod["metadata"].get("deletionGracePeriodSeconds", _SAVE_SECONDS) > MIN_GRACE_SECONDS
    }
    if save and left:
        for path in left:
            api.delete(path)
        deadline = time.monotonic() + (spec.recovery.stop_timeout or _SAVE_SECONDS)
        while time.monotonic() < deadline and _any_saving(api, spec):
            time.sleep(_POLL_SECONDS)
    for path in left:
        api.delete(path, gracePeriodSeconds=MIN_GRACE_SECONDS)
    if abandoned:
        lease.delete(abandoned)
    return len(left)


def _any_saving(api: KubernetesApi, spec: JobSpec) -> bool:
    container = kubernetes_pods.container_of(spec)["name"]
    return any(
        _may_be_saving(api, pod)
        for pod in _listed(api, spec).values()
        if not kubernetes_health.why_ended(pod, container, exists=True)
    )


def _may_be_saving(api: KubernetesApi, pod: Json) -> bool:
    """On a machine that is down, a pod stays Terminating."""
    machine = kubernetes_health.machine_of(pod)
    if not machine or pod["metadata"].get("deletionGracePeriodSeconds", 0) <= MIN_GRACE_SECONDS:
        return False
    with ignoring(403):
        return not kubernetes_health.is_down(api.get(f"{api.nodes}/{machine}"))
    return True


def kill(api: KubernetesApi, spec: JobSpec, machine: str) -> str:
    """Delete the job's pod on that machine with no grace period, and say what was done."""
    for path, pod in _listed(api, spec).items():
        if kubernetes_health.machine_of(pod) == machine and not kubernetes_health.disruption(pod):
            api.delete(path, gracePeriodSeconds=0)
            return f"deleted the pod {pod['metadata']['name']} with no grace period"
    raise ProviderError(f"the job has no pod on {machine} just now. Try again.")
