"""The checkpoint store for an S3 prefix.

Each upload goes to a folder of its own, `step-N/UPLOAD/`, so a writer that has been replaced can
damage nothing. `step-N/commit.json` is written last, and only if it is as the writer found it.
"""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from botocore.exceptions import ClientError
from pydantic import ValidationError

from regrow.core.checkpoint import layout
from regrow.core.config.spec import CheckpointSpec
from regrow.infra.storage.checkpoint_store import StoreContents, StoredCheckpoint, step_at
from regrow.infra.storage.object_store import ObjectInfo, read_record
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.system.aws_account import AwsAccount, as_bad_input, code_of

_ARCHIVED = re.compile(rf"{layout.ARCHIVE}/(step-\d+)-(\w+)\.json{re.escape(layout.EXPIRES)}")


class S3CheckpointStore:
    """The checkpoints under an S3 prefix. Agents also upload and prune through it."""

    def __init__(self, account: AwsAccount, url: str) -> None:
        self.root = S3ObjectStore(account, url)
        self.location = self.root.location
        self._account = account

    def checkpoints(self) -> dict[int, str]:
        if committed := self._by_step():
            return committed
        if {layout.COMMIT, layout.MARKER, layout.STATE_FILE} & self.root.entries().keys():
            return {step_at(self.location, marker_of(self.root)): self.location}
        return {}

    def open(self, location: str) -> StoredCheckpoint:
        return _Upload(S3ObjectStore(self._account, location), is_listed=location != self.location)

    def explaining_errors(self) -> AbstractContextManager[None]:
        return as_bad_input(self.location)

    def is_checkpoint(self) -> bool:
        with self.root.as_bad_input("--from"):
            return marker_of(self.root) is not None

    def contents(self) -> StoreContents:
        with self.root.as_bad_input("checkpoints.path"):
            locations = self._by_step()
            owner, _ = read_record(self.root, layout.OWNER, layout.CheckpointOwner, "checkpoint")
            job = owner.job if owner and locations else None
            return StoreContents(locations, job, self.fence()[0].epoch, owner)

    def require_writable(self) -> None:
        with self.root.as_bad_input("checkpoints.path"):
            self.root.try_writing()

    def archive_all(self, stamp: str) -> str | None:
        with self.root.as_bad_input("checkpoints.path"):
            archived = [self.archive(step) for step in self.steps()]
        return archived[-1] if archived else None

    def set_owner(self, owner: layout.CheckpointOwner, epoch: int) -> None:
        with self.root.as_bad_input("checkpoints.path"):
            self.raise_fence(layout.Fence(epoch=epoch))
            self.root.write(layout.OWNER, owner.model_dump_json().encode())

    def _by_step(self) -> dict[int, str]:
        return {step: self.location_of(step) for step in self.steps()}

    def steps(self) -> list[int]:
        """Returns the committed steps, the oldest first."""
        return sorted(_committed(self.root.entries()))

    def location_of(self, step: int) -> str:
        """Returns the URL of a step's checkpoint."""
        return f"{self.root.location}/{layout.folder_name(step)}"

    def fence(self) -> tuple[layout.Fence, str | None]:
        """Returns the newest writer that this prefix has seen, and the fence file's tag."""
        found = self.root.read(layout.FENCE)
        with contextlib.suppress(ValidationError):
            if found:
                return layout.Fence.model_validate_json(found[0]), found[1]
        return layout.Fence(), found[1] if found else None

    def raise_fence(self, own: layout.Fence) -> None:
        """Locks out older writers. Raises `Fenced` if a newer one has been here."""
        while True:
            seen, tag = self.fence()
            if seen.is_after(own):
                raise layout.Fenced(seen)
            if seen == own or self.root.swap(layout.FENCE, own.model_dump_json().encode(), tag):
                return

    def upload(self, folder: Path, writer: Callable[[], layout.Fence]) -> str:
        """Uploads and commits a local checkpoint, and returns its URL.

        `writer` is called again at the commit, as an upload can outlast its generation.
        """
        marker = layout.read_marker((folder / layout.MARKER).read_bytes(), str(folder))
        step = self.root / layout.folder_name(marker.step)
        commit = layout.S3Commit(
            upload=uuid.uuid4().hex, head_sha256=marker.sha256[layout.STATE_FILE]
        )
        self.raise_fence(writer())
        earlier, tag = _commit_of(step)
        if earlier and earlier.head_sha256 == commit.head_sha256:
            return step.location
        for name in [*marker.sha256, layout.MARKER]:
            step.upload(f"{commit.upload}/{name}", folder / name)
        self.raise_fence(writer())
        if not step.swap(layout.COMMIT, commit.model_dump_json().encode(), tag):
            step.delete(step.entries(commit.upload))  # another writer was quicker with this step
        elif earlier:
            step.delete(step.entries(earlier.upload))
        return step.location

    def prune(self, policy: CheckpointSpec, newest: int) -> None:
        """Deletes what has expired, and what killed writers have left of steps before `newest`."""
        entries = self.root.entries()
        committed = {n: entry.time for n, entry in _committed(entries).items() if n <= newest}
        expired = layout.expired(policy, committed)
        # The commits go first, so that a kill cannot leave half a checkpoint that counts.
        self.root.delete(f"{layout.folder_name(step)}/{layout.COMMIT}" for step in expired)
        for step, uploads in _uploads(entries).items():
            if step > newest:
                continue
            folder = layout.folder_name(step)
            if step in committed and step not in expired:
                commit = _commit_of(self.root / folder)[0] if len(uploads) > 1 else None
                uploads = uploads - {commit.upload} if commit else set()
            obsolete = tuple(f"{folder}/{upload}/" for upload in uploads)
            self.root.delete(name for name in entries if name.startswith(obsolete))
        self._prune_archive(entries)
        for name, upload_id in self.root.unfinished(""):
            if (cut := layout.step_of(name.partition("/")[0])) is not None and cut <= newest:
                self.root.abort(name, upload_id)

    def _prune_archive(self, entries: dict[str, ObjectInfo]) -> None:
        archived = {name: found for name in entries if (found := _ARCHIVED.fullmatch(name))}
        for name in layout.expired_archives({name: entries[name].time for name in archived}):
            step, upload = archived[name].groups()
            commit, _ = _commit_of(self.root / step)
            if not (commit and commit.upload == upload):  # archiving it was cut short
                self.root.delete(one for one in entries if one.startswith(f"{step}/{upload}/"))
            self.root.delete([_archived_commit(step, upload), name])

    def archive(self, step: int) -> str:
        """Takes a checkpoint out of resuming and retention, and returns its new URL.

        Only the commit moves. The upload stays, and is a checkpoint that `--from` takes.
        """
        name = layout.folder_name(step)
        commit, _ = _commit_of(self.root / name)
        if commit:
            self.root.write(
                _archived_commit(name, commit.upload), commit.model_dump_json().encode()
            )
            self.root.write(_archived_commit(name, commit.upload) + layout.EXPIRES, b"")
        self.root.delete([f"{name}/{layout.COMMIT}"])
        return f"{self.location_of(step)}/{commit.upload}" if commit else "forgotten"


