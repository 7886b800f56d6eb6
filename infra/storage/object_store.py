"""The interface to files that may be in a folder or under an S3 prefix, and its folder backend."""

import fcntl
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import M, read_versioned
from regrow.infra.system.atomic import atomic_write


class ObjectInfo(NamedTuple):
    """A stored file's size, time of change and tag."""

    size: int
    time: float
    tag: str  # changes when the content does


class ObjectStore(Protocol):
    """Named files at one location: a folder or an S3 prefix."""

    location: str

    def read(self, name: str) -> tuple[bytes, str] | None:
        """Returns a file's content and tag, or None if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """Writes a file atomically."""

    def swap(self, name: str, data: bytes, tag: str | None) -> bool:
        """Compare-and-swap: writes only if the file still has this tag, or with None, is absent."""

    def upload(self, name: str, source: Path) -> None:
        """Copies a local file into the store, atomically."""

    def download_all(self, folder: Path) -> None:
        """Copies every file into a local folder."""

    def entries(self, under: str = "") -> dict[str, ObjectInfo]:
        """Lists the files, or those in one subfolder, by their names in the store."""

    def as_bad_input(self, key: str) -> AbstractContextManager[None]:
        """Turns a failure to reach the store into a message about that key of the job file."""


def read_record(
    store: ObjectStore, name: str, kind: type[M], noun: str
) -> tuple[M | None, str | None]:
    """Returns a versioned JSON record and its tag. A damaged one is None, but has a tag."""
    if not (found := store.read(name)):
        return None, None
    try:
        return read_versioned(kind, found[0], store.location, noun), found[1]
    except ValidationError:
        return None, found[1]


def file_info(path: Path) -> ObjectInfo | None:
    """Describes a local file. None for a broken link, a pipe or a file that was just deleted."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    tag = f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"
    return ObjectInfo(found.st_size, found.st_mtime, tag) if stat.S_ISREG(found.st_mode) else None


class FolderObjectStore:
    """An `ObjectStore` in a local or mounted folder."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root

    def read(self, name: str) -> tuple[bytes, str] | None:
        try:
            data = (self._root / name).read_bytes()
        except FileNotFoundError:
            return None
        return data, hashlib.sha256(data).hexdigest()

    def write(self, name: str, data: bytes) -> None:
        with self._replacing(name) as draft:
            draft.write_bytes(data)

    def swap(self, name: str, data: bytes, tag: str | None) -> bool:
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / ".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = self.read(name)
            if unchanged := (found and found[1]) == tag:
                self.write(name, data)
            return unchanged

    def swap_in_place(self, name: str, data: bytes, tag: str) -> bool:
        """As `swap`, for JSON on a full disk: it needs no new block, but is not atomic."""
        with (self._root / ".lock").open("ab") as lock:
            with suppress(OSError):  # some filesystems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            found = self.read(name)
            if not found or found[1] != tag:
                return False
            with (self._root / name).open("r+b") as file:
                file.write(data.ljust(len(found[0])))
            return True

    def upload(self, name: str, source: Path) -> None:
        with self._replacing(name) as draft:
            shutil.copyfile(source, draft)

    def download_all(self, folder: Path) -> None:
        shutil.copytree(self._root, folder, dirs_exist_ok=True)

    def entries(self, under: str = "") -> dict[str, ObjectInfo]:
        """Follows links, as a dataset is often made of them."""
        found, seen = {}, set()
        for folder, folders, files in os.walk(self._root / under, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            for path in (Path(folder, name) for name in files):
                if entry := file_info(path):
                    found[str(path.relative_to(self._root))] = entry
        return found

    @contextmanager
    def as_bad_input(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.location
            raise BadInput(f"{key}: cannot use {where} ({error.strerror}). Check it.") from None

    def _replacing(self, name: str) -> AbstractContextManager[Path]:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        return atomic_write(target, target.with_name(f".partial-{uuid.uuid4().hex}"), durable=True)
