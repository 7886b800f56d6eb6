"""The `provider` sections of jobs whose nodes are EC2 instances or in a HyperPod cluster."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regrow.core.common.fields import ONE_OR_MORE, Bucket, LocalPath, Text
from regrow.core.common.units import Whole
from regrow.core.config.providers.base import ProviderTraits, RemoteSpec, like


def _check_tag(key: str) -> str:
    if key.lower().startswith(("regrow:", "aws:")):
        raise ValueError("is reserved, as is every tag that starts with `regrow:` or `aws:`")
    return key


def _without_scheme(value: object) -> object:
    """The AWS command line names a file as `file://cluster.json`."""
    return value.removeprefix("file://") if isinstance(value, str) else value


class AwsSpec(RemoteSpec):
    """The keys that `ec2` and `hyperpod` share."""

    traits = ProviderTraits(code="uploaded", billed=True)
    plugin_module = "regrow.infra.providers.aws.plugin"
    pool_node_module = "regrow.infra.providers.aws.pooled_jobs"

    region: Annotated[str, like(r"[a-z]+(-[a-z]+)+-\d+", "us-east-1")] | None = None
    profile: Text | None = None
    stack: Text | None = None
    bucket: Bucket | None = None
    tags: dict[Annotated[Text, AfterValidator(_check_tag)], Text] = {}

    @property
    def scope(self) -> tuple[object, ...]:
        return self.kind, self.region, self.profile, self.bucket

    @property
    def storage_url(self) -> str:
        return f"s3://{self.bucket}/regrow"

    @property
    def aws_login(self) -> tuple[str | None, str | None]:
        return self.profile, self.region


class Ec2Spec(AwsSpec):
    """Each node is an EC2 instance that is launched for the job."""

    traits = AwsSpec.traits._replace(spot_notices=True)
    file_keys = ("lifecycle_script",)

    kind: Literal["ec2"] = "ec2"
    ami: Annotated[str, like(r"ami-\w+|resolve:ssm:\S+", "ami-0123abcd")] | None = None
    launch_template: Text | None = None
    instance_type: Annotated[
        list[Annotated[str, like(r"[a-z0-9-]+\.[a-z0-9-]+", "p5.48xlarge")]], ONE_OR_MORE
    ] = []
    subnets: Annotated[
        list[Annotated[str, like(r"subnet-\w+", "subnet-0123abcd")]], ONE_OR_MORE
    ] = []
    security_groups: Annotated[
        list[Annotated[str, like(r"sg-\w+", "sg-0123abcd")]], ONE_OR_MORE
    ] = []
    instance_profile: Text | None = None
    placement_group: Text | None = None
    efa: bool = False
    capacity_reservation: Annotated[str, like(r"cr-\w+", "cr-0123abcd")] | None = None
    spot: bool = False
    key_name: Text | None = None
    disk_gb: Whole | None = Field(default=None, ge=8)
    lifecycle_script: LocalPath | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        problems = []
        if not self.launch_template:
            needed = ["ami", "instance_type", *([] if self.stack else ["instance_profile"])]
            if missing := [f"`{key}`" for key in needed if not getattr(self, key)]:
                problems.append(f"needs {', '.join(missing)}, or else a `launch_template`")
        if self.efa and not (self.stack or (self.subnets and self.security_groups)):
            problems.append("needs `subnets` and `security_groups` for `efa`")
        if self.spot and self.capacity_reservation:
            problems.append("cannot have both `spot` and `capacity_reservation`. Keep one")
        if problems:
            raise ValueError("; ".join(problems))
        return self


class HyperPodSpec(AwsSpec):
    """The nodes are machines of one instance group of a SageMaker HyperPod cluster."""

    # A cluster has no other machine to offer, and a replacement there takes a quarter of an hour.
    traits = AwsSpec.traits._replace(reboots_silent_nodes=True)
    file_keys = ("cluster_config",)

    kind: Literal["hyperpod"] = "hyperpod"
    cluster: (
        Annotated[str, like(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}", "my-cluster (a name, not an ARN)")]
        | None
    ) = None
    cluster_config: Annotated[LocalPath, BeforeValidator(_without_scheme)] | None = None
    instance_group: Text | None = None
    keep_cluster: bool = False

    @property
    def scope(self) -> tuple[object, ...]:
        # Not the file's path, as each copy of a job that is sent has its files in another folder.
        return *super().scope, self.cluster, bool(self.cluster_config)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (self.cluster or self.cluster_config):
            raise ValueError(
                "needs `cluster`, the name of one that exists, or `cluster_config`, the JSON "
                "file that `aws sagemaker create-cluster` takes"
            )
        return self
