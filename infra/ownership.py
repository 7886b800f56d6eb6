"""A checkpoint place belongs to one job, which claims it with a conditional write.

The controller renews its claim while it lives. Whether an unreleased one is dead is known at once
on its own machine, from the job's lock. From any other, it is watched for a renewal.
"""

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from regrow.core import checkpoint as layout
from regrow.core import events as ev
from regrow.core.errors import BadInput
from regrow.core.fields import is_s3
from regrow.core.spec import JobSpec
from regrow.infra.catalog import StoreContents
from regrow.infra.home import JobFolder, home, is_locked, replace_file
from regrow.infra.shelf import FolderShelf, Shelf, read_record
from regrow.infra.sources import Sources
from regrow.infra.stores import job_checkpoint_store, open_object_store

RENEW_SECONDS = 10.0
WATCH_SECONDS = 30.0
# Two machines' clocks are not trusted to agree more closely.
_STALE_SECONDS = 3600.0
_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 2.0
_RELEASE_SECONDS = 3.0
_FULL = (errno.ENOSPC, errno.EDQUOT)
_FAILURES_TOLD = 2  # in a row, which is before another machine may take the place
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def acquire(spec: JobSpec, stored: StoreContents, epoch: int) -> int:
    """For the holder of the job's lock, who has seen `stored` there. Returns the run's epoch.

    That is `epoch`, or higher, so that any node that the last holder has left is fenced off.
    """
    if not _is_claimed_here(spec):
        return epoch
    shelf, folder = open_object_store(str(spec.checkpoints.path), spec), JobFolder(spec.name)
    code = Sources(spec).checksum()
    with shelf.as_bad_input("checkpoints.path"):
        while True:
            found, tag = _read(shelf)
            if found and not found.released and found.token != _token_of(folder):
                if is_live := _is_live(found, folder):
                    raise _refusal(spec, found)
                if is_live is None and _changes(shelf, tag):
                    if (now := _read(shelf)[0]) and not now.released:
                        raise _refusal(spec, now)
                    continue
            if job_checkpoint_store(spec).contents()[1:] != stored[1:]:
                raise BadInput(
                    f"checkpoints.path: another job has just written to {spec.checkpoints.path}. "
                    "Name another place, or try again."
                )
            own = _new_claim(spec, max(epoch, found.epoch + 1 if found else 0), str(folder.lock))
            if _swap(shelf, own.model_copy(update={"code": code}), tag):
                replace_file(_token_file(folder), own.token)
                return own.epoch


def acquire_from_pod(spec: JobSpec) -> None:
    """The controller may not see the volume. Its Lease keeps the job's name to one controller."""
    shelf = open_object_store(str(spec.checkpoints.path), spec)
    with contextlib.suppress(OSError):  # a full volume must not keep a lost pod's successor out
        _claim_by_name(shelf, spec)


def _claim_by_name(shelf: Shelf, spec: JobSpec) -> None:
    while True:
        found, tag = _read(shelf)
        is_taken = found and not found.released and time.time() < found.renewed + _STALE_SECONDS
        if found and is_taken and found.job != spec.name:
            raise BadInput(
                f"checkpoints.path: the job {found.job} has claimed {spec.checkpoints.path}, and "
                "two jobs would delete each other's checkpoints. Name another folder, or if that "
                f"job has ended, delete {layout.CLAIM} there."
            )
        if is_taken or _swap(shelf, _new_claim(spec, 0, ""), tag):
            return


def require_same_run(spec: JobSpec, stored: StoreContents, last: ev.JobStarted | None) -> None:
    if last and stored.job and stored.owner and stored.owner.run_id != last.run_id:
        raise BadInput(
            f"checkpoints.path: {spec.checkpoints.path} holds checkpoints of another run of "
            f"{spec.name} than the one under {home()}. Name another place, add --resume to go on "
            "from that run's state, or --fresh to set it aside."
        )


def require_same_code(
    spec: JobSpec, owner: layout.Owner | None, last: ev.JobStarted | None
) -> None:
    """For a home that knows no run of the job. If one has finished, no step is left to make."""
    if last or not owner or not _is_claimed_here(spec):
        return
    shelf = open_object_store(str(spec.checkpoints.path), spec)
    with shelf.as_bad_input("checkpoints.path"):
        found = _read(shelf)[0]
    if found and found.finished and found.code != Sources(spec).checksum():
        raise BadInput(
            f"The job {spec.name} has finished in {spec.checkpoints.path}, with other code.\n"
            "Add --fresh to train anew and set that run aside, or --resume to go on from its state."
        )


