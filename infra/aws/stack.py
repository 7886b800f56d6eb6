"""The CloudFormation template, and the build that its host installs."""

from pathlib import Path

from regrow.infra import bundle
from regrow.infra.aws.account import Account, as_bad_input
from regrow.infra.aws.staging import control_folder, store_archive

TEMPLATE = Path(__file__).with_name("stack.yaml")


def upload_build(bucket: str) -> str:
    """Upload this Regrow as a wheel for the controller host, and return its URL."""
    with as_bad_input(f"--bucket {bucket}"):
        return store_archive(control_folder(Account(None), bucket) / "builds", *bundle.wheel())
