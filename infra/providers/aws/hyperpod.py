"""The `hyperpod` provider: nodes in one instance group of a SageMaker HyperPod cluster.

The machines belong to the cluster. A service on each, started by the lifecycle script, reports when
it is idle and runs the agent when a node config is written for it. Whichever job writes that config
first has the machine.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence

from botocore.exceptions import ClientError

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count, format_seconds
from regrow.core.config.providers.aws import HyperPodSpec
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.recovery import scaling
from regrow.infra.providers.aws.hyperpod_cluster import HyperPodCluster
from regrow.infra.providers.aws.provider import (
    ORPHAN_SAVE_SECONDS,
    AwsProvider,
    NoCapacityYet,
    as_provider_error,
)
from regrow.infra.providers.base import LaunchEvent, ProviderError
from regrow.infra.state.home import JobFolder
from regrow.infra.system.aws_account import ERRORS, Json, as_bad_input, code_of, describe

# With NodeRecovery=Automatic, HyperPod gets this long to notice a bad node for itself.
AUTOMATIC_SECONDS = 600.0
_READY_SECONDS = 90.0  # an idle node says so more often than this
_LEAVING = ("Failure", "ShuttingDown", "NotFound", "DetachInProgress")


class HyperPodProvider(AwsProvider):
    """Assigns idle machines to a job, grows the group, and has faulty machines repaired."""

    def __init__(self, spec: JobSpec, folder: JobFolder) -> None:
        super().__init__(spec, folder)
        assert isinstance(spec.provider, HyperPodSpec)
        self._section = spec.provider
        self._cluster = HyperPodCluster(spec, self.staging)
        self._added_record = f"added/{spec.name}"
        self._adding: tuple[int, str] | None = None  # a request whose reply never came
        self._suspects: dict[str, float] = {}  # bad machines whose repair has not been asked for
        self._in_repair: dict[str, bool] = {}  # and whether each has been seen out of service
        self._tried: list[str] = []
        self._cluster_seen = False
        self._notes: list[str] = []

    def check(self) -> list[str]:
        name = self._cluster.name
        with as_bad_input(f"provider.cluster is {name}"):
            described = self._cluster.describe()
        if not (cluster := described or self._cluster.config):
            raise BadInput(
                f"provider.cluster: there is no cluster {name} in "
                f"{self.staging.account.session.region_name}. Correct the name, or add "
                "provider.cluster_config to have it created."
            )
        group, needed = self._cluster.group_in(cluster), scaling.sizes(self._spec)[0]
        if not described:
            with as_bad_input("SourceS3Uri in provider.cluster_config"):
                self._cluster.lifecycle_files(group.get("LifeCycleConfig", {}))
        elif not _can_grow(cluster) and group["TargetCount"] < needed:
            raise BadInput(
                f"{'elastic.min_nodes' if self._spec.elastic else 'nodes'} is {needed}, and the "
                f"group {group['InstanceGroupName']} of {name} has "
                f"{group['TargetCount']}. Ask for fewer, or enlarge the group: Regrow can add "
                "nodes only where NodeProvisioningMode is Continuous."
            )
        if not (network := group.get("OverrideVpcConfig") or cluster.get("VpcConfig")):
            if not self._section.controller_host:
                raise BadInput(
                    f"The cluster {name} needs a VpcConfig, for its nodes to reach the controller."
                )
            return []
        return list(network["Subnets"])

    def poll_status(self) -> ProviderStatus:
        with self._lock, as_provider_error():
            self._finish_adoption()
            if not (cluster := self._refresh()):
                return ProviderStatus(self._findings())
            self._advance_repairs(cluster)
            end = self._cluster.end(self._cluster.group_in(cluster))
            notes, self._notes = self._notes, []
            return ProviderStatus(self._findings(), end, notes)

    def reboot(self, node: str) -> bool:
        with self._lock, contextlib.suppress(*ERRORS, KeyError):
            self._finish_adoption()
            cluster, machine = self._cluster.describe(), self._machines[node]
            if cluster and not _is_automatic(cluster) and node not in self._gone:
                return not self._cluster.repair([machine], reboot=True)
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        with self._lock, as_provider_error():
            self._finish_adoption()
            for node in set(nodes) & self._machines.keys():
                self._suspects.setdefault(self._machines[node], time.monotonic())
            self.release(nodes)
            if cluster := self._cluster.describe():
                self._advance_repairs(cluster)

    def release(self, nodes: Sequence[str]) -> None:
        with self._lock, as_provider_error():
            self._finish_adoption()
            held = [node for node in nodes if node in self._machines]
            self.staging.control.delete(self._config_key(self._machines[node]) for node in held)
            for node in held:
                del self._machines[node]

    def _config_values(self, key: str) -> dict[str, str]:
        """Return that key of each machine's node config, whichever job has written it."""
        configs = self.staging.control / self.staging.cluster_configs(self._cluster.name)
        return {
            name: json.loads(found[0])[key]
            for name in configs.entries()
            if (found := configs.read(name))
        }

    def _find_adopted(self, configs: Mapping[str, str]) -> dict[str, str]:
        machines = {
            node_config: machine for machine, node_config in self._config_values("id").items()
        }
        found = {
            node: machines[node_config]
            for node, node_config in configs.items()
            if node_config in machines
        }
        self._cluster_seen |= bool(self._machines or found)
        for node in self._machines.keys() - found.keys():  # its machine may be another job's now
            self._gone[node] = f"has lost its node config for {self._machines.pop(node)}"
        return found

    def _end_nodes(self, *, save: bool, final: bool) -> int:
        configs = self.staging.control / self.staging.cluster_configs(self._cluster.name)
        holders = self._config_values("job")
        ours = {name for name, job in holders.items() if job == self._spec.name}
        ready = self.staging.ready(self._cluster.name)
        ready.delete(ours)
        configs.delete(ours)  # without its config, a node saves, and then says that it is idle
        deadline = time.monotonic() + (self._spec.recovery.stop_timeout or ORPHAN_SAVE_SECONDS)
        cluster = self._cluster.describe()
        while save and cluster and time.monotonic() < deadline:
            if not (ours & self._listed(cluster).keys()) - ready.entries().keys():
                break
            time.sleep(self.poll_seconds)
        self.staging.clean_up()
        if final:
            if cluster and cluster["ClusterStatus"] != "Deleting":
                self._shrink(cluster, in_use=holders.keys() - ours)
            self.staging.control.delete([self._added_record])
        return len(ours)

    def _kill(self, machine: str) -> str:
        if refused := self._cluster.repair([machine]):
            raise BadInput(f"HyperPod would not replace {machine}: {refused[machine]}.")
        return f"asked HyperPod to replace {machine}"

    def _launch(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterator[LaunchEvent]:
        with self._lock:
            if self._closed or not nodes:
                return
            self.staging.node_config(nodes[0], controller)
            cluster = self._in_service()
            listed, waiting = self._listed(cluster), list(nodes)
            configs = self.staging.control.entries(self.staging.cluster_configs(self._cluster.name))
            taken = {name.rpartition("/")[2] for name in configs}
            # One on which a node has failed to start comes last.
            for machine in sorted(self._idle(listed), key=self._tried.count):
                if (
                    waiting
                    and machine not in taken
                    and self._assign(waiting[0], machine, controller)
                ):
                    detail = f"{listed[machine]['InstanceType']} in {self._cluster.name}"
                    taken.add(machine)
                    yield ev.NodeLaunched(node=waiting.pop(0), machine=machine, detail=detail)
            if waiting:
                raise NoCapacityYet(self._grow_or_explain(cluster, listed, taken, len(waiting)))

    def _in_service(self) -> Json:
        name = self._cluster.name
        if not (cluster := self._cluster.describe()):
            if self._cluster_seen or not self._cluster.config:
                raise ProviderError(f"could not be started: the cluster {name} has been deleted")
            try:
                self._cluster.create()
            except ClientError as error:
                if code_of(error) != "ResourceLimitExceeded":
                    raise
                raise NoCapacityYet(
                    f"HyperPod has no room for the cluster: {describe(error)}"
                ) from None
            raise NoCapacityYet(f"the cluster {name} is Creating")
        status = cluster["ClusterStatus"]
        self._cluster_seen |= status != "Deleting"
        if status == "Failed":
            why = cluster.get("FailureMessage", "no reason is given")
            raise ProviderError(f"could not be started: the cluster {name} has failed: {why}")
        if status in ("Creating", "Deleting"):
            raise NoCapacityYet(f"the cluster {name} is {status}")
        return cluster

    def _listed(self, cluster: Json) -> dict[str, Json]:
        return self._cluster.nodes(self._cluster.group_in(cluster)["InstanceGroupName"])

    def _idle(self, listed: dict[str, Json]) -> list[str]:
        ready = self.staging.ready(self._cluster.name).entries()
        return [
            machine
            for machine, node in listed.items()
            if _status(node) == "Running"
            and machine not in self._suspects.keys() | self._in_repair.keys()
            and machine in ready
            and ready[machine].time > time.time() - _READY_SECONDS
        ]

    def _assign(self, node: str, machine: str, controller: ControllerEndpoint) -> bool:
        node_config = self.staging.node_config(node, controller)
        self.staging.ready(self._cluster.name).delete([machine])
        if not self.staging.control.swap(
            self._config_key(machine), node_config.model_dump_json().encode(), None
        ):
            return False
        self._machines[node], self._config_ids[node] = machine, node_config.id
        self._tried.append(machine)
        return True

    def _config_key(self, machine: str) -> str:
        return f"{self.staging.cluster_configs(self._cluster.name)}/{machine}"

    def _grow_or_explain(
        self, cluster: Json, listed: dict[str, Json], taken: set[str], wanted: int
    ) -> str:
        """Adds only what the group will still lack after its repairs. Returns why we wait."""
        group = self._cluster.group_in(cluster)
        name, busy = group["InstanceGroupName"], len(taken & listed.keys())
        short = wanted - (group["TargetCount"] - busy)
        if short > 0 and _can_grow(cluster):
            return self._add(name, short)
        if short > 0:
            return f"{name} cannot grow, and {busy} of its {group['TargetCount']} nodes are taken"
        faulty = self._suspects.keys() | self._in_repair.keys()
        silent = [
            m
            for m, node in listed.items()
            if _status(node) == "Running" and m not in taken | faulty
        ]
        if len(silent) >= wanted:
            return (
                f"no running node of {name} has said that it is idle. If that lasts, its "
                "lifecycle script must run the one that `regrow lifecycle` prints"
            )
        return f"HyperPod is starting or repairing nodes of {name}"

    def _add(self, group: str, short: int) -> str:
        self._adding = self._adding or (short, uuid.uuid4().hex)
        try:
            added, problems = self._cluster.add(group, *self._adding)
        except ClientError as error:
            if code_of(error) != "ResourceLimitExceeded":
                raise
            added, problems = [], [describe(error)]
        self.staging.control.write(
            self._added_record, json.dumps([*self._added(), *added]).encode()
        )
        self._adding = None
        if problems:
            return f"HyperPod would not add nodes to {group} ({'; '.join(problems)})"
        return f"HyperPod is adding {count(len(added), 'node')} to {group}"

    def _added(self) -> list[str]:
        found = self.staging.control.read(self._added_record)
        return list(dict.fromkeys(json.loads(found[0]))) if found else []

    def _shrink(self, cluster: Json, in_use: set[str]) -> None:
        """Takes away only what this job has added, and nothing that another job is using."""
        if (
            self._section.cluster_config
            and not self._section.keep_cluster
            and self._cluster.is_ours(cluster)
        ):
            if in_use:
                raise ProviderError(f"other jobs are using the cluster {self._cluster.name}")
            self._cluster.delete(cluster)
        elif added := self._added():
            busy = {
                node for machine, node in self._cluster.logical_ids().items() if machine in in_use
            }
            left = dict.fromkeys(busy.intersection(added), "another job is using it")
            left |= self._cluster.remove([node for node in added if node not in busy])
            if left:
                self.staging.control.write(self._added_record, json.dumps(list(left)).encode())
                raise ProviderError(
                    "; ".join(f"the added node {n} stays: {why}" for n, why in left.items())
                )

    def _refresh(self) -> Json | None:
        machines = dict(self._machines)  # first, so that none is newer than the listing
        cluster = self._cluster.describe()
        listed, ended = self._listed(cluster) if cluster else {}, self.staging.ended()
        for node, machine in machines.items():
            found = listed.get(machine)
            if not found or _status(found) in _LEAVING:
                how = (
                    f"{_status(found)}: {found['InstanceStatus'].get('Message', '')}"
                    if found
                    else "not listed"
                )
                self._gone[node] = f"has left the HyperPod cluster ({machine} is {how.strip(': ')})"
            elif self._config_ids[node] in ended:
                self._gone[node] = f"has stopped its agent on {machine}"
        return cluster

    def _findings(self) -> list[NodeFinding]:
        return [
            NodeFinding(node, "gone", self._gone[node])
            for node in self._machines
            if node in self._gone
        ]

    def _advance_repairs(self, cluster: Json) -> None:
        """A repair is asked for once, and never for a node that HyperPod is repairing."""
        if not (self._suspects or self._in_repair):
            return
        listed, automatic, due = self._listed(cluster), _is_automatic(cluster), []
        for machine, was_out in list(self._in_repair.items()):
            running = machine in listed and _status(listed[machine]) == "Running"
            self._in_repair[machine] = was_out or not running
            if machine not in listed or (was_out and running):
                del self._in_repair[machine]
        for machine, since in list(self._suspects.items()):
            status = _status(listed[machine]) if machine in listed else None
            if status == "Running" or (status == "Failure" and not automatic):
                if not automatic or time.monotonic() > since + AUTOMATIC_SECONDS:
                    due.append(machine)
            else:
                self._in_repair[machine] = True
                del self._suspects[machine]
        refused = self._cluster.repair(due)
        for machine in due:
            why = f", having left it alone for {format_seconds(AUTOMATIC_SECONDS)}" * automatic
            outcome = (
                f"refused: {refused[machine]}" if machine in refused else f"is replacing it{why}"
            )
            self._notes.append(f"{machine} is bad, and HyperPod {outcome}")
            # Every other refusal means that the node is gone, or that its repair has begun.
            if refused.get(machine) != "InternalServerError":
                self._in_repair[machine] = False
                del self._suspects[machine]


def _status(node: Json) -> str:
    return str(node["InstanceStatus"]["Status"])


def _can_grow(cluster: Json) -> bool:
    return cluster.get("NodeProvisioningMode") == "Continuous"


def _is_automatic(cluster: Json) -> bool:
    return cluster.get("NodeRecovery") != "None"
