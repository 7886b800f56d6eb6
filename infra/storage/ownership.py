"""A checkpoint location belongs to one job, which takes a lease on it with a conditional write.

The controller renews its lease while it lives. On the holder's own machine, the job's lock shows at
once whether an unreleased lease is dead. From any other, the lease is watched for a renewal.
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

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.infra.state.home import JobFolder, home, is_locked, replace_file
from regrow.infra.state.sources import Sources
from regrow.infra.storage.checkpoint_store import StoreContents
from regrow.infra.storage.factory import job_checkpoint_store, open_object_store
from regrow.infra.storage.object_store import FolderObjectStore, ObjectStore, read_record

RENEW_SECONDS = 10.0
WATCH_SECONDS = 30.0
# Two machines' clocks are not trusted to agree more closely.
_STALE_SECONDS = 3600.0
_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 2.0
_RELEASE_SECONDS = 3.0
_FULL = (errno.ENOSPC, errno.EDQUOT)
_FAILURES_BEFORE_NOTICE = 2  # in a row, which is before another machine may take the lease
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def acquire(spec: JobSpec, stored: StoreContents, epoch: int) -> int:
    """Takes the lease for the holder of the job's lock, who has seen `stored` at the location.

    Returns the run's epoch: `epoch`, or higher, so that any node that the last holder has left
    behind is fenced off.
    """
    if not _is_leased_by_controller(spec):
        return epoch
    store, folder = open_object_store(str(spec.checkpoints.path), spec), JobFolder(spec.name)
    code = Sources(spec).checksum()
    with store.as_bad_input("checkpoints.path"):
        while True:
            found, tag = _read_lease(store)
            if found and not found.released and found.token != _token_of(folder):
                if is_live := _is_live(found, folder):
                    raise _refusal(spec, found)
                if is_live is None and _changes(store, tag):
                    if (now := _read_lease(store)[0]) and not now.released:
                        raise _refusal(spec, now)
                    continue
            if job_checkpoint_store(spec).contents()[1:] != stored[1:]:
                raise BadInput(
                    f"checkpoints.path: another job has just written to {spec.checkpoints.path}. "
                    "Name another place, or try again."
                )
            own = _new_lease(spec, max(epoch, found.epoch + 1 if found else 0), str(folder.lock))
            if _swap(store, own.model_copy(update={"code": code}), tag):
                replace_file(_token_file(folder), own.token)
                return own.epoch


def acquire_from_pod(spec: JobSpec) -> None:
    """Takes the lease from a pod, as the controller may not see the volume.

    Only the job's name is compared: its Kubernetes Lease keeps that to one controller.
    """
    store = open_object_store(str(spec.checkpoints.path), spec)
    with contextlib.suppress(OSError):  # a full volume must not keep a lost pod's successor out
        _lease_by_name(store, spec)


def _lease_by_name(store: ObjectStore, spec: JobSpec) -> None:
    while True:
        found, tag = _read_lease(store)
        is_taken = found and not found.released and time.time() < found.renewed + _STALE_SECONDS
        if found and is_taken and found.job != spec.name:
            raise BadInput(
                f"checkpoints.path: the job {found.job} has claimed {spec.checkpoints.path}, and "
                "two jobs would delete each other's checkpoints. Name another folder, or if that "
                f"job has ended, delete {layout.LEASE} there."
            )
        if is_taken or _swap(store, _new_lease(spec, 0, ""), tag):
            return


def require_same_run(spec: JobSpec, stored: StoreContents, last: ev.JobStarted | None) -> None:
    """Refuses checkpoints of another run than the one that the home's journal records."""
    if last and stored.job and stored.owner and stored.owner.run_id != last.run_id:
        raise BadInput(
            f"checkpoints.path: {spec.checkpoints.path} holds checkpoints of another run of "
            f"{spec.name} than the one under {home()}. Name another place, add --resume to go on "
            "from that run's state, or --fresh to set it aside."
        )


def require_same_code(
    spec: JobSpec, owner: layout.CheckpointOwner | None, last: ev.JobStarted | None
) -> None:
    """Refuses new code for a finished job of which this home has no record.

    With no step left to make, the job would succeed with the old model.
    """
    if last or not owner or not _is_leased_by_controller(spec):
        return
    store = open_object_store(str(spec.checkpoints.path), spec)
    with store.as_bad_input("checkpoints.path"):
        found = _read_lease(store)[0]
    if found and found.finished and found.code != Sources(spec).checksum():
        raise BadInput(
            f"The job {spec.name} has finished in {spec.checkpoints.path}, with other code.\n"
            "Add --fresh to train anew and set that run aside, or --resume to go on from its state."
        )


