"""Sends a job from a laptop to a controller host: its folder by S3, and its secrets by SSM."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from botocore.exceptions import ClientError

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3, split_s3
from regrow.core.config.spec import JobSpec
from regrow.infra.jobs import specs
from regrow.infra.providers import bundle
from regrow.infra.providers.aws import plugin
from regrow.infra.providers.aws.staging import (
    control_folder,
    for_another_machine,
    parameter_name,
    store_archive,
)
from regrow.infra.state.home import make_folder, sent_jobs_folder
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.system.aws_account import AwsAccount, as_bad_input, code_of

_JOB_FILE = ".regrow/job.json"


def send(spec: JobSpec) -> str:
    """Upload the job, and return the URL that a flow takes as its `job_file`."""
    if not spec.aws:
        raise BadInput(
            f"The job {spec.name} has `provider: {spec.provider.kind}`, and only an ec2 or "
            "hyperpod job can be sent to a controller host. Run it with `regrow run`."
        )
    specs.check_secrets(spec)
    bucket, account = _bucket_of(spec), AwsAccount(spec)
    members = _pack(spec)
    with as_bad_input(f"provider.bucket is {bucket}"):
        url = store_archive(control_folder(account, bucket) / "sent", "job.zip", members)
    for name, value in specs.secret_values(spec).items():
        with as_bad_input(f"secrets: {name}"):
            account.client("ssm").put_parameter(
                Name=_secret(bucket, spec, name),
                Value=value,
                Type="SecureString",
                Overwrite=True,
            )
    return url


def receive(url: str) -> Path:
    """Download a sent job into the home, and return its job file."""
    parts = split_s3(url)[1].split("/")
    if len(parts) < 2 or parts[-1] != "job.zip" or not parts[-2].isalnum():
        raise BadInput(
            f"job_file: {url} is not a job that `regrow send` has stored. Use that command."
        )
    folder = make_folder(sent_jobs_folder(), "REGROW_HOME") / parts[-2]
    if not folder.exists():
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
            as_bad_input(f"job_file is {url}"),
        ):
            S3ObjectStore(AwsAccount(None), url.rpartition("/")[0]).download(
                "job.zip", Path(scratch, "zip")
            )
            bundle.extract(Path(scratch, "zip"), Path(scratch, "job"))
            if not folder.exists():
                shutil.move(Path(scratch, "job"), folder)
    return folder / _JOB_FILE


def load_secrets(spec: JobSpec) -> None:
    """Copy a sent job's secrets into this process's environment, where a controller looks."""
    ssm = AwsAccount(spec).client("ssm")
    for name in spec.secrets:
        with as_bad_input(f"secrets: {name}"):
            try:
                found = ssm.get_parameter(
                    Name=_secret(_bucket_of(spec), spec, name), WithDecryption=True
                )
                os.environ[name] = found["Parameter"]["Value"]
            except ClientError as error:
                if code_of(error) != "ParameterNotFound":  # then the host's own variable counts
                    raise


def _bucket_of(spec: JobSpec) -> str:
    aws = plugin.complete(spec).aws
    assert aws
    assert aws.bucket
    return aws.bucket


def _secret(bucket: str, spec: JobSpec, name: str) -> str:
    return f"{parameter_name('secrets', bucket, spec.name)}/{name}"


def _pack(spec: JobSpec) -> bundle.Members:
    """Paths in the working folder become relative. Any other is taken to be the host's."""
    members: dict[str, Path | bytes] = {**bundle.code_files(spec)}
    fields = for_another_machine(spec).model_dump(mode="json", exclude_none=True)
    for section, keys in specs.PATH_KEYS.items():
        for key in set(keys) & fields.get(section, {}).keys():
            path = fields[section][key]
            if section == "provider":  # these go along, wherever they are
                fields[section][key] = f".regrow/{key}"
                members[f".regrow/{key}"] = Path(path)
            elif not is_s3(path) and Path(path).is_relative_to(spec.workdir):
                if key != "data":
                    raise BadInput(
                        f"{section}.{key}: {path} is on this machine, where the controller host "
                        "cannot write. Keep it in S3, or on a filesystem that the nodes share."
                    )
                fields[section][key] = os.path.relpath(path, spec.workdir)
    return members | {
        _JOB_FILE: json.dumps(fields | {"workdir": ".."}, ensure_ascii=False).encode()
    }
