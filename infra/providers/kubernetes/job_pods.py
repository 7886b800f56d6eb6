"""Creates and deletes the pods of one run, and knows which node each is."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from regrow.core.common.fields import is_s3
from regrow.core.config.providers.kubernetes import Json
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.providers import kubernetes_health, kubernetes_pods
from regrow.core.providers.kubernetes_volumes import output_location
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi, ignoring
from regrow.infra.providers.kubernetes.informer import Informer
from regrow.infra.providers.kubernetes.lease import JobLease
from regrow.infra.providers.kubernetes.node_config import PodNodeConfig
from regrow.infra.providers.kubernetes.orphans import MIN_GRACE_SECONDS


@dataclass
class PodRequest:
    """The pod of one node. It is named before it is created, so a lost reply cannot make two."""

    pod: str
    scheduling: kubernetes_pods.Scheduling
    machine: str | None = None  # once the controller has been told


class JobPods:
    """The pods, the Lease and the Secret of one run."""

    def __init__(self, api: KubernetesApi, spec: JobSpec) -> None:
        self.requests: dict[str, PodRequest] = {}  # of the nodes that are not released
        self._labels = {kubernetes_pods.JOB_LABEL: kubernetes_pods.slug(spec.name)}
        self.informer = Informer(
            api, api.pods, f"{kubernetes_pods.JOB_LABEL}={kubernetes_pods.slug(spec.name)}"
        )
        self.lease = JobLease(api, spec.name)
        self._api, self._spec = api, spec
        self._owner: Json = {}
        self._secret = ""

    def prepare(self, controller: ControllerEndpoint, run_id: str) -> None:
        """Take the Lease, and create the Secret that pods read.

        The Secret is never read or deleted by name, so the right to create one is enough.
        """
        self._labels[kubernetes_pods.RUN_LABEL] = run_id
        if (owner := self.lease.hold()) == self._owner:
            return
        name, in_s3 = (
            f"{self.lease.name}-{uuid.uuid4().hex[:8]}",
            is_s3(self._spec.checkpoints.path),
        )
        config = PodNodeConfig(
            url=controller.url,
            certificate=controller.certificate,
            epoch=controller.epoch,
            spec=self._spec,
            output_store=output_location(self._spec, run_id) if in_s3 else None,
        )
        values = {
            kubernetes_pods.TOKEN_VARIABLE: controller.token,
            kubernetes_pods.CONFIG_VARIABLE: config.model_dump_json(),
        }
        metadata = {"name": name, "labels": self._labels, "ownerReferences": [owner]}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True}
        self._api.create(self._api.secrets, secret | {"stringData": values})
        self._owner, self._secret = owner, name

    def adopt(self, machines: Mapping[str, str | None]) -> None:
        """Take over the pods that an earlier controller made for these nodes, and its Lease."""
        self.lease.hold()
        job_label = kubernetes_pods.JOB_LABEL
        selector = f"{job_label}={self._labels[job_label]},{kubernetes_pods.NODE_LABEL}"
        for pod in self._api.list(self._api.pods, selector)[0]:
            name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
            node = labels[kubernetes_pods.NODE_LABEL]
            withdrawn = kubernetes_health.disruption(pod) and not kubernetes_health.machine_of(pod)
            if node in machines and not withdrawn:
                scheduling = kubernetes_pods.Scheduling(
                    low=labels.get(kubernetes_pods.PRIORITY_LABEL) == "low"
                )
                self.informer.add(pod)
                self.requests[node] = PodRequest(name, scheduling, machines[node])

    def pod(self, node: str) -> Json | None:
        """Return the node's pod as it was last seen."""
        request = self.requests.get(node)
        return self.informer.last(request.pod) if request else None

    def machine(self, node: str) -> str | None:
        """Return the machine to which the node's pod is bound."""
        return kubernetes_health.machine_of(pod) if (pod := self.pod(node)) else None

    def why_ended(self, node: str) -> str | None:
        """Say why the node's agent does not run and never will, if that is so."""
        if not (pod := self.pod(node)):
            return None
        exists = self.informer.exists(pod["metadata"]["name"])
        return kubernetes_health.why_ended(
            pod, kubernetes_pods.container_of(self._spec)["name"], exists=exists
        )

    def is_disrupted(self, node: str) -> bool:
        """Whether the pod was evicted or deleted.

        The server itself is asked, as an agent's connection can drop before the watch says why.
        """
        pod = self._api.get(f"{self._api.pods}/{self.requests[node].pod}")
        return pod is None or kubernetes_health.disruption(pod) is not None

    def request_pod(self, node: str, scheduling: kubernetes_pods.Scheduling) -> None:
        """Create a pod for a node with no machine.

        One pending with other scheduling is replaced.
        """
        request = self.requests.get(node)
        if (
            request
            and self.pod(node)
            and (self.why_ended(node) or request.scheduling != scheduling)
        ):
            request = None if self.withdraw(node) else request
        if not request:
            name = f"{kubernetes_pods.slug(self._spec.name)}-{node}-{uuid.uuid4().hex[:5]}"
            request = self.requests[node] = PodRequest(name, scheduling)
        if not self.pod(node):
            self._create(node, request)

    def _create(self, node: str, request: PodRequest) -> None:
        labels = {**self._labels, kubernetes_pods.NODE_LABEL: node}
        body = kubernetes_pods.build(
            self._spec, request.pod, labels, self._secret, request.scheduling
        )
        body["metadata"]["ownerReferences"] = [self._owner]
        try:
            self.informer.add(self._api.create(self._api.pods, body))
        except ApiError as error:
            if error.status == 403 and not self._api.get(f"{self._api.pods}/{request.pod}"):
                del self.requests[node]  # its next try may be scheduled differently
            raise

    def withdraw(self, node: str) -> bool:
        """Delete a pending pod, unless the scheduler has just placed it. Returns whether it did."""
        pod = self.pod(node)
        assert pod
        with ignoring(409):
            unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            self._api.delete(f"{self._api.pods}/{self.requests[node].pod}", preconditions=unchanged)
            del self.requests[node]
            return True
        return False

    def delete(self, node: str) -> None:
        """Delete the node's pod at once, as it has saved by the time that it is released."""
        if request := self.requests.get(node):
            self._api.delete(
                f"{self._api.pods}/{request.pod}", gracePeriodSeconds=MIN_GRACE_SECONDS
            )
            del self.requests[node]
