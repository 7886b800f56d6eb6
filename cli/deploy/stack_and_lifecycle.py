"""`regrow stack` and `regrow lifecycle`, which prepare an AWS account."""

import shlex
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import Bucket
from regrow.infra.jobs import specs
from regrow.infra.providers.aws import boot_scripts, plugin, stack
from regrow.infra.providers.aws.hyperpod_cluster import HyperPodCluster
from regrow.infra.providers.aws.staging import AwsStaging
from regrow.infra.system.aws_account import as_bad_input


def write_stack(bucket: str, output: Path) -> None:
    """Upload this build, write the CloudFormation template, and print how to deploy it."""
    try:
        bucket = TypeAdapter(Bucket).validate_python(bucket)
    except ValidationError:
        raise BadInput(
            f"--bucket {bucket!r}: that is not a bucket's name. Give the name alone."
        ) from None
    build = stack.upload_build(bucket)
    try:
        output.write_bytes(stack.TEMPLATE.read_bytes())
    except OSError as error:
        raise BadInput(
            f"--output {output}: {error.strerror}. Name a file that you can write."
        ) from None
    print(
        f"This build is in the bucket, and the template is {output}. Read it, then run:\n\n"
        "  aws cloudformation deploy --stack-name regrow --capabilities CAPABILITY_IAM \\\n"
        f"    --template-file {shlex.quote(str(output))} \\\n"
        f"    --parameter-overrides Vpc=VPC Subnets=SUBNET,SUBNET Bucket={bucket} \\\n"
        f"    Build={build}"
    )


def print_lifecycle(file: Path) -> None:
    """Print the lifecycle script for the nodes of a HyperPod job."""
    spec = specs.from_file(file)
    if spec.provider.kind != "hyperpod":
        raise BadInput(
            f"{file} has `provider: {spec.provider.kind}`. Only a hyperpod job needs this script."
        )
    spec = plugin.complete(spec)
    staging = AwsStaging(spec)
    with as_bad_input("provider is hyperpod"):
        staging.account.client("sagemaker")  # the script needs the region
        print(
            boot_scripts.lifecycle_script(spec, staging, HyperPodCluster(spec, staging).name, None),
            end="",
        )
