"""Stores a job's numbered models, and the record of its retrainings."""

import contextlib
import hashlib
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from regrow.core.checkpoint import registry
from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model, read_versioned
from regrow.core.config.spec import JobSpec
from regrow.infra.state.home import home, make_folder, take_lock
from regrow.infra.storage.factory import open_object_store
from regrow.infra.system.atomic import sha256_of

M = TypeVar("M", bound=Model)

_LEASE = "lease.json"
_LEASE_SECONDS = 300.0
_RENEWALS_PER_LEASE = 5


class _Lease(Model):
    format: int = registry.REGISTRY_FORMAT
    holder: str
    until: float


class ModelRegistry:
    """A job's model versions and retraining attempts, in a folder or in S3."""

    def __init__(self, spec: JobSpec) -> None:
        assert spec.retrain
        default = spec.provider.storage_url or home()
        self.location = spec.retrain.registry or f"{default}/models/{spec.name}"
        self._store = open_object_store(self.location, spec)

    @contextmanager
    def exclusively(self) -> Iterator[str | None]:
        """Lock the registry and yield None, or yield who is already retraining into it.

        A file lock shuts out this home, and ends with a crash. A lease shuts out other machines.
        """
        name = f".registry-{hashlib.sha256(self.location.encode()).hexdigest()[:20]}"
        us = f"{home()} on {socket.gethostname()}"
        if not (lock := take_lock(make_folder(home() / "locks", "REGROW_HOME") / name, 0)):
            yield us
            return
        with lock:
            if Path(self.location).is_relative_to(models := home() / "models"):
                make_folder(models, "REGROW_HOME")
            if other := self._lease(us, _LEASE_SECONDS):
                yield other
                return
            done = threading.Event()
            renewing = threading.Thread(target=self._renew, args=[us, done], daemon=True)
            renewing.start()
            try:
                yield None
            finally:
                done.set()
                renewing.join()

    def current(self) -> registry.ModelVersion | None:
        """Return the version that `latest` points to, if there is one."""
        latest, _ = self._read(registry.LatestVersion, registry.LATEST)
        if latest is None:
            return None
        version, _ = self._read(registry.ModelVersion, f"{latest.folder}/{registry.LINEAGE}")
        if version is None:
            raise BadInput(
                f"retrain.registry: {self.location}/{registry.LATEST} names {latest.folder}, which "
                "is not there. Make it name a version that is."
            )
        return version

    def last_attempt(self) -> registry.RetrainAttempt | None:
        """Return the newest retraining attempt, if there is one."""
        numbers = self._numbers("runs", r"runs/(\d+)\.json")
        return (
            self._read(registry.RetrainAttempt, _attempt_name(max(numbers)))[0] if numbers else None
        )

    def record(self, attempt: registry.RetrainAttempt) -> None:
        """Store a retraining attempt."""
        with self._as_bad_input():
            self._store.write(_attempt_name(attempt.number), _text(attempt))

    def location_of(self, version: int) -> str:
        """Return the folder or S3 URL of a version."""
        return f"{self.location}/{registry.folder_name(version)}"

    def number_for(self, job: str) -> int:
        """Return the version number for a job's model, which after a crash may have one already."""
        newest = max(self._numbers("", rf"v(\d+)/{registry.LINEAGE}"), default=0)
        version, _ = self._read(
            registry.ModelVersion, f"{registry.folder_name(newest)}/{registry.LINEAGE}"
        )
        return newest if version and version.job == job else newest + 1

    def promote(self, files: Path, version: registry.ModelVersion) -> None:
        """Upload a model and then move `latest` to it, but only from the version it has beaten."""
        folder = registry.folder_name(version.number)
        paths = sorted(files.glob("*.safetensors"))
        version = version.model_copy(update={"sha256": {p.name: sha256_of(p) for p in paths}})
        latest, tag = self._read(registry.LatestVersion, registry.LATEST)
        now = latest and latest.folder
        if now == folder:
            return
        with self._as_bad_input():
            if now == (version.replaced and registry.folder_name(version.replaced)):
                for path in paths:
                    self._store.upload(f"{folder}/{path.name}", path)
                self._store.write(f"{folder}/{registry.LINEAGE}", _text(version))
                pointer = registry.LatestVersion(folder=folder)
                if self._store.swap(registry.LATEST, _text(pointer), tag):
                    return
        raise BadInput(
            f"{self.location}/{registry.LATEST} was changed while {version.job} trained, so it is "
            "left alone. Retrain again, to compare with the model that it names now."
        )

    def _lease(self, us: str, seconds: float) -> str | None:
        while True:
            lease, tag = self._read(_Lease, _LEASE)
            if lease and lease.holder != us and lease.until > time.time():
                return lease.holder
            with self._as_bad_input():
                if self._store.swap(
                    _LEASE, _text(_Lease(holder=us, until=time.time() + seconds)), tag
                ):
                    return None

    def _renew(self, us: str, done: threading.Event) -> None:
        """Keep renewing the lease. If that fails, at worst `promote` finds `latest` changed."""
        over = False
        while not over:
            over = done.wait(_LEASE_SECONDS / _RENEWALS_PER_LEASE)
            with contextlib.suppress(BadInput):
                self._lease(us, 0 if over else _LEASE_SECONDS)

    def _numbers(self, under: str, pattern: str) -> list[int]:
        with self._as_bad_input():
            names = self._store.entries(under)
        return [int(match[1]) for name in names if (match := re.fullmatch(pattern, name))]

    def _read(self, kind: type[M], name: str) -> tuple[M | None, str | None]:
        with self._as_bad_input():
            found = self._store.read(name)
        if found is None:
            return None, None
        try:
            return read_versioned(kind, found[0], f"{self.location}/{name}", "registry"), found[1]
        except ValidationError:
            raise BadInput(
                f"retrain.registry: {self.location}/{name} is not as Regrow writes it. Repair it, "
                "or name another registry."
            ) from None

    def _as_bad_input(self) -> AbstractContextManager[None]:
        return self._store.as_bad_input("retrain.registry")


def _attempt_name(number: int) -> str:
    return f"runs/{number:04d}.json"


def _text(record: Model) -> bytes:
    return record.model_dump_json(indent=2).encode() + b"\n"
