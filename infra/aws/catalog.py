"""The controller's view of checkpoints in S3."""

import contextlib
from contextlib import AbstractContextManager

from pydantic import ValidationError

from regrow.core import checkpoint as layout
from regrow.core.model import read_versioned
from regrow.core.spec import JobSpec
from regrow.infra.aws import checkpoints
from regrow.infra.aws.account import Account
from regrow.infra.aws.s3 import Prefix
from regrow.infra.catalog import Contents


class S3Catalog:
    def __init__(self, spec: JobSpec) -> None:
        self._store = checkpoints.S3Checkpoints(Account(spec), str(spec.checkpoints.path))

    def read(self) -> Contents:
        root, owner = self._store.root, None
        with self._explained():
            places = {step: self._store.place_of(step) for step in self._store.steps()}
            with contextlib.suppress(ValidationError):
                if found := root.read(layout.OWNER):
                    owner = read_versioned(layout.Owner, found[0], root.place, "checkpoint")
            job = owner.job if owner and places else None
            return Contents(places, job, self._store.fence()[0].epoch, owner)

    def prepare(self) -> None:
        with self._explained():
            self._store.root.try_writing()

    def set_aside(self, stamp: str) -> str | None:
        with self._explained():
            places = [self._store.set_aside(step) for step in self._store.steps()]
        return places[-1] if places else None

    def take(self, owner: layout.Owner, epoch: int) -> None:
        with self._explained():
            self._store.raise_fence(layout.Fence(epoch=epoch))
            self._store.root.write(layout.OWNER, owner.model_dump_json().encode())

    def _explained(self) -> AbstractContextManager[None]:
        return self._store.root.as_bad_input("checkpoints.path")


def is_checkpoint(spec: JobSpec, url: str) -> bool:
    place = Prefix(Account(spec), url)
    with place.as_bad_input("--from"):
        return checkpoints.marker_of(place) is not None
