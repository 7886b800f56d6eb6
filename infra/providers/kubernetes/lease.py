"""A job's Lease. It keeps the job to one controller, and it owns the Secret and the pods."""

import contextlib
import os
import socket
import threading
import time
from datetime import UTC, datetime

from regrow.core.config.providers.kubernetes import Json
from regrow.core.providers.kubernetes_pods import JOB_LABEL, slug
from regrow.infra.providers.base import LaunchRefused, ProviderError
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi, ignoring, in_a_pod
from regrow.infra.state.home import home
from regrow.infra.system import network

_RENEW_SECONDS = 3
_EXPIRY_SECONDS = 15


def _reference(api_version: str, kind: str, resource: Json) -> Json:
    name, uid = resource["metadata"]["name"], resource["metadata"]["uid"]
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid}


def _own_name() -> str:
    return (in_a_pod() and os.environ.get("POD_NAME")) or socket.gethostname()


def _renewal() -> Json:
    return {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


class JobLease:
    """Holds and renews a job's Lease, or finds that of an earlier run."""

    def __init__(self, api: KubernetesApi, job: str) -> None:
        self._api, self._job = api, job
        self.name = f"regrow-{slug(job)}"
        self._path = f"{api.leases}/{self.name}"
        # Under one home, the job's lock has already shown that no other controller is alive.
        self._holder = f"{_own_name()}:{home()}"
        self._held: Json | None = None
        self._stopped = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewed, daemon=True)

    def hold(self) -> Json:
        """Take the Lease, making it if need be.

        Returns the owner reference for the job's objects.
        """
        lease = self._api.get(self._path) or self._api.create(self._api.leases, self._body())
        if (holder := lease["spec"].get("holderIdentity")) != self._holder:
            raise LaunchRefused(f"could not be started: the job is being run by {holder}")
        self._held = lease
        if self._renewing.ident is None:
            self._renewing.start()
        # `kubectl drain` refuses a pod that has no controller.
        return _reference("coordination.k8s.io/v1", "Lease", lease) | {"controller": True}

    def stop_renewing(self) -> None:
        """Let the Lease expire."""
        self._stopped.set()

    def release(self) -> None:
        """Delete the Lease if it is ours, and with it all that it owns."""
        if self._held:
            self.delete(self._held)

    def delete(self, lease: Json) -> None:
        """Delete this very Lease, and not a newer one of the same name."""
        with ignoring(409):  # another controller has made a new one
            self._api.delete(self._path, preconditions={"uid": lease["metadata"]["uid"]})

    def abandoned(self) -> Json | None:
        """Return an earlier run's Lease, if any.

        It is watched for renewals, as clocks may differ.
        """
        lease, deadline = self._api.get(self._path), time.monotonic() + _EXPIRY_SECONDS
        while lease and (holder := lease["spec"].get("holderIdentity")) != self._holder:
            if time.monotonic() > deadline:
                break
            time.sleep(1)
            if (later := self._api.get(self._path)) and later["spec"] != lease["spec"]:
                raise ProviderError(
                    f"the job {self._job} is being run by {holder}. Stop it there, or give this "
                    "one another name."
                )
            lease = later
        return lease

    def _body(self) -> Json:
        metadata = {"name": self.name, "labels": {JOB_LABEL: slug(self._job)}}
        return {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata | {"ownerReferences": self._own_pod()},
            "spec": {"holderIdentity": self._holder, "leaseDurationSeconds": _EXPIRY_SECONDS}
            | _renewal(),
        }

    def _own_pod(self) -> list[Json]:
        """A pod of the same name in the job's namespace or cluster need not be this one."""
        pod = self._api.get(f"{self._api.pods}/{_own_name()}") if in_a_pod() else None
        address = pod and pod.get("status", {}).get("podIP")
        return [_reference("v1", "Pod", pod)] if pod and address and network.is_own(address) else []

    def _keep_renewed(self) -> None:
        while not self._stopped.wait(_RENEW_SECONDS):
            assert self._held
            same = {"uid": self._held["metadata"]["uid"]}
            with contextlib.suppress(ApiError):  # the job does not need the API server
                self._api.patch(self._path, {"metadata": same, "spec": _renewal()})
