"""Tracks the cluster's machines, and takes faulty ones out of service."""

from collections.abc import Callable
from typing import Literal

from regrow.core.common.text import one_line
from regrow.core.common.units import count
from regrow.core.config.providers.kubernetes import OWN_PREFIX, Json
from regrow.core.config.spec import JobSpec
from regrow.core.providers.kubernetes_health import HEALTH_LABEL, REPAIRS, UNHEALTHY, health_of
from regrow.core.providers.kubernetes_pods import section
from regrow.core.recovery.node_pool import max_repairs
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi
from regrow.infra.providers.kubernetes.informer import Informer


class ClusterMachines:
    """What a run knows of the cluster's Node objects, and which of them it avoids."""

    def __init__(self, api: KubernetesApi, spec: JobSpec, notify: Callable[[str], None]) -> None:
        self.informer = Informer(api, api.nodes)
        self.avoided: set[str] = set()  # used only if no other is free
        self._api, self._job, self._notify = api, spec.name, notify
        self._repairs = 0
        self._max_repairs = max_repairs(spec) if section(spec).repair == "auto" else 0
        self._excluded: set[str] = set()
        self._cordoned: set[str] = set()
        self._rebooted: set[str] = set()

    def get(self, name: str | None) -> Json | None:
        """Return the machine's Node object as it was last seen."""
        return self.informer.last(name) if name else None

    def excluded(self) -> set[str]:
        """Return the machines that no new pod may use.

        That includes cordoned ones, as a template may tolerate a cordon. Lifting it stands for a
        repair.
        """
        still = {
            name
            for name in self._cordoned
            if not (machine := self.get(name)) or machine["spec"].get("unschedulable")
        }
        return self._excluded | still

    def report_faulty(self, name: str, repair: Literal["reboot", "replace"], reason: str) -> None:
        """Cordon a machine that is proven faulty, or have HyperPod repair it, with one reboot."""
        if (health := health_of(self.get(name))) in UNHEALTHY[1:]:
            return  # HyperPod is at work on it, and must not be asked twice
        if self._repairs >= self._max_repairs:
            self._excluded.add(name)
            why_not = (
                f", which has taken {count(self._repairs, 'machine')} out of the cluster already"
            )
            self._notify(f"{name} is only excluded from this run{why_not * bool(self._repairs)}")
            return
        label = REPAIRS["replace" if name in self._rebooted else repair]
        why = {f"{OWN_PREFIX}reason": one_line(f"job {self._job}: {reason}", 400)}
        changes: Json = {"metadata": {"annotations": why}}
        if health:
            changes["metadata"]["labels"] = {HEALTH_LABEL: label}
        else:
            changes["spec"] = {"unschedulable": True}
        try:
            self._api.patch(f"{self._api.nodes}/{name}", changes)
        except ApiError as error:
            self._excluded.add(name)
            self._notify(f"this run keeps off {name}, but could not mark it for others: {error}")
            return
        self._repairs += 1
        if health:
            self._rebooted |= {name} if label == REPAIRS["reboot"] else set()
            self._notify(f"{name} is labelled {label}, so that HyperPod repairs it")
        else:
            self._cordoned.add(name)
            self._notify(f"{name} is cordoned. Once it is repaired, run `kubectl uncordon {name}`")
