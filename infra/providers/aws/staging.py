"""What a controller and its AWS nodes exchange through S3 and SSM before they are connected.

All that makes a machine run code is under `regrow/control/` in the job's bucket, which nodes may
only read. The token is in SSM Parameter Store.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
import time
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from botocore.exceptions import ClientError

from regrow.core.common.model import Model
from regrow.core.common.units import format_seconds
from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.providers import bundle
from regrow.infra.providers.aws.node_config import AwsNodeConfig
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.system import network
from regrow.infra.system.atomic import sha256_of
from regrow.infra.system.aws_account import ERRORS, AwsAccount, code_of

JOB_TAG = "regrow:job"
BUCKET_TAG = "regrow:bucket"
_CONTROL = "regrow/control"
_ALIVE_SECONDS = 120.0
_WRITES_WHILE_ALIVE = 6


class _ControllerRecord(Model):
    url: str
    certificate: str


def store_archive(folder: S3ObjectStore, name: str, members: bundle.Members) -> str:
    """Upload a zip archive unless it is there, and return its URL, which holds its checksum."""
    with tempfile.TemporaryDirectory() as scratch:
        bundle.write_archive(members, archive := Path(scratch, "archive"))
        place = folder / sha256_of(archive)[:20]
        if name not in place.entries():
            place.upload(name, archive)
    return f"{place.location}/{name}"


def control_folder(account: AwsAccount, bucket: str) -> S3ObjectStore:
    """Return the prefix of the bucket that only controllers may write."""
    return S3ObjectStore(account, f"s3://{bucket}/{_CONTROL}")


def parameter_name(kind: str, bucket: str, job: str) -> str:
    """Name a job's SSM parameter by a hash, as its own name may hold letters that SSM refuses."""
    return f"/regrow/{kind}/{hashlib.sha256(f'{bucket}/{job}'.encode()).hexdigest()[:20]}"


def config_id(node: str, controller: ControllerEndpoint) -> str:
    """Return the id of a node's config.

    It follows the certificate, so a successor gets the same.
    """
    return f"{hashlib.sha256(controller.certificate.encode()).hexdigest()[:12]}-{node}"


