"""Builds the pod of one node from the user's pod template."""

import hashlib
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from regrow.core.common.adapters import RUN_STEPS
from regrow.core.config.providers.kubernetes import (
    OWN_PREFIX,
    Json,
    KubernetesSpec,
    agent_container,
)
from regrow.core.config.spec import JobSpec
from regrow.core.job import grace_periods
from regrow.core.job.state import JobState
from regrow.core.providers.kubernetes_health import HEALTH_LABEL, UNHEALTHY
from regrow.core.providers.kubernetes_volumes import storage_of

JOB_LABEL = f"{OWN_PREFIX}job"
RUN_LABEL = f"{OWN_PREFIX}run"
NODE_LABEL = f"{OWN_PREFIX}node"
PRIORITY_LABEL = f"{OWN_PREFIX}priority"
TOKEN_VARIABLE = "REGROW_POD_TOKEN"
CONFIG_VARIABLE = "REGROW_POD_TICKET"
NODE_VARIABLE = "REGROW_POD_NODE"

# They are about the command that Regrow replaces, and a failing probe would kill the agent.
_REPLACED_KEYS = ("args", "livenessProbe", "readinessProbe", "startupProbe", "ports")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_EXIT_SECONDS = 30
_MAX_SLUG_LENGTH = 40


class Scheduling(NamedTuple):
    """What Regrow asks of the scheduler for one pod. None of it can be changed afterwards."""

    low: bool = False
    excluded: frozenset[str] = frozenset()
    avoided: frozenset[str] = frozenset()


def section(spec: JobSpec) -> KubernetesSpec:
    """Return the job's `provider` section, which must be Kubernetes'."""
    assert isinstance(spec.provider, KubernetesSpec)
    return spec.provider


def slug(job: str) -> str:
    """Return the job's name in a form that Kubernetes allows. Two jobs never get the same."""
    plain = re.sub(r"[^a-z0-9]+", "-", job.lower())[:_MAX_SLUG_LENGTH].strip("-")
    if plain == job:
        return job
    return f"{plain or 'job'}-{hashlib.sha256(job.encode()).hexdigest()[:8]}"


def container_of(spec: JobSpec) -> Json:
    """Return the template's container that runs the agent."""
    own = section(spec)
    assert own.template
    return agent_container(own.template, own.container)


def build(
    spec: JobSpec, name: str, own_labels: dict[str, str], secret: str, scheduling: Scheduling
) -> Json:
    """Build the manifest of a node's pod. `secret` names the Secret with its token and config."""
    own = section(spec)
    template = _without_nulls(own.template)
    given, pod = template.get("metadata", {}), template["spec"]
    labels = (
        given.get("labels", {}) | own.labels | (own.low_priority_labels if scheduling.low else {})
    )
    labels |= {
        JOB_LABEL: slug(spec.name),
        PRIORITY_LABEL: "low" if scheduling.low else "job",
        **own_labels,
    }
    _make_agent(spec, pod, agent_container(template, own.container), secret)
    _set_priority(own, pod, low=scheduling.low)
    _set_affinity(spec, pod.setdefault("affinity", {}), scheduling)
    grace = grace_periods.grace_seconds(JobState(adapter=RUN_STEPS), spec)
    pod.setdefault("terminationGracePeriodSeconds", math.ceil(grace) + _EXIT_SECONDS)
    pod["restartPolicy"] = "Never"  # a node is replaced under a new name, and checked again
    if not pod.get("serviceAccountName"):
        pod.setdefault("automountServiceAccountToken", False)
    annotations = given.get("annotations", {}) | own.annotations
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def _without_nulls(value: object) -> Json:
    """A deep copy."""

    def cleaned(inner: object) -> object:
        if isinstance(inner, list):
            return list(map(cleaned, inner))
        return _without_nulls(inner) if isinstance(inner, dict) else inner

    assert isinstance(value, dict)
    return {key: cleaned(inner) for key, inner in value.items() if inner is not None}


def _make_agent(spec: JobSpec, pod: Json, container: Json, secret: str) -> None:
    for key in _REPLACED_KEYS:
        container.pop(key, None)
    container["command"] = [spec.python, "-P", "-u", "-m", "regrow.infra.providers.kubernetes.node"]
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    container.setdefault("env", []).extend(
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
        for name in (TOKEN_VARIABLE, CONFIG_VARIABLE)
    )
    own_label = {"fieldRef": {"fieldPath": f"metadata.labels['{NODE_LABEL}']"}}
    container["env"].append({"name": NODE_VARIABLE, "valueFrom": own_label})
    mounts = container.setdefault("volumeMounts", [])

    def mount(name: str, path: str, options: Json) -> None:
        mounts.append({"name": name, "mountPath": path})
        pod.setdefault("volumes", []).append({"name": name, "emptyDir": options})

    # A container's own /dev/shm has 64 MB, too little for NCCL or for loader processes.
    if not pod.get("hostIPC") and "/dev/shm" not in [one.get("mountPath") for one in mounts]:
        mount("regrow-shm", "/dev/shm", {"medium": "Memory"})
    if storage_of(spec) == "container":  # whose user may have no right to make that folder
        mount("regrow-checkpoints", str(spec.checkpoints.path), {})


def _set_priority(own: KubernetesSpec, pod: Json, *, low: bool) -> None:
    if name := (low and own.low_priority_class) or own.priority_class:
        pod["priorityClassName"] = name
        for key in ("priority", "preemptionPolicy"):  # they follow from the class
            pod.pop(key, None)


def _set_affinity(spec: JobSpec, affinity: Json, scheduling: Scheduling) -> None:
    apart = {
        "labelSelector": {"matchLabels": {JOB_LABEL: slug(spec.name)}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity.setdefault("podAntiAffinity", {}).setdefault(_REQUIRED, []).append(apart)
    machines = affinity.setdefault("nodeAffinity", {})
    required = machines.setdefault(_REQUIRED, {})
    healthy = {"key": HEALTH_LABEL, "operator": "NotIn", "values": list(UNHEALTHY)}
    # A machine need fit only one of the terms, so each of them must hold ours.
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    for term in required["nodeSelectorTerms"]:
        term.setdefault("matchExpressions", []).append(healthy)
        term.setdefault("matchFields", []).extend(_none_of(scheduling.excluded))
    if scheduling.avoided:
        preference = {"weight": 100, "preference": {"matchFields": _none_of(scheduling.avoided)}}
        machines.setdefault(_PREFERRED, []).append(preference)


def _none_of(machines: Collection[str]) -> list[Json]:
    """A field selector takes a single value."""
    return [
        {"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in sorted(machines)
    ]
