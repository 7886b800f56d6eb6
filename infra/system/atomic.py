"""Atomic file writes and checksums."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(target: Path, draft: Path, *, durable: bool) -> Iterator[Path]:
    """Yields `draft` to be written, then renames it to `target`. A failed draft is deleted.

    With `durable`, the content is on the disk before the rename.
    """
    try:
        yield draft
        if durable:
            fsync(draft)
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def fsync(path: Path) -> None:
    """Flushes a file's content to the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sha256_of(path: Path) -> str:
    """Returns a file's SHA-256 in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
