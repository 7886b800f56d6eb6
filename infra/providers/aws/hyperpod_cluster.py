"""One SageMaker HyperPod cluster: finding, creating and deleting it, and its batch calls."""

import copy
import uuid
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import botocore.session
from botocore.exceptions import ClientError
from botocore.validate import ParamValidator

from regrow.core.common.errors import BadInput
from regrow.core.config.parsing import json_value
from regrow.core.config.providers.aws import HyperPodSpec
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import CapacityEnd
from regrow.infra.providers.aws import boot_scripts
from regrow.infra.providers.aws.ec2_request import RECLAIMED_EARLY
from regrow.infra.providers.aws.staging import BUCKET_TAG, JOB_TAG, AwsStaging
from regrow.infra.storage.s3 import S3ObjectStore, batches
from regrow.infra.system import files
from regrow.infra.system.aws_account import Json, code_of

_MAX_ADDED = 50
_MAX_REPAIRED = 25
_MAX_DELETED = 50  # the request's model allows 99 logical ids, and its text 50
_MAX_SCRIPT_BYTES = 2**30
_SCRIPT = "regrow_lifecycle.sh"


def read_config(path: str) -> Json:
    """Read and validate the JSON that `aws sagemaker create-cluster --cli-input-json` takes."""
    text = files.read_text(Path(path), "provider.cluster_config")
    try:
        config = json_value(text)
    except ValueError as error:
        raise BadInput(f"{path} {error}.") from None
    model = botocore.session.get_session().get_service_model("sagemaker")
    named = {"ClusterName": "name"} | config if isinstance(config, dict) else config
    report = ParamValidator().validate(named, model.operation_model("CreateCluster").input_shape)
    if report.has_errors():
        problems = report.generate_report().replace("\n", "; ")
        raise BadInput(f"{path} is not a CreateCluster request: {problems}.")
    return dict(config)