class _Upload:
    def __init__(self, checkpoint: S3ObjectStore, *, is_listed: bool) -> None:
        """`is_listed` says that it had a commit a moment ago. A copied folder never has one."""
        self.location = checkpoint.location
        self._checkpoint = checkpoint
        self._commit = checkpoint.read(layout.COMMIT)
        self._was_gone = is_listed and self._commit is None
        self._files = files_of(checkpoint)

    def marker(self) -> layout.CheckpointMarker | None:
        return marker_of(self._files)

    def sizes(self) -> dict[str, int]:
        return {name: entry.size for name, entry in self._files.entries().items()}

    def digest(self, name: str) -> str | None:
        with _unless_missing():
            return self._files.sha256(name)
        return None

    def fetch(self, name: str, target: Path) -> None:
        with _unless_missing():
            self._files.download(name, target)

    def is_gone(self) -> bool:
        """A job deletes or replaces the commit before it deletes any file."""
        return self._was_gone or self._checkpoint.read(layout.COMMIT) != self._commit


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if code_of(error) not in ("NoSuchKey", "404"):  # a download begins with a bodiless HEAD
            raise


def marker_of(checkpoint: S3ObjectStore) -> layout.CheckpointMarker | None:
    """Returns a checkpoint's marker, or None if that is missing or damaged."""
    with contextlib.suppress(ValidationError):
        if found := files_of(checkpoint).read(layout.MARKER):
            return layout.read_marker(found[0], checkpoint.location)
    return None


def download(checkpoint: S3ObjectStore, folder: Path) -> None:
    """Copies a checkpoint's files to `folder`. Whoever loads them verifies their checksums."""
    folder.mkdir(parents=True)
    files_of(checkpoint).download_all(folder)


def files_of(checkpoint: S3ObjectStore) -> S3ObjectStore:
    """Returns the prefix that holds a checkpoint's files.

    An upload, or a folder that was copied to S3 from a disk, has no commit of its own.
    """
    commit, _ = _commit_of(checkpoint)
    return checkpoint / commit.upload if commit else checkpoint


def _commit_of(step: S3ObjectStore) -> tuple[layout.S3Commit | None, str | None]:
    return read_record(step, layout.COMMIT, layout.S3Commit, "checkpoint")


def _committed(entries: dict[str, ObjectInfo]) -> dict[int, ObjectInfo]:
    return {
        step: entry
        for name, entry in entries.items()
        if (step := layout.step_of(name.removesuffix(f"/{layout.COMMIT}"))) is not None
    }


def _uploads(entries: dict[str, ObjectInfo]) -> dict[int, set[str]]:
    """Returns the uploads of each step, except those that are archived."""
    found: dict[int, set[str]] = {}
    for folder, *rest in (name.split("/") for name in entries):
        step = layout.step_of(folder)
        if step is not None and len(rest) == 2 and _archived_commit(folder, rest[0]) not in entries:
            found.setdefault(step, set()).add(rest[0])
    return found


def _archived_commit(step_name: str, upload: str) -> str:
    return f"{layout.ARCHIVE}/{step_name}-{upload}.json"
