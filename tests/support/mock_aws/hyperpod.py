"""The HyperPod API, as moto has no batch calls. Requests and replies must fit botocore's model."""

import json
import re
import threading
import time
import uuid

import botocore.session
from botocore.validate import ParamValidator
from werkzeug.wrappers import Response

from regrow.core.common.fields import split_s3

_MODEL = botocore.session.get_session().get_service_model("sagemaker")
_ARN = "arn:aws:sagemaker:us-east-1:123456789012"
_GROUP_KEYS = ("InstanceGroupName", "InstanceType", "LifeCycleConfig", "TrainingPlanArn")
_CLUSTER_KEYS = ("ClusterName", "VpcConfig", "NodeRecovery", "NodeProvisioningMode")


class Refusal(Exception):
    pass


class HyperPod:
    """It has at most one cluster."""

    def __init__(self, aws):
        self.cluster, self.status, self.nodes = None, "InService", {}
        self.refusals = {}  # node -> the error codes of the next calls about it
        self.plan_ends = None
        self.says_ready = True  # for nodes that are not booted
        self.mistakes = []
        self._aws, self._added = aws, {}
        self._lock = threading.RLock()

    def config(self, count=1, script="echo own >>$REGROW_NODE_ROOT/own-script", **keys):
        self._aws.write("scripts/on_create.sh", script.encode())
        group = {
            "InstanceGroupName": "workers",
            "InstanceType": "ml.g5.xlarge",
            "InstanceCount": count,
            "ExecutionRole": "arn:aws:iam::123456789012:role/hyperpod",
            "LifeCycleConfig": {
                "SourceS3Uri": "s3://team-bucket/scripts",
                "OnCreate": "on_create.sh",
            },
        }
        network = {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
        return {"ClusterName": "pod", "InstanceGroups": [group], "VpcConfig": network, **keys}

    def set_status(self, instance, status):
        self.nodes[instance]["InstanceStatus"] = {"Status": status}

    def swap(self, instance):
        """As HyperPod does when it replaces a node."""
        with self._lock:
            old = self._drop(instance)
            self._start(old["InstanceGroupName"], old["NodeLogicalId"])

    def answer(self, call, _):
        operation = _MODEL.operation_model(call.name)
        self._check(call.params, operation.input_shape)
        with self._lock:
            if call.name != "CreateCluster" and self.cluster is None:
                raise Refusal("ResourceNotFound")
            reply = getattr(self, call.name)(**call.params)
        self._check(reply, operation.output_shape)
        return Response(json.dumps(reply))

    def CreateCluster(self, **request):
        if self.cluster:
            raise Refusal("ResourceInUse")
        self.cluster = {"NodeRecovery": "Automatic", **request}
        for group in request["InstanceGroups"]:
            for _ in range(group["InstanceCount"]):
                self._start(group["InstanceGroupName"])
        return {"ClusterArn": f"{_ARN}:cluster/abcdefghijkl"}

    def DescribeCluster(self, ClusterName):
        groups = [
            {**_only(group, _GROUP_KEYS), "TargetCount": len(self._of(group["InstanceGroupName"]))}
            for group in self.cluster["InstanceGroups"]
        ]
        known = {"ClusterArn": f"{_ARN}:cluster/abcdefghijkl", "ClusterStatus": self.status}
        return {**_only(self.cluster, _CLUSTER_KEYS), **known, "InstanceGroups": groups}

    def DeleteCluster(self, ClusterName):
        for instance in list(self.nodes):
            self._drop(instance)
        self.cluster = None
        return {"ClusterArn": f"{_ARN}:cluster/abcdefghijkl"}

    def ListTags(self, ResourceArn):
        return {"Tags": self.cluster.get("Tags", [])}

    def DescribeTrainingPlan(self, TrainingPlanName):
        plan = {"TrainingPlanName": TrainingPlanName, "Status": "Active", "EndTime": self.plan_ends}
        return {"TrainingPlanArn": f"{_ARN}:training-plan/{TrainingPlanName}", **plan}

    def ListClusterNodes(self, ClusterName, MaxResults=10, NextToken="0", **request):
        part, first = request.get("InstanceGroupNameContains", ""), int(NextToken)
        nodes = [node for node in self.nodes.values() if part in node["InstanceGroupName"]]
        last = first + min(MaxResults, 20)
        more = {"NextToken": str(last)} if last < len(nodes) else {}
        return {"ClusterNodeSummaries": nodes[first:last], **more}

    def BatchAddClusterNodes(self, ClusterName, ClientToken, NodesToAdd):
        if self.cluster.get("NodeProvisioningMode") != "Continuous":
            raise Refusal("ValidationException")
        [wanted] = NodesToAdd
        group, count = wanted["InstanceGroupName"], wanted["IncrementTargetCountBy"]
        if codes := self.refusals.get(group):
            failed = {"InstanceGroupName": group, "ErrorCode": codes.pop(0), "FailedCount": count}
            return {"Successful": [], "Failed": [failed]}
        if ClientToken not in self._added:
            self._added[ClientToken] = [self._start(group) for _ in range(count)]
        added = [
            {"NodeLogicalId": one, "InstanceGroupName": group, "Status": "Pending"}
            for one in self._added[ClientToken]
        ]
        return {"Successful": added, "Failed": []}

    def BatchDeleteClusterNodes(self, ClusterName, NodeLogicalIds):
        instances = {node["NodeLogicalId"]: name for name, node in self.nodes.items()}
        failed = []
        for logical in NodeLogicalIds:
            codes = (
                self.refusals.get(instances[logical])
                if logical in instances
                else ["NodeIdNotFound"]
            )
            if codes:
                failed.append({"NodeLogicalId": logical, "Code": codes.pop(0), "Message": "staged"})
            else:
                self._drop(instances[logical])
        return {"FailedNodeLogicalIds": failed} if failed else {}

    def BatchReplaceClusterNodes(self, ClusterName, NodeIds):
        return self._each(NodeIds, self.swap)

    def BatchRebootClusterNodes(self, ClusterName, NodeIds):
        def reboot(instance):
            self._aws.machines.halt(instance)
            self._start_service(instance)

        return self._each(NodeIds, reboot)

    def _each(self, instances, act):
        failed = []
        for instance in instances:
            codes = (
                self.refusals.get(instance) if instance in self.nodes else ["InstanceIdNotFound"]
            )
            if codes:
                failed.append({"NodeId": instance, "ErrorCode": codes.pop(0), "Message": "staged"})
            else:
                act(instance)
        return {"Failed": failed} if failed else {}

    def _of(self, group):
        return [name for name, node in self.nodes.items() if node["InstanceGroupName"] == group]

    def _drop(self, instance):
        self._aws.machines.end(instance)
        return self.nodes.pop(instance)

    def _start(self, name, logical=None):
        [group] = [
            one for one in self.cluster["InstanceGroups"] if one["InstanceGroupName"] == name
        ]
        instance, logical = f"i-{uuid.uuid4().hex[:17]}", logical or uuid.uuid4().hex
        known = {"InstanceId": instance, "NodeLogicalId": logical, "LaunchTime": int(time.time())}
        self.nodes[instance] = {**_only(group, _GROUP_KEYS[:2]), **known}
        self.set_status(instance, "Pending" if self._aws.machines.enabled else "Running")
        if self._aws.machines.enabled:
            self._run_lifecycle(instance, group["LifeCycleConfig"])
        elif self.says_ready:
            self._aws.write(f"regrow/ready/{self.cluster['ClusterName']}/{instance}", b"")
        return logical

    def _run_lifecycle(self, instance, lifecycle):
        folder, prefix = (
            self._aws.machines.root(instance) / "lifecycle",
            split_s3(lifecycle["SourceS3Uri"])[1],
        )
        for key in self._aws.keys(f"{prefix}/"):
            (path := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(self._aws.read(key))

        def done(code):
            with self._lock:
                if instance in self.nodes:
                    self.set_status(instance, "Failure" if code else "Running")
                    self._start_service(instance)

        self._aws.machines.run(instance, folder / lifecycle["OnCreate"], done)

    def _start_service(self, instance):
        root = self._aws.machines.root(instance)
        if (root / "enabled-regrow.service").exists():
            unit = (root / "etc/systemd/system/regrow.service").read_text()
            self._aws.machines.run(instance, re.search("ExecStart=(.*)", unit)[1])

    def _check(self, value, shape):
        report = ParamValidator().validate(_with_times_as_text(value), shape)
        self.mistakes += [report.generate_report()] if report.has_errors() else []
        self.mistakes += _beyond_limits(value, shape)


def _only(mapping, keys):
    return {key: mapping[key] for key in keys if key in mapping}


def _with_times_as_text(value):
    return json.loads(re.sub(r'(Time": )[\d.]+', r'\1"2030-01-01"', json.dumps(value)))


def _beyond_limits(value, shape):
    """botocore's own validator checks neither maximums, nor patterns, nor enums."""
    limits = shape.metadata
    size = value if isinstance(value, int | float) else len(value)
    if size > limits.get("max", size) or value not in (limits.get("enum") or [value]):
        yield f"{shape.name}: {value}"
    if isinstance(value, str) and "\\p" not in (pattern := limits.get("pattern", "\\p")):
        yield from [] if re.fullmatch(pattern, value) else [f"{shape.name}: {value}"]
    for key, item in value.items() if shape.type_name == "structure" else ():
        yield from _beyond_limits(item, shape.members[key])
    for item in value if shape.type_name == "list" else ():
        yield from _beyond_limits(item, shape.member)