class HyperPodCluster:
    """The SageMaker calls for the cluster that a job names."""

    def __init__(self, spec: JobSpec, staging: AwsStaging) -> None:
        assert isinstance(spec.provider, HyperPodSpec)
        self._spec, self._section, self._staging = spec, spec.provider, staging

    @cached_property
    def config(self) -> Json | None:
        return read_config(self._section.cluster_config) if self._section.cluster_config else None

    @property
    def name(self) -> str:
        if name := self._section.cluster or (self.config or {}).get("ClusterName"):
            return str(name)
        raise BadInput(
            "provider.cluster is required, as provider.cluster_config has no ClusterName."
        )

    def describe(self) -> Json | None:
        """Describe the cluster, or return None if it does not exist."""
        try:
            return dict(self._api.describe_cluster(ClusterName=self.name))
        except ClientError as error:
            if code_of(error) != "ResourceNotFound":
                raise
        return None

    def group_in(self, cluster: Json) -> Json:
        """Return the job's instance group from a cluster's description or configuration."""
        groups = {one["InstanceGroupName"]: one for one in cluster.get("InstanceGroups", [])}
        wanted = self._section.instance_group or (next(iter(groups)) if len(groups) == 1 else None)
        if wanted not in groups:
            message = f"is {wanted!r}, and must be" if wanted else "is required, and must be"
            raise BadInput(
                f"provider.instance_group {message} one of {self.name}'s: {', '.join(groups)}."
            )
        return dict(groups[wanted])

    def nodes(self, group: str) -> dict[str, Json]:
        """List the group's machines by instance id. One that has no id yet is left out."""
        found = self._list(InstanceGroupNameContains=group)
        return {one["InstanceId"]: one for one in found if one["InstanceGroupName"] == group}

    def is_ours(self, cluster: Json) -> bool:
        """Whether this job created the cluster, and so gave it its tags."""
        pairs = self._staging.account.pages(
            "sagemaker", "list_tags", "Tags", ResourceArn=cluster["ClusterArn"]
        )
        tags = {pair["Key"]: pair["Value"] for pair in pairs}
        return all(tags.get(key) == self._staging.tags[key] for key in (JOB_TAG, BUCKET_TAG))

    def create(self) -> None:
        """Create the cluster, large enough for the job and with Regrow's lifecycle script."""
        assert self.config
        config: Json = {**copy.deepcopy(self.config), "ClusterName": self.name}
        name = self.group_in(config)["InstanceGroupName"]
        [group] = [one for one in config["InstanceGroups"] if one["InstanceGroupName"] == name]
        group["InstanceCount"] = max(group["InstanceCount"], self._spec.nodes + self._spec.spares)
        group["LifeCycleConfig"] = self._wrap_lifecycle(group.get("LifeCycleConfig", {}))
        tags = {pair["Key"]: pair["Value"] for pair in config.get("Tags", [])} | self._staging.tags
        config["Tags"] = [{"Key": key, "Value": value} for key, value in tags.items()]
        try:
            self._api.create_cluster(**config)
        except ClientError as error:
            if code_of(error) != "ResourceInUse":  # as after a reply that was lost
                raise

    def delete(self, cluster: Json) -> None:
        """Delete a cluster that this job created."""
        assert self.is_ours(cluster)
        self._api.delete_cluster(ClusterName=cluster["ClusterArn"])

    def lifecycle_files(self, lifecycle: Json) -> tuple[S3ObjectStore, list[str]]:
        """List the group's own scripts. They may be at the top of the bucket that Regrow uses."""
        source = S3ObjectStore(self._staging.account, lifecycle.get("SourceS3Uri", ""))
        if not (first := lifecycle.get(_hook(lifecycle))):
            return source, []
        files = {
            name: one for name, one in source.entries().items() if not name.startswith("regrow/")
        }
        which = f"provider.cluster_config: {source.location}"
        if first not in files:
            raise BadInput(f"{which} has no {first}. Upload it.")
        if sum(one.size for one in files.values()) > _MAX_SCRIPT_BYTES:
            raise BadInput(
                f"{which} holds over 1 GiB. Give the lifecycle scripts a prefix of their own."
            )
        return source, list(files)

    def add(self, group: str, count: int, token: str) -> tuple[list[str], list[str]]:
        """Add machines to a group. Returns their logical ids, and what went wrong."""
        wanted = [{"InstanceGroupName": group, "IncrementTargetCountBy": min(count, _MAX_ADDED)}]
        reply = self._api.batch_add_cluster_nodes(
            ClusterName=self.name, ClientToken=token, NodesToAdd=wanted
        )
        problems = [f"{one['ErrorCode']}: {one.get('Message', '')}" for one in reply["Failed"]]
        return [one["NodeLogicalId"] for one in reply["Successful"]], problems

    def remove(self, logical_ids: Sequence[str]) -> dict[str, str]:
        """Delete machines. Returns why each one that is still there was not deleted."""
        failed = {}
        for batch in batches(logical_ids, _MAX_DELETED):
            reply = self._api.batch_delete_cluster_nodes(
                ClusterName=self.name, NodeLogicalIds=batch
            )
            for one in reply.get("FailedNodeLogicalIds", []):
                if one["Code"] != "NodeIdNotFound":
                    failed[one["NodeLogicalId"]] = f"{one['Code']}: {one['Message']}"
        return failed

    def logical_ids(self) -> dict[str, str]:
        """Return each machine's logical id by its instance id."""
        found = self._list(IncludeNodeLogicalIds=True)
        return {one.get("InstanceId", ""): one.get("NodeLogicalId", "") for one in found}

    def repair(self, instances: Sequence[str], *, reboot: bool = False) -> dict[str, str]:
        """Replace or reboot machines. Returns the error code of each one that was refused."""
        api = self._api
        call = api.batch_reboot_cluster_nodes if reboot else api.batch_replace_cluster_nodes
        return {
            one["NodeId"]: one["ErrorCode"]
            for batch in batches(instances, _MAX_REPAIRED)
            for one in call(ClusterName=self.name, NodeIds=batch).get("Failed", [])
        }

    def end(self, group: Json) -> CapacityEnd | None:
        """Return when the group's Training Plan takes its machines back, if it has one."""
        if not (arn := group.get("TrainingPlanArn")):
            return None
        name = arn.rpartition("/")[2]
        plan = self._api.describe_training_plan(TrainingPlanName=name)
        # A plan may have a gap, and the nodes go at the end of the part that is in force.
        parts = [
            one for one in plan.get("ReservedCapacitySummaries", []) if one["Status"] == "Active"
        ]
        if not (
            end := max(
                (one["EndTime"] for one in parts or [plan] if "EndTime" in one), default=None
            )
        ):
            return None
        when = end - RECLAIMED_EARLY
        detail = (
            f"HyperPod takes back the nodes of the Training Plan {name} at {when:%Y-%m-%d %H:%M %Z}"
        )
        return CapacityEnd(when.timestamp(), detail)

    @property
    def _api(self) -> Any:
        return self._staging.account.client("sagemaker")

    def _list(self, **filters: Any) -> Iterator[Json]:
        request = {"ClusterName": self.name, "MaxResults": 100, **filters}
        return self._staging.account.pages(
            "sagemaker", "list_cluster_nodes", "ClusterNodeSummaries", **request
        )

    def _wrap_lifecycle(self, lifecycle: Json) -> Json:
        """A copy of the user's scripts, with one that runs theirs and starts Regrow's service."""
        folder = self._staging.control / f"lifecycle/{self.name}/{uuid.uuid4().hex[:12]}"
        source, names = self.lifecycle_files(lifecycle)
        for name in names:
            folder.copy(name, source)
        first = lifecycle.get(_hook(lifecycle))
        script = boot_scripts.lifecycle_script(self._spec, self._staging, self.name, first)
        folder.write(_SCRIPT, script.encode())
        return lifecycle | {"SourceS3Uri": f"{folder.location}/", _hook(lifecycle): _SCRIPT}


def _hook(lifecycle: Json) -> str:
    """With no OnCreate, HyperPod sets the node up by itself, which an OnCreate would switch off."""
    return "OnCreate" if lifecycle.get("OnCreate") else "OnInitComplete"
