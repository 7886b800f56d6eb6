"""Atomic file writes and checksums, for workers, which cannot import `infra`."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(target: Path, draft: Path) -> Iterator[Path]:
    """Yields `draft` to be written, then syncs it and renames it to `target`.

    A failed draft is deleted.
    """
    try:
        yield draft
        fsync(draft)
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_synced(path: Path, text: str) -> None:
    """Writes a text file, and flushes it to the disk."""
    path.write_text(text, encoding="utf-8")
    fsync(path)


def fsync(path: Path) -> None:
    """Flushes a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    """Returns a file's SHA-256 in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
