"""The CloudFormation template, made ready for one bucket and this build."""

from pathlib import Path

from regrow.infra import bundle
from regrow.infra.aws.account import Account, as_bad_input
from regrow.infra.aws.staging import control_folder, store_archive

TEMPLATE = Path(__file__).with_name("stack.yaml")


def prepare(bucket: str) -> str:
    """Uploads the build for the controller host, and returns the template that names it."""
    with as_bad_input(f"--bucket {bucket}"):
        build = store_archive(control_folder(Account(None), bucket) / "builds", *bundle.wheel())
    text = TEMPLATE.read_text(encoding="utf-8")
    for name, value in (("Bucket", bucket), ("Build", build)):
        text = text.replace(f"\n  {name}:\n", f'\n  {name}:\n    Default: "{value}"\n', 1)
    return text
