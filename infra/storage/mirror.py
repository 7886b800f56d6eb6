"""Keeps a remote node's output folder in sync with an S3 prefix, so that files outlive the node."""

import contextlib
import threading
from pathlib import Path

from regrow.infra.storage.object_store import FolderObjectStore, file_info
from regrow.infra.storage.s3 import S3ObjectStore, is_inside
from regrow.infra.system.aws_account import ERRORS, code_of


class OutputMirror:
    """Syncs a folder with an S3 prefix. If two nodes write one name, the later upload wins."""

    def __init__(self, folder: Path, remote: S3ObjectStore) -> None:
        self._folder = folder
        self._remote = remote
        self._local_tags: dict[str, str] = {}  # each file's tag when it was last copied, either way
        self._remote_tags: dict[str, str] = {}
        self._lock = threading.Lock()

    def push(self) -> None:
        """Uploads the files that have changed here, and deletes those that were deleted here."""
        with self._lock:
            local = self._local()
            for name, tag in local.items():
                if self._local_tags.get(name) != tag:
                    with contextlib.suppress(FileNotFoundError):  # it was a temporary file
                        self._remote.upload(name, self._folder / name)
                        self._local_tags[name] = tag
            deleted = self._local_tags.keys() - local.keys()
            self._remote.delete(deleted)
            for name in deleted:
                del self._local_tags[name]

    def pull(self) -> None:
        """Downloads what has changed in S3, except files that the script has changed here since."""
        with self._lock:
            remote = {name: one.tag for name, one in self._remote.entries().items()}
            for name in filter(is_inside, remote.keys() | self._remote_tags.keys()):
                if remote.get(name) != self._remote_tags.get(name):
                    self._download(name, remote.get(name))

    def _download(self, name: str, tag: str | None) -> None:
        target, draft = self._folder / name, self._folder.with_name("incoming")
        try:
            if tag:
                self._remote.download(name, draft)
        except ERRORS as error:
            if code_of(error) not in ("404", "NoSuchKey"):
                raise
            return  # deleted since it was listed
        if _tag_of(target) == self._local_tags.pop(name, None):
            target.unlink(missing_ok=True)
            if tag:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
                self._local_tags[name] = _tag_of(target) or ""
        draft.unlink(missing_ok=True)
        self._remote_tags.pop(name, None)
        self._remote_tags |= {name: tag} if tag else {}

    def _local(self) -> dict[str, str]:
        return {name: one.tag for name, one in FolderObjectStore(self._folder).entries().items()}


def _tag_of(path: Path) -> str | None:
    entry = file_info(path)
    return entry and entry.tag
