"""What passes between a controller and its AWS nodes before they are linked.

Under `regrow/control/` in the job's bucket is all that makes a machine run code, which nodes may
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

from regrow.core.command import parse_command
from regrow.core.model import Model
from regrow.core.spec import JobSpec
from regrow.core.units import format_seconds
from regrow.infra import bundle, network
from regrow.infra.agent.settings import Dial
from regrow.infra.atomic import sha256_of
from regrow.infra.aws.account import ERRORS, Account, code_of
from regrow.infra.aws.s3 import Prefix
from regrow.infra.aws.ticket import Ticket

JOB_TAG = "regrow:job"
BUCKET_TAG = "regrow:bucket"
_CONTROL = "regrow/control"
_ALIVE_SECONDS = 120.0
_WRITES_WHILE_ALIVE = 6


class _Controller(Model):
    url: str
    certificate: str


def store_archive(folder: Prefix, name: str, members: bundle.Members) -> str:
    """Returns the URL, which holds the archive's checksum."""
    with tempfile.TemporaryDirectory() as scratch:
        bundle.write_archive(members, archive := Path(scratch, "archive"))
        place = folder / sha256_of(archive)[:20]
        if name not in place.entries():
            place.upload(name, archive)
    return f"{place.place}/{name}"


def control_folder(account: Account, bucket: str) -> Prefix:
    return Prefix(account, f"s3://{bucket}/{_CONTROL}")


def parameter_name(kind: str, bucket: str, job: str) -> str:
    """A job's name may hold letters that a parameter's may not."""
    return f"/regrow/{kind}/{hashlib.sha256(f'{bucket}/{job}'.encode()).hexdigest()[:20]}"


def ticket_id(node: str, dial: Dial) -> str:
    """Whoever takes the nodes over has the same certificate, and so knows their tickets."""
    return f"{hashlib.sha256(dial.certificate.encode()).hexdigest()[:12]}-{node}"


class Staging:
    """A job is known by its name and its bucket, so that it is found again from any machine."""

    def __init__(self, spec: JobSpec) -> None:
        assert spec.aws
        assert spec.aws.bucket
        self.account = Account(spec)
        self.bucket = spec.aws.bucket
        self.control = control_folder(self.account, self.bucket)
        self.tags = {**spec.aws.tags, JOB_TAG: spec.name, BUCKET_TAG: self.bucket}
        self._root = Prefix(self.account, f"s3://{self.bucket}")
        self._logs = f"regrow/logs/{spec.name}"
        self._at_work = f"regrow/at-work/{spec.name}"
        self._silent = threading.Event()
        self._voice: threading.Thread | None = None
        self._record = f"controllers/{spec.name}"
        self._token = parameter_name("tokens", self.bucket, spec.name)
        self._spec = spec
        self._pattern: Ticket | None = None

    def key_of(self, name: str) -> str:
        return f"{_CONTROL}/{name}"

    def cluster_tickets(self, cluster: str) -> str:
        return f"tickets/hyperpod/{cluster}"

    def ready_key(self, cluster: str) -> str:
        return f"regrow/ready/{cluster}"

    def ready(self, cluster: str) -> Prefix:
        return self._root / self.ready_key(cluster)

    def ticket(self, node: str, dial: Dial) -> Ticket:
        """The first call uploads the build and the code, and stores the token."""
        self._pattern = self._pattern or self._publish(dial)
        name = ticket_id(node, dial)
        own = {"id": name, "node": node, "log": f"{self._logs}/{name}"}
        own["at_work"] = f"{self._at_work}/{name}"
        return self._pattern.model_copy(update=own)

    def ended(self) -> set[str]:
        """The tickets whose agents have exited unasked, and left a log."""
        with contextlib.suppress(*ERRORS):  # the machines' own status must be read all the same
            return set((self._root / self._logs).entries())
        return set()

    def fetch_log(self, ticket: str, target: Path) -> bool:
        with contextlib.suppress(*ERRORS, OSError):
            if found := self._root.read(f"{self._logs}/{ticket}"):
                target.write_bytes(found[0])
                return True
        return False

    def live_controller(self) -> str | None:
        """Says where the job is running, if it is. A controller keeps its record fresh."""
        found, entry = self.control.read(self._record), (self.control / self._record).entry()
        if not (found and entry):
            return None
        other = _Controller.model_validate_json(found[0])
        alive = network.controller_answers(other.url, other.certificate)
        if not (entry.time > time.time() - _ALIVE_SECONDS if alive is None else alive):
            return None
        return (
            f"is already running in this bucket, controlled from {urlsplit(other.url).hostname}. "
            f"Stop it there (a dead controller counts for {format_seconds(_ALIVE_SECONDS)})"
        )

    def at_work(self) -> set[str]:
        """The tickets whose agents are running, and so may have something to save."""
        return set((self._root / self._at_work).entries())

    def speak_up(self, dial: Dial) -> None:
        """Writes the controller's record, and keeps it fresh even if this first try fails."""
        record = _Controller(url=dial.url, certificate=dial.certificate).model_dump_json().encode()
        if not self._voice:
            self._voice = threading.Thread(target=self._keep_fresh, args=[record], daemon=True)
            self._voice.start()
        self.control.write(self._record, record)

    def fall_silent(self) -> None:
        self._silent.set()
        if self._voice:
            self._voice.join()

    def withdraw(self) -> None:
        try:
            self.account.client("ssm").delete_parameter(Name=self._token)
        except ClientError as error:
            if code_of(error) != "ParameterNotFound":
                raise
        traces = [*self._root.entries(self._logs), *self._root.entries(self._at_work)]
        self._root.delete([*traces, self.key_of(self._record)])

    def _keep_fresh(self, record: bytes) -> None:
        while not self._silent.wait(_ALIVE_SECONDS / _WRITES_WHILE_ALIVE):
            with contextlib.suppress(*ERRORS):
                self.control.write(self._record, record)

    def _publish(self, dial: Dial) -> Ticket:
        spec = self._spec
        self.speak_up(dial)
        self.account.client("ssm").put_parameter(
            Name=self._token, Value=dial.token, Type="SecureString", Overwrite=True
        )
        build = store_archive(self.control / "builds", *bundle.wheel())
        code = store_archive(self.control / "code", "code.zip", bundle.code_files(spec))
        return Ticket(
            id="",
            python=spec.python,
            build=build.removeprefix(f"{self._root.place}/"),
            requires=bundle.node_requirements(),
            log="",
            at_work="",
            torch=metadata.version("torch").partition("+")[0],
            job=spec.name,
            module="regrow.infra.aws.node",
            node="",
            bucket=self.bucket,
            code=code.removeprefix(f"{self._root.place}/"),
            token_parameter=self._token,
            url=dial.url,
            certificate=dial.certificate,
            epoch=dial.epoch,
            spec=for_another_machine(spec),
        )


def for_another_machine(spec: JobSpec) -> JobSpec:
    """It has a role in place of a profile, and the code in a folder of its own."""
    script = Path(parse_command(spec.command).target)
    inside = script.is_absolute() and script.is_relative_to(spec.workdir)
    command = [
        f"./{os.path.relpath(word, spec.workdir)}" if inside and word == str(script) else word
        for word in spec.command
    ]
    provider = spec.aws.model_copy(update={"profile": None}) if spec.aws else spec.provider
    env = {name: value for name, value in spec.env.items() if name != "AWS_PROFILE"}
    return spec.model_copy(update={"command": command, "provider": provider, "env": env})