class AwsStaging:
    """One job's objects in its bucket. Name and bucket identify it, so any machine can find it."""

    def __init__(self, spec: JobSpec) -> None:
        assert spec.aws
        assert spec.aws.bucket
        self.account = AwsAccount(spec)
        self.bucket = spec.aws.bucket
        self.control = control_folder(self.account, self.bucket)
        self.tags = {**spec.aws.tags, JOB_TAG: spec.name, BUCKET_TAG: self.bucket}
        self._root = S3ObjectStore(self.account, f"s3://{self.bucket}")
        self._logs = f"regrow/logs/{spec.name}"
        self._running_folder = f"regrow/at-work/{spec.name}"
        self._stopped = threading.Event()
        self._heartbeat: threading.Thread | None = None
        self._record = f"controllers/{spec.name}"
        self._token = parameter_name("tokens", self.bucket, spec.name)
        self._spec = spec
        self._template: AwsNodeConfig | None = None

    def key_of(self, name: str) -> str:
        """Return the S3 key of a name in the control folder."""
        return f"{_CONTROL}/{name}"

    def cluster_configs(self, cluster: str) -> str:
        """Return the control folder's prefix for the node configs of a HyperPod cluster."""
        return f"tickets/hyperpod/{cluster}"

    def ready_key(self, cluster: str) -> str:
        """Return the S3 key under which a cluster's machines report that they are idle."""
        return f"regrow/ready/{cluster}"

    def ready(self, cluster: str) -> S3ObjectStore:
        """Return the folder in which a cluster's machines report that they are idle."""
        return self._root / self.ready_key(cluster)

    def node_config(self, node: str, controller: ControllerEndpoint) -> AwsNodeConfig:
        """Build a node's config. The first call uploads the build, the code and the token."""
        self._template = self._template or self._publish(controller)
        name = config_id(node, controller)
        own = {"id": name, "node": node, "log": f"{self._logs}/{name}"}
        own["at_work"] = f"{self._running_folder}/{name}"
        return self._template.model_copy(update=own)

    def ended(self) -> set[str]:
        """Return the config ids whose agents have exited by themselves, and left a log."""
        with contextlib.suppress(*ERRORS):  # the machines' own status must be read all the same
            return set((self._root / self._logs).entries())
        return set()

    def fetch_log(self, node_config: str, target: Path) -> bool:
        """Download a node's boot log, and return whether there was one."""
        with contextlib.suppress(*ERRORS, OSError):
            if found := self._root.read(f"{self._logs}/{node_config}"):
                target.write_bytes(found[0])
                return True
        return False

    def live_controller(self) -> str | None:
        """Say where the job is running, if it is. A controller keeps its record fresh."""
        found, entry = self.control.read(self._record), (self.control / self._record).entry()
        if not (found and entry):
            return None
        other = _ControllerRecord.model_validate_json(found[0])
        alive = network.controller_answers(other.url, other.certificate)
        if not (entry.time > time.time() - _ALIVE_SECONDS if alive is None else alive):
            return None
        return (
            f"is already running in this bucket, controlled from {urlsplit(other.url).hostname}. "
            f"Stop it there (a dead controller counts for {format_seconds(_ALIVE_SECONDS)})"
        )

    def running_agents(self) -> set[str]:
        """Return the config ids whose agents are running, and so may have something to save."""
        return set((self._root / self._running_folder).entries())

    def start_heartbeat(self, controller: ControllerEndpoint) -> None:
        """Write the controller's record, and keep it fresh even if this first write fails."""
        record = (
            _ControllerRecord(url=controller.url, certificate=controller.certificate)
            .model_dump_json()
            .encode()
        )
        if not self._heartbeat:
            self._heartbeat = threading.Thread(
                target=self._rewrite_record, args=[record], daemon=True
            )
            self._heartbeat.start()
        self.control.write(self._record, record)

    def stop_heartbeat(self) -> None:
        """Stop refreshing the controller's record."""
        self._stopped.set()
        if self._heartbeat:
            self._heartbeat.join()

    def clean_up(self) -> None:
        """Delete the token, the nodes' logs and markers, and the controller's record."""
        try:
            self.account.client("ssm").delete_parameter(Name=self._token)
        except ClientError as error:
            if code_of(error) != "ParameterNotFound":
                raise
        traces = [*self._root.entries(self._logs), *self._root.entries(self._running_folder)]
        self._root.delete([*traces, self.key_of(self._record)])

    def _rewrite_record(self, record: bytes) -> None:
        while not self._stopped.wait(_ALIVE_SECONDS / _WRITES_WHILE_ALIVE):
            with contextlib.suppress(*ERRORS):
                self.control.write(self._record, record)

    def _publish(self, controller: ControllerEndpoint) -> AwsNodeConfig:
        spec = self._spec
        self.start_heartbeat(controller)
        self.account.client("ssm").put_parameter(
            Name=self._token, Value=controller.token, Type="SecureString", Overwrite=True
        )
        build = store_archive(self.control / "builds", *bundle.wheel())
        code = store_archive(self.control / "code", "code.zip", bundle.code_files(spec))
        return AwsNodeConfig(
            id="",
            python=spec.python,
            build=build.removeprefix(f"{self._root.location}/"),
            requires=bundle.node_requirements(),
            log="",
            at_work="",
            torch=metadata.version("torch").partition("+")[0],
            job=spec.name,
            module="regrow.infra.providers.aws.node",
            node="",
            bucket=self.bucket,
            code=code.removeprefix(f"{self._root.location}/"),
            token_parameter=self._token,
            url=controller.url,
            certificate=controller.certificate,
            epoch=controller.epoch,
            spec=for_another_machine(spec),
        )


def for_another_machine(spec: JobSpec) -> JobSpec:
    """Adapt a job to a machine that has a role in place of a profile, and the code elsewhere."""
    script = Path(parse_command(spec.command).target)
    inside = script.is_absolute() and script.is_relative_to(spec.workdir)
    command = [
        f"./{os.path.relpath(word, spec.workdir)}" if inside and word == str(script) else word
        for word in spec.command
    ]
    provider = spec.aws.model_copy(update={"profile": None}) if spec.aws else spec.provider
    env = {name: value for name, value in spec.env.items() if name != "AWS_PROFILE"}
    return spec.model_copy(update={"command": command, "provider": provider, "env": env})
