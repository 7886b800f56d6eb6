"""Keeps a remote node's output folder and an S3 prefix alike, so that files outlive the node."""

import contextlib
import threading
from pathlib import Path

from regrow.infra.aws.account import ERRORS, code_of
from regrow.infra.aws.s3 import Prefix, is_inside
from regrow.infra.shelf import FolderShelf, entry_of


class Mirror:
    """If two nodes write one name, the later upload wins."""

    def __init__(self, folder: Path, remote: Prefix) -> None:
        self._folder = folder
        self._remote = remote
        self._here: dict[str, str] = {}  # each file's tag when it was last copied, either way
        self._there: dict[str, str] = {}
        self._lock = threading.Lock()

    def push(self) -> None:
        with self._lock:
            local = self._local()
            for name, tag in local.items():
                if self._here.get(name) != tag:
                    with contextlib.suppress(FileNotFoundError):  # it was a temporary file
                        self._remote.upload(name, self._folder / name)
                        self._here[name] = tag
            deleted = self._here.keys() - local.keys()
            self._remote.delete(deleted)
            for name in deleted:
                del self._here[name]

    def pull(self) -> None:
        """What the script has changed here since is left alone."""
        with self._lock:
            remote = {name: one.tag for name, one in self._remote.entries().items()}
            for name in filter(is_inside, remote.keys() | self._there.keys()):
                if remote.get(name) != self._there.get(name):
                    self._take(name, remote.get(name))

    def _take(self, name: str, tag: str | None) -> None:
        target, draft = self._folder / name, self._folder.with_name("incoming")
        try:
            if tag:
                self._remote.download(name, draft)
        except ERRORS as error:
            if code_of(error) not in ("404", "NoSuchKey"):
                raise
            return  # deleted since it was listed
        if _tag_of(target) == self._here.pop(name, None):
            target.unlink(missing_ok=True)
            if tag:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
                self._here[name] = _tag_of(target) or ""
        draft.unlink(missing_ok=True)
        self._there.pop(name, None)
        self._there |= {name: tag} if tag else {}

    def _local(self) -> dict[str, str]:
        return {name: one.tag for name, one in FolderShelf(self._folder).entries().items()}


def _tag_of(path: Path) -> str | None:
    entry = entry_of(path)
    return entry and entry.tag
