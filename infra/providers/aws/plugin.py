"""The plugin of `ec2` and `hyperpod`, with the lookups and checks that run before a job starts."""

from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3, split_s3
from regrow.core.config.providers.aws import AwsSpec, Ec2Spec
from regrow.core.config.spec import JobSpec
from regrow.infra.providers import bundle
from regrow.infra.providers.aws import pooled_jobs
from regrow.infra.providers.aws.ec2 import Ec2Provider
from regrow.infra.providers.aws.hyperpod import HyperPodProvider
from regrow.infra.providers.aws.hyperpod_cluster import read_config
from regrow.infra.providers.aws.provider import AwsProvider
from regrow.infra.providers.base import ProviderPlugin, require_own_address
from regrow.infra.state.home import JobFolder
from regrow.infra.system import network
from regrow.infra.system.aws_account import AwsAccount, as_bad_input

_ON_THIS_MACHINE = ("127.0.0.1", "localhost")


def complete(spec: JobSpec) -> JobSpec:
    """Fill in what the CloudFormation stack provides, and the default locations in the bucket."""
    aws = spec.aws
    assert aws
    filled: dict[str, Any] = _from_stack(spec, aws) if aws.stack else {}
    filled = {key: value for key, value in filled.items() if not getattr(aws, key)}
    path = spec.checkpoints.path
    bucket = aws.bucket or filled.get("bucket") or (path and is_s3(path) and split_s3(path)[0])
    path = path or f"s3://{bucket}/regrow/checkpoints/{spec.name}"
    return spec.model_copy(
        update={
            "provider": aws.model_copy(update={**filled, "bucket": bucket}),
            "checkpoints": spec.checkpoints.model_copy(update={"path": path}),
        }
    )


def _from_stack(spec: JobSpec, aws: AwsSpec) -> dict[str, Any]:
    with as_bad_input(f"provider.stack is {aws.stack}"):
        [stack] = (
            AwsAccount(spec).client("cloudformation").describe_stacks(StackName=aws.stack)["Stacks"]
        )
    outputs = {one["OutputKey"]: one["OutputValue"] for one in stack.get("Outputs", [])}
    try:
        for_ec2 = {
            "subnets": outputs["Subnets"].split(","),
            "security_groups": [outputs["NodeSecurityGroup"]],
            "instance_profile": outputs["NodeInstanceProfile"],
        }
        return {"bucket": outputs["Bucket"], **(for_ec2 if isinstance(aws, Ec2Spec) else {})}
    except KeyError as missing:
        raise BadInput(
            f"provider.stack: {aws.stack} is {stack['StackStatus']}, and has no output {missing}. "
            "Name a finished stack from the template that `regrow stack` writes."
        ) from None


def _open(spec: JobSpec, folder: JobFolder, *_: object) -> AwsProvider:
    return (Ec2Provider if spec.provider.kind == "ec2" else HyperPodProvider)(spec, folder)


def check(spec: JobSpec) -> JobSpec:
    """Refuse what AWS cannot run. Returns the job with the address at which nodes reach it."""
    cloud = _open(spec, JobFolder(spec.name))
    aws, staging = spec.aws, cloud.staging
    assert aws
    bundle.code_files(spec)
    with as_bad_input(f"provider.bucket is {aws.bucket}"):
        elsewhere = staging.live_controller()
    if elsewhere:
        raise BadInput(f"The job {spec.name} {elsewhere}, or give this one another name.")
    subnets = cloud.check()
    if aws.controller_host:
        require_own_address(aws.controller_host)
        return spec
    with as_bad_input("provider.subnets"):
        host = _address_in_vpc(staging.account, subnets)
    return spec.model_copy(update={"provider": aws.model_copy(update={"controller_host": host})})


def _address_in_vpc(account: AwsAccount, subnets: list[str]) -> str:
    ec2 = account.client("ec2")
    if urlsplit(ec2.meta.endpoint_url).hostname in _ON_THIS_MACHINE:
        return "127.0.0.1"  # a mock of AWS on this machine, whose nodes are here too
    which: dict[str, Any] = {"Filters": [{"Name": "is-default", "Values": ["true"]}]}
    if subnets:
        which = {"VpcIds": [ec2.describe_subnets(SubnetIds=subnets[:1])["Subnets"][0]["VpcId"]]}
    for vpc in ec2.describe_vpcs(**which)["Vpcs"]:
        blocks = [ip_network(one["CidrBlock"]) for one in vpc["CidrBlockAssociationSet"]]
        host = network.address_towards(str(blocks[0][1]))
        if any(ip_address(host) in block for block in blocks):
            return host
        raise BadInput(
            f"This machine ({host}) is not in the nodes' VPC ({vpc['VpcId']}, {blocks[0]}), so "
            "they could not reach it. Send the job to a controller host with `regrow send`. If a "
            "VPN or peering does lead here, set provider.controller_host."
        )
    raise BadInput("provider.subnets is required, as this region has no default VPC.")


def _check_file(key: str, path: Path) -> None:
    if key == "cluster_config":
        read_config(str(path))


PLUGIN = ProviderPlugin(
    open=_open,
    check_file=_check_file,
    complete=complete,
    check=check,
    output_store=lambda spec, run_id: f"{spec.provider.storage_url}/outputs/{spec.name}/{run_id}",
    upload_code=pooled_jobs.send_code,
)
