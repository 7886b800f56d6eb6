"""Carries the code of a submitted job to a shared cluster's AWS nodes."""

import shlex
from importlib import metadata
from pathlib import Path

from regrow.core.config.recipe_spec import RECIPE_LIBRARIES
from regrow.core.config.spec import JobSpec
from regrow.infra.providers import bundle
from regrow.infra.providers.aws.node import missing_libraries
from regrow.infra.providers.aws.staging import AwsStaging, for_another_machine, store_archive
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.system.aws_account import AwsAccount, as_bad_input


def send_code(spec: JobSpec) -> tuple[JobSpec, str]:
    """Upload the job's folder. Returns the job as its nodes need it, and the archive's URL."""
    with as_bad_input("the job's folder"):
        url = store_archive(AwsStaging(spec).control / "code", "code.zip", bundle.code_files(spec))
    return for_another_machine(spec), url


def prepare_pooled_job(spec: JobSpec, url: str, scratch: Path) -> JobSpec:
    """Download the code. Returns the job in that folder, with a `setup` for a recipe's needs."""
    place, _, name = url.rpartition("/")
    with as_bad_input("the job's folder"):
        S3ObjectStore(AwsAccount(spec), place).download(name, scratch / name)
    bundle.extract(scratch / name, scratch / "code")
    setup = spec.setup
    if spec.recipe and (missing := missing_libraries(metadata.version("torch"), RECIPE_LIBRARIES)):
        setup = f"{setup or ''}\npip install {shlex.join(missing)}"
    return spec.model_copy(update={"workdir": str(scratch / "code"), "setup": setup})
