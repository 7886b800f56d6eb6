"""The `ec2` provider: each node is an instance, launched for the job and found by its tags."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from botocore.exceptions import ClientError

from regrow.core.config.providers.aws import Ec2Spec
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.recovery import scaling
from regrow.infra.providers.aws import boot_scripts
from regrow.infra.providers.aws.ec2_request import InstanceChoice, InstanceRequests
from regrow.infra.providers.aws.provider import (
    ORPHAN_SAVE_SECONDS,
    AwsProvider,
    NoCapacityYet,
    as_provider_error,
)
from regrow.infra.providers.aws.staging import BUCKET_TAG, JOB_TAG
from regrow.infra.providers.base import LaunchEvent
from regrow.infra.state.home import JobFolder
from regrow.infra.storage.s3 import batches
from regrow.infra.system.aws_account import ERRORS, Json, as_bad_input, code_of

_NODE_TAG = "regrow:node"
_CONFIG_TAG = "regrow:ticket"
_ALIVE = ("pending", "running")
_ENDED = ("shutting-down", "terminated")
# How long after its launch an instance may be unknown to EC2's other calls.
_UNSEEN_SECONDS = 300.0
_UNSEEN_TRIES = 8
_MAX_STATUSES = 100
_MAX_TERMINATIONS = 200
_NO_CAPACITY = {
    *("InsufficientInstanceCapacity", "InsufficientHostCapacity", "InsufficientCapacity"),
    *("InsufficientReservedInstanceCapacity", "ReservationCapacityExceeded", "Unsupported"),
    *("InsufficientFreeAddressesInSubnet", "InstanceLimitExceeded", "VcpuLimitExceeded"),
    *("MaxSpotInstanceCountExceeded", "SpotMaxPriceTooLow", "UnfulfillableCapacity"),
}
# The first is the host's or the volume's fault, and the last the operating system's.
_CHECKS: tuple[tuple[str, str, Literal["reboot", "replace"]], ...] = (
    ("SystemStatus", "system", "replace"),
    ("AttachedEbsStatus", "EBS", "replace"),
    ("InstanceStatus", "instance", "reboot"),
)


class Ec2Provider(AwsProvider):
    """Launches and terminates a job's instances, and reads EC2's status checks."""

    def __init__(self, spec: JobSpec, folder: JobFolder) -> None:
        super().__init__(spec, folder)
        assert isinstance(spec.provider, Ec2Spec)
        self._section = spec.provider
        self._requests = InstanceRequests(spec.provider, self.staging.account)
        self._config_folder = f"tickets/ec2/{spec.name}"
        self._placed: dict[str, InstanceChoice] = {}
        self._unconfirmed: dict[str, InstanceChoice] = {}  # a request whose reply never came
        self._unlisted: set[str] = set()  # an earlier controller may have just launched them
        self._refusals: Counter[str] = Counter()
        self._unsupported: set[InstanceChoice] = set()
        self._unlisted_since: dict[str, float] = {}
        self._lifecycle: bytes | None = None

    def check(self) -> list[str]:
        with as_bad_input("provider is ec2"):
            self._instances()
            self._user_data("x" * 32)
        return self._requests.check()

    def poll_status(self) -> ProviderStatus:
        with as_provider_error():
            self._finish_adoption()
            nodes = self._refresh()
            findings = [NodeFinding(node, "gone", self._gone[node]) for node in self._lost()]
            for batch in batches(sorted(nodes), _MAX_STATUSES):
                reply = self._ec2.describe_instance_status(InstanceIds=batch)
                for status in reply["InstanceStatuses"]:
                    findings += _findings(nodes[status["InstanceId"]], status)
            return ProviderStatus(findings, self._requests.end())

    def reboot(self, node: str) -> bool:
        with contextlib.suppress(*ERRORS, KeyError):
            self._ec2.reboot_instances(InstanceIds=[self._machines[node]])
            return True
        return False

    def replace(self, nodes: Sequence[str]) -> None:
        self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        with self._lock, as_provider_error():
            self._finish_adoption()
            if (self._unconfirmed.keys() | self._unlisted) & set(nodes):
                self._terminate(
                    one["InstanceId"] for one in self._instances() if _tag(one, _NODE_TAG) in nodes
                )
            held = [node for node in nodes if node in self._machines]
            self._terminate(self._machines[node] for node in held)
            for node in held:
                del self._machines[node]
            with contextlib.suppress(*ERRORS):  # the final cleanup gets them
                self.staging.control.delete(
                    self._config_key(self._config_ids[node]) for node in held
                )

    def _end_nodes(self, *, save: bool, final: bool) -> int:
        try:
            self._terminate(self._machines.values())  # a listing may not show the newest
            found = self._not_terminated()
        finally:
            # Without its config, a node saves and switches itself off.
            self.staging.control.delete(self.staging.control.entries(self._config_folder))
        deadline = time.monotonic() + (self._spec.recovery.stop_timeout or ORPHAN_SAVE_SECONDS)
        while save and found and time.monotonic() < deadline and self._any_saving():
            time.sleep(self.poll_seconds)
        self._terminate(found)
        self.staging.clean_up()
        return len(found)

    def _any_saving(self) -> bool:
        alive = {_tag(one, _CONFIG_TAG) for one in self._instances() if _is_alive(one)}
        return bool(alive & self.staging.running_agents())

    def _kill(self, machine: str) -> str:
        self._terminate([machine])
        return f"asked EC2 to terminate {machine}"

    @property
    def _ec2(self) -> Any:
        return self.staging.account.client("ec2")

    def _launch(
        self, nodes: Sequence[str], controller: ControllerEndpoint
    ) -> Iterator[LaunchEvent]:
        if nodes:
            self._requests.require_active()
        subnets = list(dict.fromkeys(choice.subnet for choice in self._requests.choices))
        if self._needs_one_subnet and not self._machines and not self._unconfirmed:
            yield from self._launch_in_one_subnet(
                nodes[: self._spec.nodes], controller, subnets[:-1]
            )
            least = scaling.sizes(self._spec)[0]
            if least < self._spec.nodes and subnets[1:] and not self._machines:
                yield from self._launch_in_one_subnet(nodes[:least], controller, subnets[::-1])
            subnets = subnets[-1:]
        for node in nodes:
            yield from self._launch_one(node, controller, subnets)

    def _launch_in_one_subnet(
        self, nodes: Sequence[str], controller: ControllerEndpoint, subnets: list[str]
    ) -> Iterator[LaunchEvent]:
        """Nodes that must share a subnet leave one that has no room for all of them."""
        for subnet in subnets:
            launched: list[LaunchEvent] = []
            try:
                for node in nodes:
                    launched += self._launch_one(node, controller, [subnet])
            except NoCapacityYet:
                self.release(given_up := [one.node for one in launched])
                self._refusals.update(given_up)
                self._config_ids = {n: t for n, t in self._config_ids.items() if n not in given_up}
                continue
            except Exception:
                yield from launched
                raise
            yield from launched
            return

    def _launch_one(
        self, node: str, controller: ControllerEndpoint, subnets: list[str]
    ) -> list[LaunchEvent]:
        with self._lock:
            if self._closed or node in self._config_ids:
                return []
            node_config = self.staging.node_config(node, controller)
            control, place = self.staging.control, self._config_key(node_config.id)
            if not (node in self._unlisted and control.read(place)):  # a changed one ends its node
                control.write(place, node_config.model_dump_json().encode())
            unconfirmed = node in self._unconfirmed or node in self._unlisted
            instance = (unconfirmed and self._find(node_config.id)) or self._run(
                node, node_config.id, subnets
            )
            name = instance["InstanceId"]
            self._unlisted_since[name] = time.monotonic()
            self._placed[node] = self._unconfirmed.pop(node, self._choice_of(instance))
            self._machines[node], self._config_ids[node] = name, node_config.id
        detail = f"{instance['InstanceType']} in {instance['Placement']['AvailabilityZone']}"
        return [ev.NodeLaunched(node=node, machine=name, detail=detail)]

    def _run(self, node: str, node_config: str, subnets: list[str]) -> Json:
        """Until EC2 has said yes or no, only the same request with the same token is sent."""
        tags = {"Name": f"{self._spec.name} {node}", **self.staging.tags}
        tags |= {_NODE_TAG: node, _CONFIG_TAG: node_config}
        first = [self._unconfirmed[node]] if node in self._unconfirmed else []
        refused = {}
        for choice in dict.fromkeys([*first, *self._choices(subnets)]):
            request = self._requests.build(choice, tags) | {
                "UserData": self._user_data(node_config)
            }
            request["ClientToken"], self._unconfirmed[node] = (
                f"{node_config}-{self._refusals[node]}",
                choice,
            )
            try:
                return dict(self._ec2.run_instances(**request)["Instances"][0])
            except ClientError as error:
                if code_of(error) not in _NO_CAPACITY:
                    raise
                del self._unconfirmed[node]
                self._refusals[node] += 1
                refused[choice] = code_of(error)
                self._unsupported |= {choice} if refused[choice] == "Unsupported" else set()
                if self._unsupported >= set(self._requests.choices):  # waiting would not help
                    raise
        message = "; ".join(f"{choice}: {code}" for choice, code in refused.items())
        raise NoCapacityYet(f"EC2 has no capacity ({message})")

    @property
    def _needs_one_subnet(self) -> bool:
        return self._section.efa or self._section.placement_group is not None

    def _choices(self, subnets: list[str]) -> list[InstanceChoice]:
        """Where the job's other nodes are comes first. EFA and placement groups allow no other."""
        present = self._placed.keys() & self._machines.keys() - self._gone.keys()
        used = {self._placed[node].subnet for node in present}
        allowed = used if used and self._needs_one_subnet else set(subnets)
        choices = [choice for choice in self._requests.choices if choice.subnet in allowed]
        kinds = [choice.instance_type for choice in choices]
        return sorted(
            choices, key=lambda one: (kinds.index(one.instance_type), one.subnet not in used)
        )

    def _user_data(self, node_config: str) -> str:
        if self._lifecycle is None:
            self._lifecycle = boot_scripts.read_lifecycle(self._section.lifecycle_script)
        return boot_scripts.user_data(
            self._spec, self.staging, self._config_key(node_config), self._lifecycle
        )

    def _config_key(self, node_config: str) -> str:
        return f"{self._config_folder}/{node_config}"

    def _instances(self) -> list[Json]:
        filters = [
            {"Name": f"tag:{key}", "Values": [self.staging.tags[key]]}
            for key in (JOB_TAG, BUCKET_TAG)
        ]
        pages = self.staging.account.pages(
            "ec2", "describe_instances", "Reservations", Filters=filters, MaxResults=1000
        )
        return [instance for reservation in pages for instance in reservation["Instances"]]

    def _not_terminated(self) -> set[str]:
        return {
            one["InstanceId"] for one in self._instances() if one["State"]["Name"] not in _ENDED
        }

    def _find(self, node_config: str) -> Json | None:
        alive = filter(_is_alive, self._instances())
        return next((one for one in alive if _tag(one, _CONFIG_TAG) == node_config), None)

    def _find_adopted(self, configs: Mapping[str, str]) -> dict[str, str]:
        alive = {_tag(one, _CONFIG_TAG): one for one in self._instances() if _is_alive(one)}
        found = {
            node: alive[node_config]
            for node, node_config in configs.items()
            if node_config in alive
        }
        self._placed |= {node: self._choice_of(one) for node, one in found.items()}
        self._unlisted = configs.keys() - found.keys() - self._machines.keys()
        self._unlisted_since |= dict.fromkeys(self._machines.values(), time.monotonic())
        return {node: one["InstanceId"] for node, one in found.items()}

    def _choice_of(self, instance: Json) -> InstanceChoice:
        """With no subnet in the job file, EC2 has picked one, and picks the next too."""
        named = any(choice.subnet for choice in self._requests.choices)
        return InstanceChoice(
            instance["InstanceType"], instance.get("SubnetId", "") if named else ""
        )

    def _lost(self) -> list[str]:
        return [node for node in list(self._machines) if node in self._gone]

    def _refresh(self) -> dict[str, str]:
        """Returns the node of each running instance. A slow listing holds up no launch."""
        before = dict(self._machines)
        listed, ended = {one["InstanceId"]: one for one in self._instances()}, self.staging.ended()
        with self._lock:
            known = dict(before.items() & self._machines.items())
            for node, name in known.items():
                if self._config_ids[node] in ended:
                    self._gone[node] = f"has stopped its agent on {name}"
                self._update_state(node, name, listed.get(name))
            # A second instance for one config would take the first one's name.
            configs = {self._config_ids[node] for node in known}
            others = [one for name, one in listed.items() if name not in known.values()]
            duplicates = [
                one for one in others if _is_alive(one) and _tag(one, _CONFIG_TAG) in configs
            ]
            self._terminate(one["InstanceId"] for one in duplicates)
        running = {name for name, one in listed.items() if one["State"]["Name"] == "running"}
        return {name: node for node, name in known.items() if name in running}

    def _update_state(self, node: str, name: str, instance: Json | None) -> None:
        if instance is None:
            if time.monotonic() > self._unlisted_since.get(name, math.inf) + _UNSEEN_SECONDS:
                self._gone[node] = f"never appeared in EC2 ({name})"
            return
        self._unlisted_since.pop(name, None)
        if not _is_alive(instance):
            why = instance.get("StateReason", {}).get("Message", "no reason is given")
            self._gone[node] = f"is {instance['State']['Name']} in EC2 ({name}: {why})"

    def _terminate(self, instances: Iterable[str]) -> None:
        """One unknown instance fails a whole request: it is either too new, or long gone."""
        for batch in batches(sorted(instances), _MAX_TERMINATIONS):
            if not self._try_terminate(batch):
                for name in batch:
                    for attempt in range(_UNSEEN_TRIES if name in self._unlisted_since else 1):
                        time.sleep(0.25 * (2**attempt - 1))
                        if self._try_terminate([name]):
                            break

    def _try_terminate(self, instances: list[str]) -> bool:
        try:
            self._ec2.terminate_instances(InstanceIds=instances)
        except ClientError as error:
            if code_of(error) != "InvalidInstanceID.NotFound":
                raise
            return False
        return True


def _tag(instance: Json, key: str) -> str | None:
    return next((tag["Value"] for tag in instance.get("Tags", []) if tag["Key"] == key), None)


def _is_alive(instance: Json) -> bool:
    return instance["State"]["Name"] in _ALIVE


def _findings(node: str, status: Json) -> Iterator[NodeFinding]:
    """`insufficient-data` and `initializing` say nothing against a node."""
    for event in status.get("Events", []):
        if not event.get("Description", "").startswith(("[Completed]", "[Canceled]")):
            when = f" at {event['NotBefore']:%Y-%m-%d %H:%M %Z}" if "NotBefore" in event else ""
            deadline = event["NotBefore"].timestamp() if when else None
            detail = f"is scheduled by EC2 for {event['Code']}{when}"
            yield NodeFinding(node, "replace", detail, deadline)
    for key, name, repair in _CHECKS:
        if status.get(key, {}).get("Status") == "impaired":
            yield NodeFinding(node, repair, f"fails EC2's {name} status check")
