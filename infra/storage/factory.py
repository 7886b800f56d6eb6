"""Opens the store for a location, which is a folder or an S3 URL. Only S3 loads boto3."""

import os
from pathlib import Path

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import check_location, is_s3
from regrow.core.config.spec import JobSpec
from regrow.infra.state.home import JobFolder
from regrow.infra.storage.checkpoint_store import CheckpointStore
from regrow.infra.storage.folder_checkpoints import FolderCheckpointStore
from regrow.infra.storage.object_store import FolderObjectStore, ObjectStore


def open_object_store(location: str, spec: JobSpec) -> ObjectStore:
    """Opens the files at `location`, with the job's AWS credentials if it is in S3."""
    if not is_s3(location):
        return FolderObjectStore(Path(location))
    from regrow.infra.storage.s3 import S3ObjectStore
    from regrow.infra.system.aws_account import AwsAccount

    return S3ObjectStore(AwsAccount(spec), location)


def open_checkpoint_store(
    location: str, spec: JobSpec | None, *, pod_volume: bool = False
) -> CheckpointStore:
    """Opens the checkpoints at `location`, with the job's AWS credentials if it is in S3."""
    if not is_s3(location):
        return FolderCheckpointStore(Path(location), pod_volume=pod_volume)
    from regrow.infra.storage.s3_checkpoints import S3CheckpointStore
    from regrow.infra.system.aws_account import AwsAccount

    return S3CheckpointStore(AwsAccount(spec), location)


def job_checkpoint_store(spec: JobSpec) -> CheckpointStore:
    """Opens the job's `checkpoints.path`, as its controller sees it."""
    assert spec.checkpoints.path
    on_volume = spec.provider.traits.private_mounts
    return open_checkpoint_store(spec.checkpoints.path, spec, pod_volume=on_volume)


def locate(wanted: str) -> CheckpointStore:
    """Opens the checkpoints that a job's name, a folder or an S3 URL stands for.

    A job's name comes before a folder of that name.
    """
    location, spec = _resolve(wanted)
    absolute = location if is_s3(location) else str(Path(location).absolute())
    return open_checkpoint_store(absolute, spec)


def _resolve(wanted: str) -> tuple[str, JobSpec | None]:
    try:
        location = check_location(wanted)
    except ValueError as error:
        raise BadInput(f"{wanted!r} {error}.") from None
    if is_s3(location):
        return location, None
    try:
        job = JobFolder.existing(wanted)
    except BadInput as error:
        if os.path.isdir(wanted):  # noqa: PTH112 - Path raises for a name that is too long
            return wanted, None
        raise BadInput(f"{wanted!r} is no folder or S3 URL. {error}") from None
    try:
        spec = JobSpec.model_validate_json(job.spec.read_bytes())
    except (OSError, ValidationError):
        raise BadInput(f"{job.spec} cannot be read. Name the job's checkpoint folder.") from None
    return str(spec.checkpoints.path), spec