class Renewal:
    """Keeps the claim for as long as the controller lives. A store that is away harms no job."""

    def __init__(self, spec: JobSpec, record: Callable[[ev.Event], None], epoch: int = 0) -> None:
        self._spec, self._epoch = spec, epoch
        self._own: layout.Claim | None = None  # as it was last seen
        self._failures = 0
        self._record = record
        self._over = threading.Event()
        self._releases = self._finished = False
        self._token = _token_of(JobFolder(spec.name)) if _is_claimed_here(spec) else None
        self._thread = threading.Thread(target=self._work, name="regrow-claim", daemon=True)
        if self._token:
            self._shelf = open_object_store(str(spec.checkpoints.path), spec)
            self._thread.start()

    def end(self, *, release: bool, finished: bool = False) -> None:
        """Without `release`, the claim is left for a successor."""
        if self._token:
            self._releases, self._finished = release, finished
            self._over.set()
            self._thread.join(_RELEASE_SECONDS)

    def _work(self) -> None:
        with contextlib.suppress(BadInput, OSError), self._shelf.as_bad_input("checkpoints.path"):
            if (found := _read(self._shelf)[0]) and found.token == self._token:
                self._own = found
        while not self._over.wait(RENEW_SECONDS):
            if not self._renew(released=False):
                return
        if self._releases:
            self._renew(released=True)

    def _renew(self, *, released: bool) -> bool:
        """False once the place is another's."""
        try:
            with self._shelf.as_bad_input("checkpoints.path"):
                found, tag = _read(self._shelf)
                if found and found.token != self._token:
                    if not released:
                        reason = f"{_holder(found)} has claimed {self._spec.checkpoints.path}"
                        self._record(ev.StopRequested(reason=reason))
                    return False
                self._write(found, tag, released=released)
            self._failures = 0
        except (BadInput, OSError) as error:
            self._failures += 1
            if self._failures == _FAILURES_TOLD and not released:
                risk = "so a job on another machine could take its checkpoint place"
                self._record(ev.Notice(reason=f"the job cannot renew its claim, {risk}: {error}"))
        return True

    def _write(self, found: layout.Claim | None, tag: str | None, *, released: bool) -> None:
        """Also if the claim has been deleted or damaged."""
        lock = str(JobFolder(self._spec.name).lock)
        self._own = found or self._own or _new_claim(self._spec, self._epoch, lock)
        # After a takeover, the lock may be held on another machine.
        now = {"renewed": time.time(), "released": released, "machine": _machine()}
        claim = self._own.model_copy(
            update=now | {"token": self._token, "finished": self._finished}
        )
        try:
            _swap(self._shelf, claim, tag)
        except OSError as error:
            if not (error.errno in _FULL and tag and isinstance(self._shelf, FolderShelf)):
                raise
            self._shelf.swap_in_place(layout.CLAIM, claim.model_dump_json().encode(), tag)


def _is_claimed_here(spec: JobSpec) -> bool:
    """The job's lock covers its own folder, and pods claim their volume themselves."""
    place = spec.checkpoints.path
    if not place or is_s3(place):
        return bool(place)
    own_folder = Path(place).is_relative_to(JobFolder(spec.name).path)
    return not own_folder and not spec.provider.traits.private_mounts


def _read(shelf: Shelf) -> tuple[layout.Claim | None, str | None]:
    return read_record(shelf, layout.CLAIM, layout.Claim, "claim")


def _swap(shelf: Shelf, claim: layout.Claim, tag: str | None) -> bool:
    data = claim.model_dump_json().encode()
    try:
        return shelf.swap(layout.CLAIM, data, tag)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    # With no locks, as on some Lustre mounts, the last of those who write at once has it.
    if _read(shelf)[1] != tag:
        return False
    shelf.write(layout.CLAIM, data)
    time.sleep(_SETTLE_SECONDS)
    return _read(shelf)[0] == claim


def _is_live(claim: layout.Claim, own: JobFolder) -> bool | None:
    """None if only time can tell."""
    if claim.lock and claim.machine == _machine():
        with contextlib.suppress(BadInput):  # another user's home is closed
            return Path(claim.lock) != own.lock and is_locked(Path(claim.lock))
    return None if time.time() < claim.renewed + _STALE_SECONDS else False


def _changes(shelf: Shelf, tag: str | None) -> bool:
    deadline = time.monotonic() + WATCH_SECONDS
    while _read(shelf)[1] == tag:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _new_claim(spec: JobSpec, epoch: int, lock: str) -> layout.Claim:
    return layout.Claim(
        job=spec.name,
        token=uuid.uuid4().hex,
        host=socket.gethostname(),
        machine=_machine(),
        lock=lock,
        epoch=epoch,
        renewed=time.time(),
    )


def _machine() -> str:
    """The same for two processes only if a path names the same file for both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/mnt')}"  # noqa: PTH115
    except OSError:
        return uuid.uuid4().hex


def _token_file(folder: JobFolder) -> Path:
    """Beside the lock, as `--fresh` moves the job's folder away."""
    return folder.lock.with_name(f".claim-{folder.name}")


def _token_of(folder: JobFolder) -> str | None:
    try:
        return _token_file(folder).read_text()
    except FileNotFoundError:
        return None


def _holder(claim: layout.Claim) -> str:
    under = f" under {Path(claim.lock).parent.parent}" if claim.lock else ""
    return f"the job {claim.job}{under} on {claim.host}"


def _refusal(spec: JobSpec, claim: layout.Claim) -> BadInput:
    return BadInput(
        f"checkpoints.path: {_holder(claim)} is already running with {spec.checkpoints.path}, and "
        "two jobs would load and delete each other's checkpoints. Name another place, or stop "
        "that job."
    )
