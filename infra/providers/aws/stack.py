"""The CloudFormation template, and the build that its host installs."""

from pathlib import Path

from regrow.infra.providers import bundle
from regrow.infra.providers.aws.staging import control_folder, store_archive
from regrow.infra.system.aws_account import AwsAccount, as_bad_input

TEMPLATE = Path(__file__).with_name("stack.yaml")


def upload_build(bucket: str) -> str:
    """Upload this Regrow as a wheel for the controller host, and return its URL."""
    with as_bad_input(f"--bucket {bucket}"):
        return store_archive(control_folder(AwsAccount(None), bucket) / "builds", *bundle.wheel())