class LeaseRenewer:
    """Renews the lease for as long as the controller lives. An outage of the store harms no job."""

    def __init__(self, spec: JobSpec, record: Callable[[ev.Event], None], epoch: int = 0) -> None:
        self._spec, self._epoch = spec, epoch
        self._own: layout.LocationLease | None = None  # as it was last seen
        self._failures = 0
        self._record = record
        self._ended = threading.Event()
        self._releases = self._finished = False
        self._token = _token_of(JobFolder(spec.name)) if _is_leased_by_controller(spec) else None
        self._thread = threading.Thread(target=self._work, name="regrow-claim", daemon=True)
        if self._token:
            self._store = open_object_store(str(spec.checkpoints.path), spec)
            self._thread.start()

    def end(self, *, release: bool, finished: bool = False) -> None:
        """Stops renewing. Without `release`, the lease is left for a successor."""
        if self._token:
            self._releases, self._finished = release, finished
            self._ended.set()
            self._thread.join(_RELEASE_SECONDS)

    def _work(self) -> None:
        with contextlib.suppress(BadInput, OSError), self._store.as_bad_input("checkpoints.path"):
            if (found := _read_lease(self._store)[0]) and found.token == self._token:
                self._own = found
        while not self._ended.wait(RENEW_SECONDS):
            if not self._renew(released=False):
                return
        if self._releases:
            self._renew(released=True)

    def _renew(self, *, released: bool) -> bool:
        """Returns False once another job has the lease."""
        try:
            with self._store.as_bad_input("checkpoints.path"):
                found, tag = _read_lease(self._store)
                if found and found.token != self._token:
                    if not released:
                        reason = f"{_holder(found)} has claimed {self._spec.checkpoints.path}"
                        self._record(ev.StopRequested(reason=reason))
                    return False
                self._write(found, tag, released=released)
            self._failures = 0
        except (BadInput, OSError) as error:
            self._failures += 1
            if self._failures == _FAILURES_BEFORE_NOTICE and not released:
                risk = "so a job on another machine could take its checkpoint place"
                self._record(ev.Notice(reason=f"the job cannot renew its claim, {risk}: {error}"))
        return True

    def _write(
        self, found: layout.LocationLease | None, tag: str | None, *, released: bool
    ) -> None:
        """Also writes a lease that has been deleted or damaged."""
        lock = str(JobFolder(self._spec.name).lock)
        self._own = found or self._own or _new_lease(self._spec, self._epoch, lock)
        # After a takeover, the lock may be held on another machine.
        now = {"renewed": time.time(), "released": released, "machine": _machine()}
        lease = self._own.model_copy(
            update=now | {"token": self._token, "finished": self._finished}
        )
        try:
            _swap(self._store, lease, tag)
        except OSError as error:
            if not (error.errno in _FULL and tag and isinstance(self._store, FolderObjectStore)):
                raise
            self._store.swap_in_place(layout.LEASE, lease.model_dump_json().encode(), tag)


def _is_leased_by_controller(spec: JobSpec) -> bool:
    """The job's lock covers its own folder, and pods lease their volume themselves."""
    location = spec.checkpoints.path
    if not location or is_s3(location):
        return bool(location)
    own_folder = Path(location).is_relative_to(JobFolder(spec.name).path)
    return not own_folder and not spec.provider.traits.private_mounts


def _read_lease(store: ObjectStore) -> tuple[layout.LocationLease | None, str | None]:
    return read_record(store, layout.LEASE, layout.LocationLease, "claim")


def _swap(store: ObjectStore, lease: layout.LocationLease, tag: str | None) -> bool:
    data = lease.model_dump_json().encode()
    try:
        return store.swap(layout.LEASE, data, tag)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    # With no locks, as on some Lustre mounts, the last of several concurrent writers wins.
    if _read_lease(store)[1] != tag:
        return False
    store.write(layout.LEASE, data)
    time.sleep(_SETTLE_SECONDS)
    return _read_lease(store)[0] == lease


def _is_live(lease: layout.LocationLease, own: JobFolder) -> bool | None:
    """Whether the holder is alive, or None if only watching for a renewal can tell."""
    if lease.lock and lease.machine == _machine():
        with contextlib.suppress(BadInput):  # another user's home is closed
            return Path(lease.lock) != own.lock and is_locked(Path(lease.lock))
    return None if time.time() < lease.renewed + _STALE_SECONDS else False


def _changes(store: ObjectStore, tag: str | None) -> bool:
    deadline = time.monotonic() + WATCH_SECONDS
    while _read_lease(store)[1] == tag:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _new_lease(spec: JobSpec, epoch: int, lock: str) -> layout.LocationLease:
    return layout.LocationLease(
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


def _holder(lease: layout.LocationLease) -> str:
    under = f" under {Path(lease.lock).parent.parent}" if lease.lock else ""
    return f"the job {lease.job}{under} on {lease.host}"


def _refusal(spec: JobSpec, lease: layout.LocationLease) -> BadInput:
    return BadInput(
        f"checkpoints.path: {_holder(lease)} is already running with {spec.checkpoints.path}, and "
        "two jobs would load and delete each other's checkpoints. Name another place, or stop "
        "that job."
    )
