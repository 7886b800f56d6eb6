"""Carries the code of a submitted job to a shared cluster's AWS nodes."""

import shlex
from importlib import metadata
from pathlib import Path

from regrow.core.recipe_spec import RECIPE_LIBRARIES
from regrow.core.spec import JobSpec
from regrow.infra import bundle
from regrow.infra.aws.account import Account, as_bad_input
from regrow.infra.aws.node import missing_libraries
from regrow.infra.aws.s3 import Prefix
from regrow.infra.aws.staging import AwsStaging, for_another_machine, store_archive


def send_code(spec: JobSpec) -> tuple[JobSpec, str]:
    """Upload the job's folder. Returns the job as its nodes need it, and the archive's URL."""
    with as_bad_input("the job's folder"):
        url = store_archive(AwsStaging(spec).control / "code", "code.zip", bundle.code_files(spec))
    return for_another_machine(spec), url


def prepare_pooled_job(spec: JobSpec, url: str, scratch: Path) -> JobSpec:
    """Download the code. Returns the job in that folder, with a `setup` for a recipe's needs."""
    place, _, name = url.rpartition("/")
    with as_bad_input("the job's folder"):
        Prefix(Account(spec), place).download(name, scratch / name)
    bundle.extract(scratch / name, scratch / "code")
    setup = spec.setup
    if spec.recipe and (missing := missing_libraries(metadata.version("torch"), RECIPE_LIBRARIES)):
        setup = f"{setup or ''}\npip install {shlex.join(missing)}"
    return spec.model_copy(update={"workdir": str(scratch / "code"), "setup": setup})
